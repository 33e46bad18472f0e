"""The reducers, ARG_MAX, ARG_MIN and CUMSUM. Their axes may be computed at run time."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import fixed_point, scans
from relay_sparse.kernels.scalars import Expr, as_index, product
from relay_sparse.ops import reduce

from .. import arrays, quantization
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import all_of, any_of, divisor, is_static, require, select
from ..table import register_operator

_REDUCERS = {
    "SUM": reduce.sum,
    "MEAN": reduce.mean,
    "REDUCE_PROD": reduce.prod,
    "REDUCE_MAX": reduce.max,
    "REDUCE_MIN": reduce.min,
    "REDUCE_ANY": reduce.any,
    "REDUCE_ALL": reduce.all,
}
_SHAPE_REDUCERS = {"SUM": operator.add, "REDUCE_PROD": operator.mul}
_SIMD_CHANNELS = 16


@dataclass(frozen=True)
class _Reduction:
    """A reduction over fixed `axes` of `data`, which may be a reshaped view of the input."""

    data: Value
    axes: list[int]
    keepdims: bool
    is_reduced: list[Expr]  # One flag for each axis of the input.
    count: Expr  # How many elements are reduced into each result.
    shape: list[Expr]

    def apply(self, graph: Graph, opcode: str, dtype: str) -> Value:
        data = arrays.cast(graph, self.data, dtype)
        if self.axes:  # In Relay an empty list means every axis; in TFLite, none.
            data = _REDUCERS[opcode](graph.expr(data), self.axes, self.keepdims)
        return arrays.reshape(graph, data, self.shape)


def _reduction(node: Node, data: Input, axes: Input) -> _Reduction:
    graph, keepdims = node.graph, bool(node.options["keep_dims"])
    counted = graph.axes(axes.integers(), data.rank) if data.rank else []
    marks = [select(any_of(*(axis == i for axis in counted)), 1, 0) for i in range(data.rank)]
    flags = [mark == 1 for mark in graph.settle(marks)]
    kept = [select(flag, 1, n) for flag, n in zip(flags, data.shape, strict=True)]
    taken = [select(flag, n, 1) for flag, n in zip(flags, data.shape, strict=True)]
    if is_static(*flags):
        shape = [n for flag, n in zip(flags, kept, strict=True) if keepdims or not flag]
        chosen = [axis for axis, flag in enumerate(flags) if flag]
        shape = graph.settle(shape)
        return _Reduction(data.value, chosen, keepdims, flags, product(taken), shape)

    # The axes are known only at run time: copy each result's elements into a row, and reduce rows.
    *kept, count = graph.settle([*kept, product(taken)])
    shape = kept if keepdims else _without_reduced(node, data, flags, len(counted))
    extents = [product(shape), count]
    rows = graph.kernel(lambda x: scans.rows_to_reduce(x, flags, extents), data.expr)
    return _Reduction(graph.expr(rows), [1], False, flags, extents[1], shape)


def _without_reduced(node: Node, data: Input, flags: list[Expr], listed: int) -> list[Expr]:
    """The result's shape for run-time axes. They may repeat, so the declared rank is used."""
    rank = len(node.output.tensor.shape)
    is_unranked = rank == 0 and listed < data.rank
    if is_unranked or not data.rank - listed <= rank < data.rank:
        rank = max(data.rank - listed, 0)
    places = node.graph.settle(
        [sum(select(flag, 0, 1) for flag in flags[:axis]) for axis in range(data.rank + 1)]
    )
    shape = [
        sum(select(flags[i], 0, select(places[i] == place, n, 0)) for i, n in enumerate(data.shape))
        for place in range(rank)
    ]
    problem = f"the axes must leave a tensor of rank {rank}"
    return node.graph.settle(shape, (places[-1] == rank, problem))


