"""Operators that look values up by index. An index out of range raises IndexError."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import scans
from relay_sparse.kernels.scalars import Expr, as_index
from relay_sparse.ops.hints import Hint, hinted

from .. import arrays, quantized_layers
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import all_of, is_static, normalized_axis, require, select, support
from ..table import register_operator

_OUT_OF_RANGE = "an index is out of range"


def _take(graph: Graph, table: Value, indices: Input, axis: int, batch_dims: int = 0) -> Value:
    indices.expect("int16", "int32", "int64")
    extents = graph.shape(table)
    positions = graph.checked(
        graph.with_shape(indices.typed, [*extents[:batch_dims], *indices.shape[batch_dims:]]),
        lambda i, _: all_of(i >= 0, i < extents[axis]),
        _OUT_OF_RANGE,
    )
    shape = graph.settle([*extents[:axis], *indices.shape[batch_dims:], *extents[axis + 1 :]])
    end = axis + indices.rank - batch_dims

    def source(index: list[Expr], lookup: Expr) -> list[Expr]:
        return [*index[:axis], lookup(*index[:batch_dims], *index[axis:end]), *index[end:]]

    if arrays.is_known(table, positions) and arrays.is_small(shape):
        return arrays.rearrange(graph, table, shape, lambda at: source(at, lambda *i: positions[i]))
    return graph.generate(
        shape, lambda index, x, at: x(*map(as_index, source(index, at))), table, positions
    )


def _take_rows(graph: Graph, table: Input, ids: Input) -> Value:
    if table.dtype not in ("float32", "float64") or (table.is_constant and ids.is_constant):
        return _take(graph, table.value, ids, 0)
    rows = graph.expr(_take(graph, table.expr, ids, 0))
    return hinted(Hint.GATHER_ROWS, rows, table.expr, ids.expr)


@register_operator("GATHER")
def gather(node: Node, table: Input, indices: Input) -> Value:
    axis = normalized_axis(node.options["axis"], table.rank)
    batch_dims = node.options["batch_dims"]
    batch_dims += indices.rank if batch_dims < 0 else 0
    require(0 <= batch_dims <= min(axis, indices.rank), f"batch_dims is {batch_dims}")
    if axis == 0:
        return _take_rows(node.graph, table, indices)
    return _take(node.graph, table.value, indices, axis, batch_dims)


@register_operator("GATHER_ND")
def gather_nd(node: Node, table: Input, indices: Input) -> Value:
    graph = node.graph
    indices.expect("int16", "int32", "int64")
    *entries, depth = indices.shape
    support(is_static(depth), "an open number of coordinates")
    require(depth <= table.rank, f"{depth} coordinates are too many for rank {table.rank}")

    def is_valid(coordinate: Expr, position: Expr) -> Expr:
        extent = sum(select(position % depth == a, table.shape[a], 0) for a in range(depth))
        return all_of(coordinate >= 0, coordinate < extent)

    def element(index: list[Expr], source: te.Tensor, at: te.Tensor) -> Expr:
        entry, rest = index[: len(entries)], index[len(entries) :]
        return source(*(as_index(at(*entry, axis)) for axis in range(depth)), *rest)

    positions = graph.checked(indices.typed, is_valid, _OUT_OF_RANGE)
    shape = graph.settle([*entries, *table.shape[depth:]])
    return graph.generate(shape, element, table.expr, positions)


@register_operator("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node, ids: Input, table: Input) -> Value:
    graph = node.graph
    ids.expect_rank(1)
    if table.dtype == node.output.dtype:
        return _take_rows(graph, table, ids)
    node.output.expect("float32", "float16")
    rows = quantized_layers.real_rows(node, table, lambda part: _take(graph, part, ids, 0))
    return arrays.cast(graph, rows, node.output.dtype)


@register_operator("BUCKETIZE")
def bucketize(node: Node, data: Input) -> Value:
    data.expect("float32", "float64", "int32", "int64")
    boundaries = np.array(node.options["boundaries"] or (), "float32")
    require((np.diff(boundaries) >= 0).all(), "the boundaries are not sorted")
    common = "float64" if data.dtype == "float64" else "float32"
    edge = te.reduce_axis((as_index(0), as_index(boundaries.size)))

    def element(index: list[Expr], x: te.Tensor, edges: te.Tensor) -> Expr:
        is_below = x(*index).astype(common) < edges(edge).astype(common)
        return te.sum(tirx.Select(is_below, 0, 1), edge)

    return node.graph.generate(data.shape, element, data.expr, boundaries)


@register_operator("HASHTABLE_LOOKUP")
def hashtable_lookup(node: Node, queries: Input, keys: Input, rows: Input) -> list[Value]:
    """The row of each query among the sorted keys, or zeros, and whether it was there."""
    graph = node.graph
    for operand in (queries, keys):
        operand.expect("int32")
        operand.expect_rank(1)
    table = graph.with_shape(rows.expr, [*keys.shape, *rows.shape[1:]])
    places = graph.kernel(scans.find_sorted, keys.expr, queries.expr)

    def element(index: list[Expr], source: te.Tensor, at: te.Tensor) -> Expr:
        place = at(index[0])
        return tirx.if_then_else(place >= 0, source(place, *index[1:]), tirx.const(0, rows.dtype))

    places = graph.expr(places)
    return [
        graph.generate([*queries.shape, *rows.shape[1:]], element, table, places),
        arrays.elementwise(graph, lambda place: (place >= 0).astype("uint8"), places),
    ]
