"""Operators that take or repeat parts of a tensor. Their bounds may be computed at run time."""

from __future__ import annotations

from tvm import te, tirx

from relay_sparse.kernels.builder import UPDATES_SLICE
from relay_sparse.kernels.scalars import INDEX, Expr, as_index, ceil_div, in_range

from .. import arrays
from ..graph import OPAQUE, Graph, Rule, Value
from ..loop_bodies import ROW_INDEX
from ..node import Input, Node
from ..symbolic import (
    all_of,
    any_of,
    clamp,
    divisor,
    maximum,
    normalized_axis,
    require,
    select,
)
from ..table import register_operator


@register_operator("SLICE")
def slice_(node: Node, data: Input, begin: Input, size: Input) -> Value:
    starts = begin.integers()
    axes = list(zip(data.shape, starts, size.integers(), strict=True))
    inside = (
        all_of(start >= 0, n >= -1, start + maximum(n, 0) <= extent) for extent, start, n in axes
    )
    shape = node.graph.settle(
        [select(n == -1, extent - start, n) for extent, start, n in axes],
        (all_of(*inside), "the slice is outside the input"),
    )
    return arrays.crop(node.graph, data.value, starts, shape)


@register_operator("STRIDED_SLICE")
def strided_slice(node: Node, data: Input, begin: Input, end: Input, strides: Input) -> Value:
    entries = list(zip(begin.integers(), end.integers(), strides.integers(), strict=True))

    def flagged(mask: str, position: int) -> bool:
        return bool(node.options[f"{mask}_mask"] >> position & 1)

    def takes_axis(position: int) -> bool:
        return not (flagged("ellipsis", position) or flagged("new_axis", position))

    spare = data.rank - sum(map(takes_axis, range(len(entries))))
    require(spare >= 0, f"it slices more axes than the input's {data.rank}")
    shape: list[Expr] = []
    rules: list[Rule] = []
    # For each input axis: its start, its step, and the output axis that walks along it.
    walks: list[tuple[Expr, Expr, int | None]] = []

    def keep_whole(count: int) -> None:
        for _ in range(count):
            shape.append(data.shape[len(walks)])
            walks.append((0, 1, len(shape) - 1))

    for position, (start, stop, step) in enumerate(entries):
        if flagged("ellipsis", position):
            keep_whole(spare)
            spare = 0
            continue
        if flagged("new_axis", position):
            shape.append(1)
            continue
        extent, forward = data.shape[len(walks)], step > 0
        first, past = select(forward, 0, extent - 1), select(forward, extent, -1)
        low, high = select(forward, 0, -1), select(forward, extent, extent - 1)
        start = first if flagged("begin", position) else clamp(_wrap(start, extent), low, high)
        rules.append((step != 0, "a stride is 0"))
        if flagged("shrink_axis", position):
            rules.append((all_of(start >= 0, start < extent), "an index is outside the input"))
            walks.append((start, 1, None))
            continue
        stop = stop + start if node.options["offset"] else stop
        stop = past if flagged("end", position) else clamp(_wrap(stop, extent), low, high)
        span = maximum(select(forward, stop - start, start - stop), 0)
        shape.append(ceil_div(span, divisor(maximum(step, -step))))
        walks.append((start, step, len(shape) - 1))
    keep_whole(spare)
    graph = node.graph
    shape = graph.settle(shape, *rules)
    starts, steps = ([graph.simplify(walk[part]) for walk in walks] for part in (0, 1))
    sizes = [1 if axis is None else shape[axis] for _, _, axis in walks]
    return arrays.reshape(graph, arrays.crop(graph, data.value, starts, sizes, steps), shape)


def _wrap(position: Expr, extent: Expr) -> Expr:
    return select(position < 0, position + extent, position)


def _pieces(graph: Graph, data: Input, axis: Expr, sizes: list[Expr]) -> list[Value]:
    pieces, start = [], 0
    for size in sizes:
        shape = [select(axis == i, size, extent) for i, extent in enumerate(data.shape)]
        starts = [select(axis == i, start, 0) for i in range(data.rank)]
        pieces.append(arrays.crop(graph, data.value, starts, graph.settle(shape)))
        start = start + size
    return pieces


def _extent_along(data: Input, axis: Expr) -> Expr:
    return sum(select(axis == i, extent, 0) for i, extent in enumerate(data.shape))


