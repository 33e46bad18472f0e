"""Loops for a stage with no reduction. LLVM vectorises the innermost one, tails included."""

from collections.abc import Callable, Sequence

from ..builder import Kernel
from ..scalars import (
    Expr,
    as_index,
    ceil_div,
    estimate,
    product,
    smaller,
    static,
    substitute,
    unravel,
)
from ..stages import Axis, Stage

Binding = dict[Expr, Expr]

# A task is at least this long, so that finding its coordinates costs nothing.
_TASK_ELEMENTS = 256
_CHUNK = 4096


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
