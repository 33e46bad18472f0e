"""The StableHLO operators that LiteRT runs, which models from JAX and PyTorch contain."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tflite import ReduceWindowFunction
from tvm import te, tirx

from relay_sparse.kernels import fixed_point, scans, scatter
from relay_sparse.kernels.scalars import Expr, as_index, dtype_of, item_bytes

from .. import arrays
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import all_of, clamp, maximum, require, select, support
from ..table import register_operator

Combine = Callable[[Expr, Expr], Expr]


def _or_for_bools(numeric: Combine, logical: Combine) -> Combine:
    return lambda a, b: (logical if dtype_of(a) == "bool" else numeric)(a, b)


def _shift_left(value: Expr, bits: Expr) -> Expr:
    dtype = dtype_of(value)
    allowed = fixed_point.clamp(bits, 0, 8 * item_bytes(dtype) - 1)
    return tirx.Select(allowed == bits, value << allowed, tirx.const(0, dtype))


_FORMS: dict[str, Combine] = {
    "STABLEHLO_ADD": _or_for_bools(operator.add, tirx.any),
    "STABLEHLO_MULTIPLY": _or_for_bools(operator.mul, tirx.all),
    "STABLEHLO_MAXIMUM": _or_for_bools(tirx.max, tirx.any),
    "STABLEHLO_MINIMUM": _or_for_bools(tirx.min, tirx.all),
    "STABLEHLO_AND": _or_for_bools(operator.and_, tirx.all),
    "STABLEHLO_SHIFT_LEFT": _shift_left,
}
_WINDOW_FUNCTIONS = {
    ReduceWindowFunction.ADD: "STABLEHLO_ADD",
    ReduceWindowFunction.MUL: "STABLEHLO_MULTIPLY",
    ReduceWindowFunction.MINIMUM: "STABLEHLO_MINIMUM",
    ReduceWindowFunction.MAXIMUM: "STABLEHLO_MAXIMUM",
    ReduceWindowFunction.ALL: "STABLEHLO_MINIMUM",
    ReduceWindowFunction.ANY: "STABLEHLO_MAXIMUM",
}


def _expect_plain(data: Input) -> None:
    support(not data.is_quantized and data.dtype != "complex64", "quantised or complex values here")


@register_operator(*_FORMS)
def binary(node: Node, a: Input, b: Input) -> Value:
    _expect_plain(a)
    require(a.dtype == b.dtype, f"the operands are {a.dtype} and {b.dtype}")
    return arrays.elementwise(node.graph, _FORMS[node.operator.opcode], a.expr, b.expr)


def _listed(node: Node, *names: str) -> list[list[int]]:
    return [list(node.options[name] or ()) for name in names]


def _combiner(node: Node, option: str) -> Combine:
    """The function of (old, new) in a subgraph. An empty subgraph returns the new value."""
    operators = node.graph.model.subgraphs[node.options[option]].operators
    if not operators:
        return lambda _, new: new
    opcode = operators[0].opcode
    support(len(operators) == 1 and opcode in _FORMS, "a combiner other than one plain operator")
    return _FORMS[opcode]


def _padded(
    graph: Graph, data: Input, fill: Input, widths: Sequence[tuple[int, int, int]]
) -> Value:
    """`widths` has (before, after, step) for each axis; a negative width crops."""
    require(all(step > 0 for *_, step in widths), "an interior padding is negative")
    require(fill.dtype == data.dtype, f"the operands are {data.dtype} and {fill.dtype}")
    shape = [
        maximum((n - 1) * step + 1, 0) + before + after
        for n, (before, after, step) in zip(data.shape, widths, strict=True)
    ]
    starts, steps = ([width[part] for width in widths] for part in (0, 2))
    return arrays.spread(graph, data.expr, starts, steps, graph.settle(shape), fill.typed)


@register_operator("STABLEHLO_PAD")
def pad(node: Node, data: Input, fill: Input) -> Value:
    widths = _listed(node, "edge_padding_low", "edge_padding_high", "interior_padding")
    return _padded(node.graph, data, fill, [(a, b, n + 1) for a, b, n in zip(*widths, strict=True)])


def _reduce_windows(
    graph: Graph, data: Value, initial: Input, combine: Combine, *geometry: Sequence[Expr]
) -> Value:
    """`geometry` is the window's sizes, strides and dilations."""
    axes = list(zip(*geometry, strict=True))
    positive = all_of(*(n > 0 for axis in axes for n in axis)), "a window's size or step is 0"
    graph.settle([], positive)
    shape = graph.settle(
        [
            maximum((n - (size - 1) * gap - 1) // maximum(stride, 1) + 1, 0)
            for n, (size, stride, gap) in zip(graph.shape(data), axes, strict=True)
        ]
    )
    return graph.kernel(
        lambda x, first: scans.fold_windows(x, first, shape, axes, combine), data, initial.expr
    )


@register_operator("REDUCE_WINDOW")
def reduce_window(
    node: Node, data: Input, initial: Input, sizes: Input, strides: Input, gaps: Input
) -> Value:
    _expect_plain(data)
    combine = _FORMS[_WINDOW_FUNCTIONS[node.options["reduce_function"]]]
    geometry = (operand.integers() for operand in (sizes, strides, gaps))
    return _reduce_windows(node.graph, data.expr, initial, combine, *geometry)


@register_operator("STABLEHLO_REDUCE_WINDOW")
def padded_reduce_window(node: Node, data: Input, initial: Input) -> Value:
    _expect_plain(data)
    names = "base_dilations", "window_dimensions", "window_strides", "window_dilations"
    steps, *geometry = (values or [1] * data.rank for values in _listed(node, *names))
    edges = node.options["padding"] or [0] * (2 * data.rank)
    widths = list(zip(edges[::2], edges[1::2], steps, strict=True))
    padded = _padded(node.graph, data, initial, widths)
    combine = _combiner(node, "body_subgraph_index")
    return _reduce_windows(node.graph, padded, initial, combine, *geometry)


class _Windows:
    """How a gather's result, or a scatter's updates, maps to windows of the data."""

    def __init__(self, node: Node, data: Input, indices: Input, *options: str) -> None:
        indices.expect("int32", "int64")
        self.window_axes, dropped, self.indexed = _listed(node, *options)
        self.kept = [axis for axis in range(data.rank) if axis not in dropped]
        self._axis = axis = node.options["index_vector_dim"]
        self._rank = data.rank
        self.batch = [n for position, n in enumerate(indices.shape) if position != axis]
        rank = len(self.batch) + len(self.kept)
        require(
            0 <= axis <= indices.rank
            and (axis < indices.rank or len(self.indexed) == 1)
            and len(self.window_axes) == len(self.kept)
            and all(
                len(set(axes) & set(range(limit))) == len(axes)
                for axes, limit in ((self.window_axes, rank), (self.indexed, data.rank))
            ),
            "the dimension numbers do not fit the operands",
        )
        shape = [len(self.indexed) if i == axis else n for i, n in enumerate(indices.shape)]
        self.indices = node.graph.with_shape(indices.expr, shape)

    def shape(self, window: Sequence[Expr]) -> list[Expr]:
        shape = list(self.batch)
        for axis, size in sorted(zip(self.window_axes, window, strict=True), key=lambda x: x[0]):
            shape.insert(axis, size)
        return shape

    def place(self, index: list[Expr], indices: te.Tensor) -> list[tuple[Expr, Expr]]:
        """For each axis of the data, the window's start and the offset within it."""
        batch = [i for axis, i in enumerate(index) if axis not in self.window_axes]
        has_vector = len(indices.shape) > len(batch)
        starts = {
            axis: as_index(indices(*batch[: self._axis], *[n] * has_vector, *batch[self._axis :]))
            for n, axis in enumerate(self.indexed)
        }
        offsets = {axis: index[n] for axis, n in zip(self.kept, self.window_axes, strict=True)}
        return [(starts.get(axis, 0), offsets.get(axis, 0)) for axis in range(self._rank)]


@register_operator("STABLEHLO_GATHER")
def gather(node: Node, data: Input, indices: Input) -> Value:
    """Start indices are clamped so that each slice is inside the data, as StableHLO says."""
    windows = _Windows(
        node, data, indices, "offset_dims", "collapsed_slice_dims", "start_index_map"
    )
    (sizes,) = _listed(node, "slice_sizes")
    slack = [whole - max(size, 1) for whole, size in zip(data.shape, sizes, strict=True)]
    shape = node.graph.settle(
        windows.shape([sizes[axis] for axis in windows.kept]),
        (all_of(*(n >= 0 for n in slack)), "a slice is larger than the input"),
    )

    def element(index: list[Expr], source: te.Tensor, at: te.Tensor) -> Expr:
        axes = zip(windows.place(index, at), slack, strict=True)
        return source(*(as_index(clamp(start, 0, n) + offset) for (start, offset), n in axes))

    return node.graph.generate(shape, element, data.expr, windows.indices)


@register_operator("STABLEHLO_SCATTER")
def scatter_windows(node: Node, data: Input, indices: Input, updates: Input) -> Value:
    """An update outside the data is skipped, as StableHLO says."""
    graph = node.graph
    _expect_plain(data)
    require(data.dtype == updates.dtype, f"the operands are {data.dtype} and {updates.dtype}")
    options = "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    windows = _Windows(node, data, indices, *options)
    values = graph.with_shape(
        updates.expr, windows.shape([updates.shape[axis] for axis in windows.window_axes])
    )

    def target(index: list[Expr], at: te.Tensor) -> Expr:
        position, inside = as_index(0), []
        for (start, offset), size in zip(windows.place(index, at), data.shape, strict=True):
            inside += [start + offset >= 0, start + offset < size]
            position = position * size + start + offset
        return as_index(select(all_of(*inside), position, -1))

    combine = _combiner(node, "update_computation_subgraph_index")
    return graph.kernel(
        lambda old, at, new: scatter.update(old, at, new, combine),
        *(data.expr, graph.generate(graph.shape(values), target, windows.indices), values),
    )
