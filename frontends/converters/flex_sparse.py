"""TensorFlow's operators on sparse and ragged tensors, which a model holds as Flex operators."""

from __future__ import annotations

import numpy as np
from tvm import relax, te, tirx

from relay_sparse.kernels import sparse_tensors as loops
from relay_sparse.kernels.bags import Divisor
from relay_sparse.kernels.grouping import Duplicates
from relay_sparse.kernels.scalars import Expr, as_index, product
from relay_sparse.ops import bags, sparse_tensors

from .. import arrays, flex
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import clamp, is_static, require, select, support
from ..table import register_operator
from .sparse import sparse_to_dense

_NUMBERS = ("float32", "float64", "int32", "int64")
_DIVISORS = {
    f"FlexSparseSegment{name}{suffix}": divisor
    for name, divisor in (
        ("Sum", Divisor.NONE),
        ("Mean", Divisor.COUNT_OR_ONE),
        ("SqrtN", Divisor.ROOT_OF_COUNT_OR_ONE),
    )
    for suffix in ("", "WithNumSegments")
}
SEGMENT_OPCODES = tuple(_DIVISORS)
_MAX_SEGMENTS = 2**31


def _coordinates(graph: Graph, indices: Input, shape: Input) -> relax.Expr:
    """The coordinates of a sparse tensor's entries, with one column for each axis of `shape`."""
    indices.expect("int32", "int64")
    indices.expect_rank(2)
    shape.expect_rank(1)
    support(is_static(*shape.shape), "a sparse tensor whose rank is open")
    return graph.expr(graph.with_shape(indices.expr, [indices.shape[0], *shape.shape]))


def _from_last(graph: Graph, vector: Value, more: int) -> list[Expr]:
    """The last element of `vector` plus `more`, as an extent; 0 if there is none."""

    def element(_: list[Expr], source: te.Tensor) -> Expr:
        size = source.shape[0]
        last = clamp(as_index(source(size - 1)), -more, _MAX_SEGMENTS - more)
        return tirx.if_then_else(size > 0, as_index(last + more), as_index(0))

    return graph.extents(graph.generate([1], element, vector))


@register_operator(*_DIVISORS)
def sparse_segment(
    node: Node, table: Input, ids: Input, segments: Input, count: Input | None = None
) -> Value:
    graph = node.graph
    table.expect(*_NUMBERS)
    ids.expect_rank(1)
    places = graph.expr(graph.with_shape(segments.expr, ids.shape))
    (rows,) = _from_last(graph, places, 1) if count is None else graph.settle([count.integer()])
    grouped = bags.group_segments(places, rows, ids.expr, is_sorted=True)
    splits, picks = bags.fields(graph.builder, grouped)
    return bags.bag(table.expr, picks, splits, divisor=_DIVISORS[node.operator.opcode])


@register_operator("FlexSparseTensorDenseMatMul")
def sparse_dense_matmul(
    node: Node, indices: Input, values: Input, shape: Input, dense: Input
) -> Value:
    graph, options = node.graph, flex.attributes(node.operator)
    values.expect(*_NUMBERS)
    dense.expect(values.dtype)
    dense.expect_rank(2)
    places, sizes = _coordinates(graph, indices, shape), shape.integers()
    require(len(sizes) == 2, "the sparse operand is not a matrix")
    if options["adjoint_a"]:
        places, sizes = graph.expr(arrays.flip(graph, places, [1])), sizes[::-1]
    table = arrays.transpose(graph, dense.value, [1, 0]) if options["adjoint_b"] else dense.value
    depth = graph.shape(table)[0]
    matrix = bags.extents(
        *graph.settle([sizes[0], depth], (sizes[1] == depth, "the depths differ"))
    )
    problem = f"{node.operator.opcode}: an index is outside the sparse operand"
    grouped = bags.GROUP_ENTRIES(
        *(places, matrix, graph.expr(graph.with_shape(values.expr, indices.shape[:1])), matrix),
        attrs=bags.EntriesAttrs(Duplicates.KEEP.value, problem=problem),
    )
    splits, ids, weights = bags.fields(graph.builder, grouped)
    return bags.bag(graph.expr(table), ids, splits, weights)


register_operator("FlexSparseToDense")(sparse_to_dense)


@register_operator("FlexSparseReshape")
def sparse_reshape(node: Node, indices: Input, shape: Input, new_shape: Input) -> list[Value]:
    graph = node.graph
    call = sparse_tensors.SPARSE_RESHAPE(
        _coordinates(graph, indices, shape), shape.expr, new_shape.expr
    )
    places, sizes = bags.fields(graph.builder, call)
    is_given = arrays.is_known(new_shape.value) and all(
        graph.simplify(size >= 0) is True for size in new_shape.integers()
    )
    return [places, new_shape.value if is_given else sizes]


@register_operator("FlexSparseReorder")
def sparse_reorder(node: Node, indices: Input, values: Input, shape: Input) -> list[Value]:
    graph = node.graph
    places = _coordinates(graph, indices, shape)
    order, _ = bags.fields(graph.builder, sparse_tensors.SORTING_ORDER(places, shape.expr))
    return [
        graph.generate(graph.shape(x), lambda at, x, by: x(by(at[0]), *at[1:]), x, order)
        for x in (places, graph.with_shape(values.expr, indices.shape[:1]))
    ]


