"""Operators that reshape, permute, join and pad."""

from __future__ import annotations

import math

import numpy as np
from tflite import MirrorPadMode
from tvm import tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, product

from .. import arrays, quantization
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import (
    all_of,
    divisor,
    is_static,
    normalized_axis,
    require,
    select,
    shape_text,
    support,
)
from ..table import register_operator


@register_operator("RESHAPE")
def reshape(node: Node, data: Input, shape: Input | None = None) -> Value:
    graph = node.graph
    if shape is not None and shape.rank == 1 and shape.dtype in ("int32", "int64"):
        wanted = shape.integers()
    else:
        wanted = list(node.options["new_shape"] or ())
        wanted = [] if wanted == [0] else wanted  # How old converters wrote a scalar.
    if _bakes_in_batch(graph, data, wanted):
        wanted[0] = -1
    size = product(data.shape)
    rest = product(select(n == -1, 1, n) for n in wanted)
    result = [graph.simplify(select(n == -1, size // divisor(rest), n)) for n in wanted]
    problem = f"shape {shape_text(data.shape)} cannot become {shape_text(wanted)}"
    rules = [
        (sum(select(n == -1, 1, 0) for n in wanted) <= 1, "more than one dimension is -1"),
        (product(result) == size, problem),
    ]
    return arrays.reshape(graph, data.value, graph.settle(result, *rules))


def _bakes_in_batch(graph: Graph, data: Input, wanted: list[Expr]) -> bool:
    """Whether `wanted` fits the stored batch, and the user has changed nothing but that."""
    stored = data.tensor.shape
    return bool(
        wanted
        and stored
        and is_static(*wanted)
        and min(wanted) > 0
        and math.prod(wanted) == math.prod(stored)
        and wanted[0] % stored[0] == 0
        and graph.same(data.shape[1:], stored[1:])
        and not graph.same(data.shape, stored)
    )


@register_operator("SQUEEZE")
def squeeze(node: Node, data: Input) -> Value:
    graph = node.graph
    axes = {normalized_axis(axis, data.rank) for axis in node.options["squeeze_dims"] or ()}
    if not axes:
        axes = {axis for axis, size in enumerate(data.shape) if graph.same([size], [1])}
    ones = [1 if axis in axes else size for axis, size in enumerate(data.shape)]
    kept = [size for axis, size in enumerate(data.shape) if axis not in axes]
    return arrays.reshape(graph, graph.with_shape(data.value, ones), kept)


@register_operator("EXPAND_DIMS")
def expand_dims(node: Node, data: Input, axis: Input) -> Value:
    (place,) = node.graph.axes([axis.integer()], data.rank + 1)
    padded = [1, *data.shape, 1]
    shape = [
        select(place > i, padded[i + 1], select(place == i, 1, padded[i]))
        for i in range(data.rank + 1)
    ]
    return arrays.reshape(node.graph, data.value, node.graph.settle(shape))


@register_operator("TRANSPOSE")
def transpose(node: Node, data: Input, permutation: Input) -> Value:
    graph, rank = node.graph, data.rank
    axes = graph.axes(permutation.integers(), rank)
    require(len(axes) == rank, f"the permutation has {len(axes)} axes, not {rank}")

    def placed(axis: int, values: list[Expr]) -> Expr:
        """The value at the output position that `axis` moves to."""
        return sum(select(a == axis, value, 0) for a, value in zip(axes, values, strict=True))

    shape = graph.settle(
        [sum(select(a == axis, n, 0) for axis, n in enumerate(data.shape)) for a in axes],
        (
            all_of(*(placed(axis, [1] * rank) == 1 for axis in range(rank))),
            "the permutation does not name every axis once",
        ),
    )
    if is_static(*axes):
        return arrays.transpose(graph, data.value, axes)
    return arrays.rearrange(
        graph, data.value, shape, lambda index: [placed(axis, index) for axis in range(rank)]
    )


@register_operator("CONCATENATION")
def concatenation(node: Node, first: Input, *others: Input) -> Value:
    axis = normalized_axis(node.options["axis"], first.rank)
    support(not node.options["fused_activation_function"], "a fused activation here")
    parts = [_in_output_scale(node, part) for part in (first, *others)]
    return arrays.concatenate(node.graph, parts, axis, first.dtype)


@register_operator("PACK")
def pack(node: Node, first: Input, *others: Input) -> Value:
    graph = node.graph
    axis = normalized_axis(node.options["axis"], first.rank + 1)
    shape = [*first.shape[:axis], 1, *first.shape[axis:]]
    parts = [graph.with_shape(part.value, first.shape) for part in (first, *others)]
    return arrays.concatenate(
        graph, [arrays.reshape(graph, part, shape) for part in parts], axis, first.dtype
    )


def _in_output_scale(node: Node, part: Input) -> Value:
    output = node.output
    if not (part.is_quantized and output.is_quantized) or quantization.same_quantization(
        part, output
    ):
        return part.value
    ratio = part.scale * (np.float32(1) / output.scale)
    store = quantization.store(node)

    def element(x: Expr) -> Expr:
        terms = (x, ratio), (tirx.const(-part.zero_point), ratio)
        return store(fixed_point.round_half_away(fixed_point.sum_of_products(*terms)))

    return arrays.elementwise(node.graph, element, part.expr)


def _pairs(table: Input, count: int) -> list[tuple[Expr, Expr]]:
    numbers = table.integers()
    require(len(numbers) == 2 * count, f"{table.tensor} must hold {count} pairs")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


@register_operator("PAD", "PADV2")
def pad(node: Node, data: Input, paddings: Input, fill: Input | None = None) -> Value:
    value = quantization.background(node.output) if fill is None else fill.typed
    return arrays.pad(node.graph, data.typed, _pairs(paddings, data.rank), value)


@register_operator("MIRROR_PAD")
def mirror_pad(node: Node, data: Input, paddings: Input) -> Value:
    skipped = int(node.options["mode"] == MirrorPadMode.REFLECT)  # The edge is not repeated.
    axes = list(zip(data.shape, _pairs(paddings, data.rank), strict=True))
    fits = (all_of(n >= 0, n + skipped <= size) for size, pair in axes for n in pair)
    shape = node.graph.settle(
        [size + before + after for size, (before, after) in axes],
        (all_of(*fits), "a padding is negative or wider than the input"),
    )

    def mirrored(position: Expr, size: Expr) -> Expr:
        beyond = select(position >= size, 2 * size - 1 - skipped - position, position)
        return select(position < 0, skipped - 1 - position, beyond)

    def source(index: list[Expr]) -> list[Expr]:
        return [mirrored(i - pair[0], size) for i, (size, pair) in zip(index, axes, strict=True)]

    return arrays.rearrange(node.graph, data.value, shape, source)


def _regroup(
    graph: Graph, value: Value, split: list[Expr], order: list[int], merged: list[Expr]
) -> Value:
    permuted = arrays.transpose(graph, arrays.reshape(graph, value, split), order)
    return arrays.reshape(graph, permuted, merged)


def blocks_to_space(graph: Graph, value: Value, rows: int, columns: int) -> Value:
    """Spreads the channels of each pixel over a block of `rows` x `columns` pixels."""
    batch, height, width, channels = graph.shape(value)
    require(min(rows, columns) > 0, "the block size must be positive")
    (depth,) = graph.settle(
        [channels // (rows * columns)],
        (channels % (rows * columns) == 0, "the channels do not divide into blocks"),
    )
    split = [batch, height, width, rows, columns, depth]
    merged = [batch, height * rows, width * columns, depth]
    return _regroup(graph, value, split, [0, 1, 3, 2, 4, 5], merged)


@register_operator("DEPTH_TO_SPACE")
def depth_to_space(node: Node, data: Input) -> Value:
    block = node.options["block_size"]
    return blocks_to_space(node.graph, data.expr, block, block)


def _in_blocks(graph: Graph, sizes: list[Expr], block: list[Expr]) -> list[Expr]:
    axes = [(size, n, divisor(n)) for size, n in zip(sizes, block, strict=True)]
    tiles = all_of(*(all_of(n > 0, size % safe == 0) for size, n, safe in axes))
    return graph.settle(
        [size // n for size, _, n in axes], (tiles, "the blocks do not tile the input")
    )


@register_operator("SPACE_TO_DEPTH")
def space_to_depth(node: Node, data: Input) -> Value:
    batch, *image, channels = data.shape
    block = node.options["block_size"]
    height, width = _in_blocks(node.graph, image, [block, block])
    split = [batch, height, block, width, block, channels]
    merged = [batch, height, width, block * block * channels]
    return _regroup(node.graph, data.expr, split, [0, 1, 3, 2, 4, 5], merged)


def _interleaved(first: list[Expr], second: list[Expr]) -> list[Expr]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


@register_operator("SPACE_TO_BATCH_ND")
def space_to_batch_nd(node: Node, data: Input, block_shape: Input, paddings: Input) -> Value:
    graph = node.graph
    block = graph.settle(block_shape.integers())
    count = len(block)
    widths = [(0, 0), *_pairs(paddings, count), (0, 0)]
    padded = arrays.pad(graph, data.expr, widths, quantization.background(node.output))
    batch, *image, channels = graph.shape(padded)
    image = _in_blocks(graph, image, block)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)]
    split = [batch, *_interleaved(image, block), channels]
    return _regroup(graph, padded, split, order, [batch * product(block), *image, channels])


@register_operator("BATCH_TO_SPACE_ND")
def batch_to_space_nd(node: Node, data: Input, block_shape: Input, crops: Input) -> Value:
    graph = node.graph
    block = graph.settle(block_shape.integers())
    count = len(block)
    stacked, *image, channels = data.shape
    (batch,) = _in_blocks(graph, [stacked], [product(block)])
    order = [
        count,
        *_interleaved([*range(count + 1, 2 * count + 1)], [*range(count)]),
        2 * count + 1,
    ]
    spread = [size * n for size, n in zip(image, block, strict=True)]
    whole = _regroup(
        graph, data.expr, [*block, batch, *image, channels], order, [batch, *spread, channels]
    )
    margins = _pairs(crops, count)
    shape = graph.settle(
        [batch, *(n - a - b for n, (a, b) in zip(spread, margins, strict=True)), channels],
        (all_of(*(n >= 0 for pair in margins for n in pair)), "a crop is negative"),
    )
    return arrays.crop(graph, whole, [0, *(before for before, _ in margins), 0], shape)