@register_operator("SPLIT")
def split(node: Node, axis: Input, data: Input) -> list[Value]:
    graph = node.graph
    (along,) = graph.axes([axis.integer()], data.rank)
    count, extent = len(node.outputs), _extent_along(data, along)
    even = extent % count == 0, f"the input does not split into {count} equal parts"
    return _pieces(graph, data, along, graph.settle([extent // count], even) * count)


@register_operator("SPLIT_V")
def split_v(node: Node, data: Input, size_splits: Input, axis: Input) -> list[Value]:
    graph = node.graph
    (along,) = graph.axes([axis.integer()], data.rank)
    extent, given = _extent_along(data, along), size_splits.integers()
    require(len(given) == len(node.outputs), "there must be one size for each output")
    rest = extent - sum(maximum(size, 0) for size in given)
    sizes = [graph.settle([select(size == -1, rest, size)])[0] for size in given]
    graph.settle([], (sum(sizes) == extent, "the sizes do not add up"))
    return _pieces(graph, data, along, sizes)


@register_operator("UNPACK")
def unpack(node: Node, data: Input) -> list[Value]:
    graph, count = node.graph, len(node.outputs)
    axis = normalized_axis(node.options["axis"], data.rank)
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    value = graph.with_shape(data.value, [*before, count, *after])
    return [
        arrays.rearrange(
            graph,
            value,
            before + after,
            lambda at, i=i: [*at[:axis], i, *at[axis:]],  # type: ignore[misc]
        )
        for i in range(count)
    ]


@register_operator("REVERSE_V2")
def reverse_v2(node: Node, data: Input, axes: Input) -> Value:
    counted, shape = node.graph.axes(axes.integers(), data.rank), data.shape

    def source(index: list[Expr]) -> list[Expr]:
        return [
            select(any_of(*(axis == position for axis in counted)), shape[position] - 1 - i, i)
            for position, i in enumerate(index)
        ]

    return arrays.rearrange(node.graph, data.value, shape, source)


@register_operator("REVERSE_SEQUENCE")
def reverse_sequence(node: Node, data: Input, lengths: Input) -> Value:
    graph = node.graph
    time, batch = (normalized_axis(node.options[o], data.rank) for o in ("seq_dim", "batch_dim"))
    require(time != batch, "the sequence and batch axes are the same")
    valid = graph.checked(
        graph.with_shape(lengths.typed, [data.shape[batch]]),
        lambda n, _: all_of(n >= 0, n <= data.shape[time]),
        "a length is outside the sequence",
    )

    def element(index: list[Expr], source: te.Tensor, lengths: te.Tensor) -> Expr:
        length, step = as_index(lengths(index[batch])), index[time]
        index[time] = select(step < length, length - 1 - step, step)
        return source(*index)

    return graph.generate(data.shape, element, data.expr, valid)


@register_operator("TILE")
def tile(node: Node, data: Input, multiples: Input) -> Value:
    counts = zip(data.shape, multiples.integers(), strict=True)
    shape = node.graph.settle([extent * count for extent, count in counts])

    def source(index: list[Expr]) -> list[Expr]:
        return [i % divisor(extent) for i, extent in zip(index, data.shape, strict=True)]

    return arrays.rearrange(node.graph, data.value, shape, source)


@register_operator("BROADCAST_TO")
def broadcast_to(node: Node, data: Input, shape: Input) -> Value:
    wanted = shape.integers()
    require(len(wanted) >= data.rank, "the shape has a lower rank than the input")
    pairs = zip(reversed(data.shape), reversed(wanted), strict=False)
    rule = (
        all_of(*(any_of(n == 1, n == whole) for n, whole in pairs)),
        "the shapes do not broadcast",
    )
    return arrays.broadcast_to(node.graph, data.value, node.graph.settle(wanted, rule))


@register_operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: Node, data: Input, update: Input, begin: Input) -> Value:
    graph = node.graph
    if node.options[ROW_INDEX]:
        starts = _row_start(graph, data, begin)
        update = Input(graph, update.tensor, graph.with_shape(update.expr, [1, *data.shape[1:]]))
    else:
        starts = arrays.cast(graph, graph.with_shape(begin.expr, [data.rank]), INDEX)
    slack = [whole - n for whole, n in zip(data.shape, update.shape, strict=True)]
    shape = graph.settle(data.shape, (all_of(*(n >= 0 for n in slack)), "the update is too large"))

    def element(index: list[Expr], old: te.Tensor, new: te.Tensor, starts: te.Tensor) -> Expr:
        # The start is clamped so that the update fits, as the operator's definition says.
        at = [i - clamp(as_index(starts(axis)), 0, slack[axis]) for axis, i in enumerate(index)]
        inside = (all_of(i >= 0, i < n) for i, n in zip(at, update.shape, strict=True))
        return tirx.if_then_else(all_of(*inside), new(*at), old(*index))

    call = graph.generate(shape, element, data.expr, update.expr, starts)
    kernel = graph.builder.get()[name := call.args[0]]
    graph.builder.update_func(name, kernel.with_attrs({UPDATES_SLICE: True, "op_pattern": OPAQUE}))
    return call


def _row_start(graph: Graph, data: Input, row: Input) -> Value:
    rows = data.shape[0]
    index = graph.checked(row.typed, lambda i, _: in_range(i, rows), "a step is out of range")
    return graph.generate([data.rank], lambda at, i: select(at[0] == 0, as_index(i()), 0), index)


@register_operator("DILATE")
def dilate(node: Node, data: Input, dilations: Input, fill: Input) -> Value:
    graph, steps = node.graph, dilations.integers()
    shape = graph.settle(
        [maximum((n - 1) * step + 1, 0) for n, step in zip(data.shape, steps, strict=True)],
        (all_of(*(step > 0 for step in steps)), "a dilation is not positive"),
    )
    return arrays.spread(graph, data.expr, [0] * data.rank, steps, shape, fill.typed)