@register_operator(*_REDUCERS)
def reducer(node: Node, data: Input, axes: Input) -> Value:
    graph, opcode = node.graph, node.operator.opcode
    data.expect("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
    plan = _reduction(node, data, axes)
    is_shape = data.dtype in ("int32", "int64") and data.rank == 1 and arrays.is_small(data.shape)
    if is_shape and opcode in _SHAPE_REDUCERS and arrays.is_known(plan.data) and plan.axes:
        total = functools.reduce(_SHAPE_REDUCERS[opcode], data.integers(), int(opcode != "SUM"))
        return arrays.from_integers([total], plan.shape, data.dtype)
    if data.is_quantized and opcode == "REDUCE_PROD":
        return _quantized_product(node, data, plan)
    if opcode in ("SUM", "MEAN") and data.is_quantized:
        sums = plan.apply(graph, "SUM", "int32")
        return (_quantized_sum if opcode == "SUM" else _quantized_mean)(node, data, plan, sums)
    if data.is_quantized:
        require(quantization.same_quantization(data, node.output), "it cannot change the scale")
    result = plan.apply(graph, opcode, data.dtype)
    is_empty = graph.simplify(plan.count == 0)
    if opcode in ("REDUCE_MAX", "REDUCE_MIN") and data.dtype == "float32" and is_empty is not False:
        finite = (tirx.min_value if opcode == "REDUCE_MAX" else tirx.max_value)("float32")
        return arrays.elementwise(graph, lambda x: tirx.if_then_else(is_empty, finite, x), result)
    return result


def _quantized_sum(node: Node, data: Input, plan: _Reduction, sums: Value) -> Value:
    ratio, store = data.scale / node.output.scale, quantization.store(node)
    offset = np.float32(-data.zero_point) * ratio

    def element(total: Expr) -> Expr:
        terms = (total, ratio), (as_index(plan.count), offset)
        return store(fixed_point.round_half_away(fixed_point.sum_of_products(*terms)))

    return arrays.elementwise(node.graph, element, sums)


def _quantized_mean(node: Node, data: Input, plan: _Reduction, sums: Value) -> Value:
    graph, output, store = node.graph, node.output, quantization.store(node)
    count = divisor(plan.count)

    def general(total: Expr) -> Expr:
        multiplier, exponent = map(
            int, fixed_point.split_factor(float(data.scale) / float(output.scale))
        )
        bits = sum(select(count >= 2**n, 1, 0) for n in range(1, min(32, 31 + exponent) + 1))
        folded = (as_index(multiplier) << as_index(bits)) // count
        return fixed_point.rescale(
            as_index(total) - data.zero_point * count, folded, exponent - bits
        )

    def spatial(total: Expr, channel: Expr) -> Expr:
        area = as_index(count).astype("float32")
        factor = fixed_point.split_real(float(data.scale) / (area * float(output.scale)))
        offset = np.float32(data.zero_point) * data.scale / output.scale
        # Whole groups of channels go through SIMD code, which rounds halves up.
        steps = tirx.Select(
            channel < data.shape[3] // _SIMD_CHANNELS * _SIMD_CHANNELS,
            fixed_point.rescale(total, *factor, fixed_point.shift_half_up),
            fixed_point.rescale(total, *factor),
        )
        return steps - int(offset + np.copysign(np.float32(0.5), offset))

    is_spatial: Expr = False
    if data.rank == 4 and node.options["keep_dims"] and data.dtype != "int16":
        batch, rows, columns, channels = plan.is_reduced
        is_spatial = all_of(rows, columns, select(any_of(batch, channels), 0, 1) == 1)

    def element(index: list[Expr], source: te.Tensor) -> Expr:
        total = source(*index)
        steps = general(total)
        if is_spatial is not False:
            steps = select(is_spatial, spatial(total, index[3]), steps)
        return tirx.if_then_else(plan.count == 0, tirx.const(0, output.dtype), store(steps))

    return graph.generate(plan.shape, element, sums)


def _quantized_product(node: Node, data: Input, plan: _Reduction) -> Value:
    graph, output = node.graph, node.output
    view = graph.shape(plan.data)
    order = [axis for axis in range(len(view)) if axis not in plan.axes] + plan.axes
    rows = arrays.reshape(
        graph, arrays.transpose(graph, plan.data, order), [product(plan.shape), plan.count]
    )

    def build(source: te.Tensor) -> te.Tensor:
        scales = float(data.scale), float(output.scale)
        return scans.quantized_product(source, *scales, data.zero_point, quantization.store(node))

    return arrays.reshape(graph, graph.kernel(build, rows), plan.shape)


@register_operator("ARG_MAX", "ARG_MIN")
def arg_extreme(node: Node, data: Input, axis: Input) -> Value:
    graph = node.graph
    data.expect("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
    node.output.expect("int32", "int64")
    find = reduce.argmax if node.operator.opcode == "ARG_MAX" else reduce.argmin
    along, merged = arrays.around_axis(graph, data.shape, axis.integer())
    if is_static(along):
        return find(data.expr, along, dtype=node.output.dtype)
    found = find(graph.expr(arrays.reshape(graph, data.expr, merged)), 1, dtype=node.output.dtype)
    shape = [select(along > i, data.shape[i], data.shape[i + 1]) for i in range(data.rank - 1)]
    return arrays.reshape(graph, found, graph.settle(shape, (merged[1] > 0, "the axis is empty")))


@register_operator("CUMSUM")
def cumsum(node: Node, data: Input, axis: Input) -> Value:
    data.expect("float32", "int32", "int64")
    _, merged = arrays.around_axis(node.graph, data.shape, axis.integer())
    exclusive, reverse = node.options["exclusive"], node.options["reverse"]
    return node.graph.kernel(lambda x: scans.cumsum(x, merged, exclusive, reverse), data.expr)


@register_operator("TOPK_V2")
def topk_v2(node: Node, data: Input, k: Input) -> list[Value]:
    graph, count = node.graph, k.integer()
    data.expect("float32", "int8", "uint8", "int16", "int32", "int64")
    shape = graph.settle([*data.shape[:-1], count], (count <= data.shape[-1], "k is too large"))
    _, positions = node.outputs
    return graph.kernels(lambda x: scans.top_k(x, shape, positions.dtype), data.expr)