@register_operator("FlexSparseFillEmptyRows")
def sparse_fill_empty_rows(
    node: Node, indices: Input, values: Input, shape: Input, default: Input
) -> list[Value]:
    graph = node.graph
    default.expect(values.dtype)
    places = _coordinates(graph, indices, shape)
    return sparse_tensors.emit_filled_rows(
        graph.builder,
        graph.extents,
        places,
        graph.expr(graph.with_shape(values.expr, indices.shape[:1])),
        graph.settle(shape.integers()[:1])[0],
        graph.expr(arrays.reshape(graph, default.typed, [])),
    )


def _counts(
    node: Node, places: Value, rows: list[Expr], size: Input, values: Input, weights: Input
) -> Value:
    graph, is_binary = node.graph, bool(flex.attributes(node.operator)["binary_output"])
    weights.expect(*_NUMBERS)
    amounts: Value = np.ones([], weights.dtype)
    if not (is_binary or graph.same([product(weights.shape)], [0])):
        amounts = graph.with_shape(weights.typed, values.shape)
        amounts = arrays.reshape(graph, amounts, graph.shape(places)[:1])
    shape = graph.settle([*rows, size.integer()])
    return sparse_tensors.bincount(graph.expr(places), shape, graph.expr(amounts), is_binary)


def _pairs(graph: Graph, rows: Value, values: Input) -> Value:
    """The coordinates whose row is the first number in each row of `rows`."""
    values.expect("int32", "int64")

    def element(at: list[Expr], first: te.Tensor, second: te.Tensor) -> Expr:
        return select(at[1] == 0, first(at[0], *[0] * (first.ndim - 1)), second(at[0]))

    count = graph.shape(rows)[0]
    return graph.expr(
        graph.generate([count, 2], element, rows, graph.with_shape(values.expr, [count]))
    )


@register_operator("FlexBincount", "FlexDenseBincount")
def dense_bincount(node: Node, values: Input, size: Input, weights: Input) -> Value:
    graph, padded = node.graph, values.expr
    if node.operator.opcode == "FlexBincount" or values.rank < 2:
        padded = graph.expr(arrays.reshape(graph, padded, graph.settle([product(values.shape)])))
    places = graph.expr(sparse_tensors.ROW_COORDINATES(padded))
    return _counts(node, places, graph.shape(padded)[:-1], size, values, weights)


@register_operator("FlexSparseBincount")
def sparse_bincount(
    node: Node, indices: Input, values: Input, shape: Input, size: Input, weights: Input
) -> Value:
    graph = node.graph
    rows, sizes = _coordinates(graph, indices, shape), shape.integers()
    require(len(sizes) in (1, 2), "the sparse tensor must have rank 1 or 2")
    if len(sizes) == 1:
        return dense_bincount(node, values, size, weights)
    return _counts(node, _pairs(graph, rows, values), sizes[:1], size, values, weights)


@register_operator("FlexRaggedBincount")
def ragged_bincount(node: Node, splits: Input, values: Input, size: Input, weights: Input) -> Value:
    graph = node.graph
    for vector in (splits, values):
        vector.expect("int32", "int64")
        vector.expect_rank(1)
    rows = graph.expr(graph.kernel(lambda x: loops.row_ids(x, values.shape[0]), splits.expr))
    return _counts(node, _pairs(graph, rows, values), [splits.shape[0] - 1], size, values, weights)


def _row_splits(graph: Graph, kinds: list[bytes], partitions: list[Input]) -> list[relax.Expr]:
    """The row splits of each ragged axis, however the operator gives its rows."""
    require(
        kinds and len(kinds) == len(partitions), "row_partition_types does not fit the operands"
    )
    levels: list[relax.Expr] = []
    rows = None
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == b"FIRST_DIM_SIZE" and rows is None and not levels:
            (rows,) = graph.settle([partition.integer()])
            continue
        partition.expect("int32", "int64")
        partition.expect_rank(1)
        if kind == b"ROW_SPLITS":
            levels.append(partition.expr)
            rows = None
            continue
        if rows is None and levels:
            (rows,) = _from_last(graph, levels[-1], 0)
        support(kind == b"VALUE_ROWIDS" and rows is not None, f"the row partitions {kinds}")
        grouped = bags.group_segments(partition.expr, rows, partition.expr, is_sorted=True)
        levels.append(bags.fields(graph.builder, grouped)[0])
        rows = partition.shape[0]
    require(levels, "it has no row partition")
    return levels


@register_operator("FlexRaggedTensorToTensor")
def ragged_to_tensor(
    node: Node, shape: Input, values: Input, default: Input, *partitions: Input
) -> Value:
    graph, kinds = node.graph, flex.attributes(node.operator)["row_partition_types"]
    require(values.rank > 0, "the values are a scalar")
    levels = _row_splits(graph, kinds, list(partitions))
    counts = [*(graph.shape(splits)[0] - 1 for splits in levels), values.shape[0]]
    longest = [
        graph.extents(graph.kernel(lambda x, n=count: loops.longest_row(x, n), splits))[0]
        for splits, count in zip(levels, counts[1:], strict=True)
    ]
    sizes = [counts[0], *longest, *values.shape[1:]]
    if shape.rank:  # A scalar says that no size is given, and -1 that one is not.
        given = shape.integers()
        require(len(given) == len(sizes), f"the shape must have {len(sizes)} dimensions")
        sizes = [select(n < 0, size, n) for n, size in zip(given, sizes, strict=True)]
    fits = (
        (graph.same([n], [1]) or n == whole, "the default value does not fit a value's shape")
        for n, whole in zip(default.shape[::-1], values.shape[:0:-1], strict=False)
    )
    return sparse_tensors.RAGGED_TO_DENSE(
        bags.extents(*graph.settle(sizes, *fits)), values.expr, default.expr, *levels
    )
