"""Operators that scatter values by index, or find indices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np
from tflite import CombinerType
from tvm import te, tirx

from relay_sparse.kernels import scatter
from relay_sparse.kernels.scalars import INDEX, Expr
from relay_sparse.ops import reduce, sparse_tensors
from relay_sparse.ops.sparse_to_dense import sparse_to_dense as dense_from_entries

from .. import arrays
from ..graph import Value
from ..node import Input, Node
from ..symbolic import is_static, require, support
from ..table import register_operator
from .casts import is_nonzero

# Each reducer's initial value for a dtype, and its combiner. MAX and MIN skip NaN.
_SEGMENT_REDUCERS: dict[str, tuple[Callable[[str], Expr], Callable[[Expr, Expr], Expr]]] = {
    "UNSORTED_SEGMENT_SUM": (lambda _: 0, operator.add),
    "UNSORTED_SEGMENT_PROD": (lambda _: 1, operator.mul),
    "UNSORTED_SEGMENT_MAX": (tirx.min_value, lambda old, new: tirx.Select(old < new, new, old)),
    "UNSORTED_SEGMENT_MIN": (tirx.max_value, lambda old, new: tirx.Select(new < old, new, old)),
}
_NORM_POWERS = {CombinerType.SUM: 0, CombinerType.MEAN: 1, CombinerType.SQRTN: 2}


@register_operator("SPARSE_TO_DENSE")
def sparse_to_dense(
    node: Node, indices: Input, output_shape: Input, values: Input, default: Input
) -> Value:
    graph = node.graph
    entries = values.expr
    if values.rank == 1 and indices.rank > 0:
        entries = graph.with_shape(entries, indices.shape[:1])
    shape, coordinates = graph.settle(output_shape.integers()), indices.expr
    if indices.rank == 2 and not is_static(indices.shape[1]):
        coordinates = graph.with_shape(coordinates, [indices.shape[0], len(shape)])
    return dense_from_entries(
        coordinates,
        shape,
        entries,
        graph.expr(arrays.reshape(graph, default.typed, [])),
    )


@register_operator("SCATTER_ND")
def scatter_nd(node: Node, indices: Input, updates: Input, shape: Input) -> Value:
    graph = node.graph
    indices.expect("int32", "int64")
    support(updates.dtype != "complex64", "complex arithmetic")
    *entries, depth = indices.shape
    support(is_static(depth), "an open number of coordinates")
    extents = graph.settle(shape.integers())
    require(depth <= len(extents), f"{depth} coordinates are too many for rank {len(extents)}")
    slices = graph.with_shape(updates.expr, [*entries, *extents[depth:]])
    combine = tirx.any if updates.dtype == "bool" else operator.add
    return graph.kernel(
        lambda at, values: scatter.scatter(at, values, extents, 0, combine), indices.expr, slices
    )


def _segments(node: Node, data: Input, ids: Input, count: Expr, opcode: str) -> Value:
    graph = node.graph
    data.expect("float32", "int32", "int64")
    ids.expect("int32", "int64")
    require(ids.rank <= data.rank, "the ids have a higher rank than the data")
    initial, combine = _SEGMENT_REDUCERS[opcode]
    shape = graph.settle([count, *data.shape[ids.rank :]])
    places = graph.with_shape(ids.typed, data.shape[: ids.rank])
    if opcode == "UNSORTED_SEGMENT_SUM" and ids.rank == 1:
        return sparse_tensors.segment_sum(data.expr, graph.expr(places), shape[0])

    def build(at: te.Tensor, values: te.Tensor) -> te.Tensor:
        return scatter.scatter(at, values, shape, initial(data.dtype), combine, drop_negative=True)

    return graph.kernel(
        build, arrays.reshape(graph, places, [*data.shape[: ids.rank], 1]), data.expr
    )


@register_operator(*_SEGMENT_REDUCERS)
def unsorted_segment(node: Node, data: Input, ids: Input, count: Input) -> Value:
    return _segments(node, data, ids, count.integer(), node.operator.opcode)


@register_operator("SEGMENT_SUM")
def segment_sum(node: Node, data: Input, ids: Input) -> Value:
    ids.expect_rank(1)
    if ids.is_constant:
        steps = np.diff(ids.value, prepend=-1)
        require(
            np.isin(steps, (0, 1)).all() and steps[:1].all(),
            "segment ids must start at 0 and rise by 0 or 1",
        )
        count = int(steps.sum())
    else:
        graph, counts = node.graph, node.graph.segment_counts
        if ids.expr not in counts:
            (counts[ids.expr],) = graph.extents(graph.kernel(scatter.count_segments, ids.expr))
        count = counts[ids.expr]
    return _segments(node, data, ids, count, "UNSORTED_SEGMENT_SUM")


@register_operator("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    node: Node,
    ids: Input,
    indices: Input,
    dense_shape: Input,
    weights: Input,
    table: Input,
) -> Value:
    graph, bags = node.graph, dense_shape.integers()
    ids.expect_rank(1)
    for operand in (weights, table):
        operand.expect("float32")
    require(bags and table.rank >= 2, "dense_shape is empty, or the table has no rows")
    shape = graph.settle([*bags[:-1], *table.shape[1:]])
    power = _NORM_POWERS[node.options["combiner"]]
    return graph.kernel(
        functools.partial(scatter.embedding_bags, shape=shape, norm_power=power),
        ids.expr,
        graph.with_shape(indices.expr, [*ids.shape, len(bags)]),
        graph.with_shape(weights.expr, ids.shape),
        table.expr,
    )


@register_operator("WHERE")
def where(node: Node, condition: Input) -> Value:
    graph = node.graph
    require(condition.rank > 0, "the condition is a scalar")
    mask = graph.expr(arrays.elementwise(graph, is_nonzero, condition.expr))
    total = reduce.sum(graph.expr(arrays.cast(graph, mask, INDEX)))
    (count,) = graph.extents(arrays.reshape(graph, total, [1]))
    return graph.kernel(lambda x: scatter.true_coordinates(x, count), mask)


@register_operator("UNIQUE")
def unique(node: Node, data: Input) -> list[Value]:
    graph = node.graph
    data.expect("float32", "int8", "uint8", "int16", "int32", "int64")
    data.expect_rank(1)
    _, positions = node.outputs
    values, places, count = graph.kernels(lambda x: scatter.unique(x, positions.dtype), data.expr)
    return [arrays.crop(graph, values, [0], graph.extents(count)), places]
