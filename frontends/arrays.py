"""Data movement on a `Value`: done by NumPy if it is known, and by Relax otherwise.

Folding here is what keeps a shape that the model computes static, or symbolic in its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, te, tirx

from relay_sparse.kernels.scalars import Expr, as_index, dtype_of, is_float, product
from relay_sparse.ops.hints import Hint, hinted

from .graph import Graph, Rule, Value
from .symbolic import all_of, any_of, divisor, is_static, minimum, require, select, shape_text

Index = list[Expr]
_FOLDED_ELEMENTS = 64


def is_known(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)


def is_small(shape: Sequence[Expr]) -> bool:
    return is_static(*shape) and math.prod(size or 1 for size in shape) <= _FOLDED_ELEMENTS


def from_integers(elements: Sequence[Expr], shape: Sequence[int], dtype: str) -> np.ndarray:
    """A known tensor of integers, which may be symbolic. Static ones wrap into `dtype`."""
    if is_static(*elements):
        return np.array([int(n) % 2**64 for n in elements], "uint64").astype(dtype).reshape(shape)
    array = np.empty(len(elements), object)
    for position, element in enumerate(elements):
        array[position] = element
    return array.reshape(shape)


def reshape(graph: Graph, value: Value, shape: Sequence[Expr]) -> Value:
    source = graph.shape(value)
    if graph.same(source, shape):
        return value
    if is_known(value) and is_static(*shape):
        return value.reshape(shape)
    if is_static(*source) != is_static(*shape) or len(shape) == 1:
        # No other check covers an open operand that is reshaped to a bias or a scalar.
        fits = product(source) == product(shape)
        if graph.simplify(fits) is not True:
            problem = f"shape {shape_text(source)} cannot become {shape_text(shape)}"
            return graph.view(value, shape, (fits, problem))
    if not is_static(*shape[1:], *source[1:]):
        # TVM can take minutes to simplify a reshape's divisions by open extents; a view has none.
        return graph.view(value, shape)
    # As a ShapeExpr, because in a plain list Relax reads 0 as "copy this extent".
    return relax.op.reshape(graph.expr(value), relax.ShapeExpr([as_index(n) for n in shape]))


def transpose(graph: Graph, value: Value, axes: Sequence[int]) -> Value:
    if is_known(value):
        return value.transpose(axes)
    return value if list(axes) == sorted(axes) else relax.op.permute_dims(value, list(axes))


def cast(graph: Graph, value: Value, dtype: str) -> Value:
    if is_known(value) and value.dtype == object:
        if dtype in ("int32", "int64"):
            return value
        value = graph.expr(value)
    if graph.dtype(value) == dtype:
        return value
    saturates = is_float(graph.dtype(value)) and np.dtype(dtype).kind in "iu"
    if is_known(value):
        graph.reserve(value.size * np.dtype(dtype).itemsize)
        return _truncate_known(value, dtype) if saturates else value.astype(dtype)
    if saturates:
        return elementwise(graph, lambda x: _truncate(x, dtype), value)
    return relax.op.astype(value, dtype)


def _truncate(x: Expr, dtype: str) -> Expr:
    """A float as an integer. As in LiteRT it saturates, and NaN becomes the greatest."""
    limits, real = np.iinfo(dtype), "float64" if dtype_of(x) == "float64" else "float32"
    x, low, past = (
        x.astype(real),
        *(tirx.const(float(n), real) for n in (limits.min, limits.max + 1)),
    )
    inside = tirx.Select(x < past, tirx.max(x, low), low)
    return tirx.Select(x < past, inside.astype(dtype), tirx.max_value(dtype))


def _truncate_known(value: np.ndarray, dtype: str) -> np.ndarray:
    limits = np.iinfo(dtype)
    fits = value < np.float64(limits.max + 1)
    inside = np.where(fits, np.maximum(value, np.float64(limits.min)), 0).astype(dtype)
    return np.where(fits, inside, np.array(limits.max, dtype))


def concatenate(graph: Graph, values: Sequence[Value], axis: int, dtype: str) -> Value:
    shapes = [graph.shape(value) for value in values]
    require(all(len(shape) == len(shapes[0]) for shape in shapes), "the operands differ in rank")
    common = [next(filter(is_static, sizes), sizes[0]) for sizes in zip(*shapes, strict=True)]
    before, after = common[:axis], common[axis + 1 :]
    values = [
        graph.with_shape(value, [*before, shape[axis], *after])
        for value, shape in zip(values, shapes, strict=True)
    ]
    if is_known(*values) and is_small([sum(value.size for value in values)]):
        return np.concatenate(values, axis)
    return relax.op.concat([graph.expr(value, dtype) for value in values], axis)


def rearrange(
    graph: Graph, value: Value, shape: Sequence[Expr], source: Callable[[Index], Index]
) -> Value:
    """The tensor of `shape` whose element at `index` is `value[source(index)]`."""
    if is_known(value) and is_small(shape):
        sources = [source(list(index)) for index in np.ndindex(*shape)]
        if all(is_static(*index) for index in sources):
            elements = [value[tuple(index)] for index in sources]
            if value.dtype == object:
                return from_integers(elements, shape, "int64")
            return np.array(elements, value.dtype).reshape(shape)
    return graph.generate(shape, lambda index, x: x(*map(as_index, source(index))), value)


def crop(
    graph: Graph,
    value: Value,
    starts: Sequence[Expr],
    shape: Sequence[Expr],
    steps: Sequence[Expr] | None = None,
) -> Value:
    """The part of `shape` from `starts` on, which must be inside `value`."""
    walks = list(zip(starts, steps or [1] * len(shape), shape, graph.shape(value), strict=True))
    cuts = {
        axis: (start, start + (size - 1) * step + 1, step)
        for axis, (start, step, size, whole) in enumerate(walks)
        if not graph.same([step, size], [1, whole])
    }
    if not cuts:
        return value
    if not is_known(value) and all(
        is_static(*walks[axis]) and min(walks[axis][1:]) > 0 for axis in cuts
    ):
        bounds = ([int(n) for n in column] for column in zip(*cuts.values(), strict=True))
        return relax.op.strided_slice(graph.expr(value), list(cuts), *bounds)

    def source(index: Index) -> Index:
        return [start + i * step for i, (start, step, *_) in zip(index, walks, strict=True)]

    return rearrange(graph, value, shape, source)


def flip(graph: Graph, value: Value, axes: Sequence[int]) -> Value:
    if is_known(value):
        return np.flip(value, tuple(axes))
    shape = graph.shape(value)

    def source(index: Index) -> Index:
        return [shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(index)]

    return rearrange(graph, value, shape, source)


def pad(graph: Graph, value: Value, widths: Sequence[Sequence[Expr]], fill: Value) -> Value:
    """Adds (before, after) elements along each axis; `fill` is a number or a one-element tensor."""
    amounts = [amount for pair in widths for amount in pair]
    inner, dtype = graph.shape(value), graph.dtype(value)
    shape = graph.settle(
        [size + before + after for size, (before, after) in zip(inner, widths, strict=True)],
        (all_of(*(amount >= 0 for amount in amounts)), "a padding is negative"),
    )
    if is_static(*amounts) and not any(amounts):
        return value
    if isinstance(fill, int | float):
        fill = np.array(fill, dtype)
    if is_known(fill) and fill.dtype != object and is_static(*amounts):
        number = fill.item()
        if is_known(value) and value.dtype != object and product(shape) <= 64 * value.size:
            graph.reserve(product(shape) * value.itemsize)
            return np.pad(value, widths, constant_values=number)
        if float(number) == number:  # Relax keeps the fill as a double.
            return relax.op.nn.pad(graph.expr(value), amounts, "constant", float(number))

    def element(index: Index, data: te.Tensor, background: te.Tensor) -> Expr:
        at = [i - before for i, (before, _) in zip(index, widths, strict=True)]
        inside = all_of(*(all_of(i >= 0, i < n) for i, n in zip(at, inner, strict=True)))
        return tirx.if_then_else(inside, data(*at), background())

    return graph.generate(shape, element, value, reshape(graph, cast(graph, fill, dtype), []))


def spread(
    graph: Graph,
    value: Value,
    starts: Sequence[Expr],
    steps: Sequence[Expr],
    shape: Sequence[Expr],
    fill: Value,
) -> Value:
    """A tensor of `shape` with `value[i]` at `start + i * step`, and elsewhere `fill`."""
    axes = list(zip(starts, map(divisor, steps), graph.shape(value), strict=True))

    def element(index: Index, source: te.Tensor, background: te.Tensor) -> Expr:
        at, on_grid = [], []
        for i, (start, step, size) in zip(index, axes, strict=True):
            at.append((i - start) // step)
            on_grid += [(i - start) % step == 0, at[-1] >= 0, at[-1] < size]
        return tirx.if_then_else(all_of(*on_grid), source(*at), background())

    return graph.generate(shape, element, value, reshape(graph, fill, []))


def broadcast_shape(graph: Graph, shapes: Sequence[Sequence[Expr]]) -> list[Expr]:
    rank = max(map(len, shapes))
    result: list[Expr] = [1] * rank
    rules: list[Rule] = []
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            current = result[axis]
            if graph.same([current], [1]):
                result[axis] = size
            elif not (graph.same([size], [1]) or graph.same([size], [current])):
                fits = any_of(size == current, size == 1, current == 1)
                rules.append(
                    (fits, f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast")
                )
                result[axis] = size if is_static(size) else select(current == 1, size, current)
    return graph.settle(result, *rules)


def broadcast_index(
    graph: Graph, index: Index, shape: Sequence[Expr], full: Sequence[Expr]
) -> Index:
    """Where a tensor of `shape` holds the element at `index` of its broadcast to `full`."""
    skipped = len(full) - len(shape)
    return [
        i if graph.same([size], [whole]) else 0 if graph.same([size], [1]) else minimum(i, size - 1)
        for i, size, whole in zip(index[skipped:], shape, full[skipped:], strict=True)
    ]


def broadcast_to(graph: Graph, value: Value, full: Sequence[Expr]) -> Value:
    shape = graph.shape(value)
    result = rearrange(graph, value, full, lambda index: broadcast_index(graph, index, shape, full))
    if is_known(result) or not is_float(graph.dtype(value)) or (is_known(value) and shape):
        return result
    return hinted(Hint.BROADCAST, graph.expr(result), graph.expr(value))


def aligned(graph: Graph, *values: Value, keep_last: int = 0) -> list[relax.Expr]:
    """`values` in shapes that Relax can broadcast: it gives up on two different open extents."""
    shapes = [graph.shape(value) for value in values]
    heads = [shape[: len(shape) - keep_last] for shape in shapes]
    full = broadcast_shape(graph, heads)
    results = []
    for value, shape, head in zip(values, shapes, heads, strict=True):
        pairs = zip(reversed(head), reversed(full), strict=False)
        if not all(graph.same([n], [1]) or graph.same([n], [whole]) for n, whole in pairs):
            value = broadcast_to(graph, value, [*full, *shape[len(head) :]])
        results.append(graph.expr(value))
    return results


def elementwise(graph: Graph, function: Callable[..., Expr], *values: Value) -> relax.Expr:
    """`function` of scalars, applied to `values` broadcast together."""
    shapes = [graph.shape(value) for value in values]
    full = broadcast_shape(graph, shapes)

    def element(index: Index, *tensors: te.Tensor) -> Expr:
        places = (map(as_index, broadcast_index(graph, index, shape, full)) for shape in shapes)
        return function(*(tensor(*place) for tensor, place in zip(tensors, places, strict=True)))

    return graph.generate(full, element, *values)


def around_axis(graph: Graph, shape: Sequence[Expr], axis: Expr) -> tuple[Expr, list[Expr]]:
    """`axis` counted from the front, and `shape` merged into [before it, it, after it]."""
    (axis,) = graph.axes([axis], len(shape))
    merged = [
        product(select(belongs(position), size, 1) for position, size in enumerate(shape))
        for belongs in (lambda p: axis > p, lambda p: axis == p, lambda p: axis < p)
    ]
    return axis, graph.settle(merged)
