"""Loops for a stage with no reduction. LLVM vectorises the innermost one, tails included."""

from collections.abc import Callable, Sequence

from ....kernels.builder import Kernel
from ....kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    dtype_of,
    estimate,
    product,
    smaller,
    static,
    stride_along,
    substitute,
    unravel,
)
from ....kernels.stages import Axis, Stage
from ..tiles import transposed
from .vectors import along

Binding = dict[Expr, Expr]

# A task is at least this long, so that finding its coordinates costs nothing.
_TASK_ELEMENTS = 256
_CHUNK = 4096
_SQUARE = 8


def nest(
    k: Kernel, axes: Sequence[Axis], binding: Binding, body: Callable[[Binding], None]
) -> None:
    """Call `body` inside serial loops over `axes`."""
    if not axes:
        body(binding)
        return
    with k.loop(axes[0].extent) as index:
        nest(k, axes[1:], {**binding, axes[0].var: index}, body)


def each_tile(
    k: Kernel,
    axes: Sequence[Axis],
    tile: int,
    work: Expr,
    body: Callable[[Binding, Expr, Expr], None],
) -> None:
    """Share out `body(outer coordinates, start, stop)` over tiles of the last of `axes`."""
    *outer, last = axes
    tiles = ceil_div(last.extent, tile)
    extents = [*(axis.extent for axis in outer), tiles]

    def task(number: Expr) -> None:
        *coordinates, index = [k.let(value) for value in unravel(number, extents)]
        binding = {
            axis.var: as_index(value) for axis, value in zip(outer, coordinates, strict=True)
        }
        if static(tiles) == 1:
            body(binding, 0, last.extent)
        else:
            body(binding, index * tile, smaller(index * tile + tile, last.extent))

    k.each(product(extents), work, task)


def emit_elementwise(k: Kernel, stage: Stage) -> None:
    def store(binding: Binding) -> None:
        position = k.let(substitute(stage.position, binding))
        for output, value in zip(stage.outputs, stage.values, strict=True):
            output[position] = substitute(value, binding)

    if not stage.spatial:
        store({})
        return
    if across := _transposing_axis(stage):
        _emit_transpose(k, stage, across)
        return
    shared, serial = list(stage.spatial), list[Axis]()
    while (
        len(shared) > 1
        and estimate(*(axis.extent for axis in (shared[-1], *serial))) < _TASK_ELEMENTS
    ):
        serial.insert(0, shared.pop())

    def tile(binding: Binding, start: Expr, stop: Expr) -> None:
        with k.loop(start, stop) as index:
            nest(k, serial, {**binding, shared[-1].var: index}, store)

    chunk = max(1, _CHUNK // estimate(*(axis.extent for axis in serial)))
    each_tile(k, shared, chunk, product(stage.extents), tile)


def _transposing_axis(stage: Stage) -> Axis | None:
    """An axis along which the inputs are contiguous, if they are scattered along the output's."""
    *outer, last = stage.spatial

    def strides(axis: Axis, positions: Sequence[Expr]) -> set[int | None]:
        return {stride_along(position, axis.var) for position in positions} - {0}

    def is_long(axis: Axis) -> bool:
        return (static(axis.extent) or 0) >= _SQUARE

    reads = [load.indices[0] for load in stage.loads]
    dtypes = {dtype_of(value) for value in (*stage.values, *stage.loads)}
    if not is_long(last) or "bool" in dtypes or strides(last, [stage.position]) != {1}:
        return None
    if strides(last, reads) & {1, None} or not strides(last, reads):
        return None
    return next((axis for axis in outer if is_long(axis) and strides(axis, reads) == {1}), None)


def _emit_transpose(k: Kernel, stage: Stage, across: Axis) -> None:
    """Compute squares along `across`, and turn them in registers. The last ones overlap."""
    last = stage.spatial[-1]
    others = [axis for axis in stage.spatial[:-1] if axis is not across]
    vectors = [along(value, across.var, _SQUARE) for value in stage.values]

    def strip(binding: Binding, first: Expr, stop: Expr) -> None:
        with (
            k.loop(ceil_div(last.extent, _SQUARE)) as column,
            k.loop(ceil_div(stop - first, _SQUARE)) as row,
        ):
            left = k.let(smaller(column * _SQUARE, last.extent - _SQUARE))
            top = k.let(smaller(first + row * _SQUARE, across.extent - _SQUARE))

            def at(value: Expr, down: int, right: int) -> Expr:
                corner = {across.var: as_index(top + down), last.var: as_index(left + right)}
                return substitute(value, binding | corner)

            for output, vector in zip(stage.outputs, vectors, strict=True):
                square = transposed(k, [at(vector, 0, right) for right in range(_SQUARE)])
                for down, turned in enumerate(square):
                    output[at(stage.position, down, 0)] = turned

    each_tile(k, [*others, across], 2 * _SQUARE, product(stage.extents), strip)
