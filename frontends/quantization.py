"""Quantised tensors: conversion to and from floats, and the last step of an integer layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tflite import ActivationFunctionType as Activation
from tvm import relax, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr
from relay_sparse.ops import reduce

from . import arrays
from .graph import Graph, Value
from .node import Node, Operand, Slot
from .symbolic import is_static, require, support
from .validation import check_index

ACTIVATION_RANGES = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
_FOLDED_ONES = 2**20


def fused_range(node: Node) -> tuple[float, float]:
    """The range that the operator's fused activation clamps to."""
    activation = node.options["fused_activation_function"]
    support(activation in ACTIVATION_RANGES, f"fused activation {activation}")
    return ACTIVATION_RANGES[activation]


def clip(graph: Graph, value: Value, low: float, high: float) -> Value:
    if (low, high) == (-math.inf, math.inf):
        return value
    if (low, high) == (0.0, math.inf):
        return relax.op.nn.relu(graph.expr(value))
    if "int" in graph.dtype(value):
        low, high = int(low), int(high)
    return relax.op.clip(graph.expr(value), low, high)


def activate(node: Node, value: Value) -> Value:
    """Applies the fused activation to a result that is not quantised."""
    return clip(node.graph, value, *fused_range(node))


def bounds(node: Node, real: tuple[float, float] | None = None) -> tuple[int, int]:
    """The quantised output's stored values in a `real` range, or the fused activation's."""
    output, limits = node.output, np.iinfo(node.output.dtype)
    steps = np.array(real or fused_range(node), "float32") / output.scale
    stored = np.trunc(steps.astype("float64") + np.copysign(0.5, steps)) + output.zero_point
    low, high = np.clip(stored, limits.min, limits.max)
    return int(low), int(high)


def store(node: Node, real: tuple[float, float] | None = None) -> Callable[[Expr], Expr]:
    """The function from a number of output steps to the stored element."""
    output, (low, high) = node.output, bounds(node, real)
    zero_point = output.zero_point
    return lambda steps: fixed_point.clamp(steps + zero_point, low, high).astype(output.dtype)


def same_quantization(a: Slot, b: Slot) -> bool:
    return (a.dtype, a.scale, a.zero_point) == (b.dtype, b.scale, b.zero_point)


def background(slot: Slot) -> int:
    """The stored value that means zero."""
    return slot.zero_point if slot.is_quantized else 0


def _parameters(slot: Slot, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    parameters = slot.quantization
    shape = [] if parameters.scales.size == 1 else [-1] + [1] * (rank - 1 - parameters.axis)
    return parameters.scales.reshape(shape), parameters.zero_points.astype("int32").reshape(shape)


def dequantize(graph: Graph, operand: Operand) -> Value:
    scales, zero_points = _parameters(operand, operand.rank)
    if operand.is_constant:
        graph.reserve(4 * operand.value.size)
        return np.asarray((operand.value - zero_points).astype("float32") * scales)
    return arrays.elementwise(
        graph,
        lambda x, zero_point, scale: (x.astype("int32") - zero_point).astype("float32") * scale,
        *(operand.expr, zero_points, scales),
    )


def dequantize_blocks(node: Node, weights: Operand) -> np.ndarray:
    """A constant matrix with one scale for each of the equal blocks of a row."""
    tensors, index = node.subgraph.tensors, weights.tensor.block_scales
    assert index is not None
    check_index(index, len(tensors), "tensor", weights.tensor)
    weights.expect_rank(2)
    scales = tensors[index].data
    support(weights.is_constant and scales is not None, "blocks that are computed at run time")
    node.graph.reserve(4 * weights.value.size)
    rows = np.asarray(scales, "float32").reshape(weights.shape[0], -1, 1)
    return (weights.value.reshape(*rows.shape[:2], -1) * rows).reshape(weights.shape)


def as_real(graph: Graph, operand: Operand) -> Value:
    return dequantize(graph, operand) if operand.is_quantized else operand.typed


def quantize(graph: Graph, value: Value, slot: Slot) -> relax.Expr:
    def element(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return fixed_point.saturate(fixed_point.round_half_away(x / scale) + zero_point, slot.dtype)

    return arrays.elementwise(graph, element, value, *_parameters(slot, len(graph.shape(value))))


def through_floats(node: Node, function: Callable[..., Value], *operands: Operand) -> Value:
    """`function` of the operands' real values, stored as the output requires."""
    graph = node.graph
    for operand in operands:
        support(operand.dtype != "complex64", "complex arithmetic")
    result = function(*(graph.expr(as_real(graph, operand)) for operand in operands))
    if operands[0].is_quantized:
        return quantize(graph, result, node.output)
    return result


def channel_scales(weights: Operand, channels: int, axis: int) -> np.ndarray:
    """The scale of each output channel, which is `axis` of the weights."""
    parameters = weights.quantization
    require(
        parameters.scales.size == 1 or parameters.axis == axis,
        f"{weights.tensor} has scales along axis {parameters.axis}, not {axis}",
    )
    return np.broadcast_to(parameters.scales, [channels])


def requantize(
    node: Node,
    sums: Value,
    bias: Value | None,
    factors: Any,
    rescale: Callable[[Expr, Expr, Expr], Expr] = fixed_point.rescale,
) -> relax.Expr:
    """(sums + bias) * factors in fixed point, as the output; the last axis is the channel."""
    finish = store(node)

    def element(total: Expr, offset: Expr, multiplier: Expr, exponent: Expr) -> Expr:
        return finish(rescale(total.astype("int64") + offset.astype("int64"), multiplier, exponent))

    bias = np.zeros([], "int32") if bias is None else bias
    return arrays.elementwise(node.graph, element, sums, bias, *fixed_point.split_factor(factors))


def centred(graph: Graph, value: Value, zero_point: int, dtype: str) -> Value:
    """`value - zero_point` in the wider `dtype`."""
    wide = arrays.cast(graph, value, dtype)
    if arrays.is_known(wide) or not zero_point:
        return wide - zero_point if zero_point else wide
    return relax.op.subtract(wide, relax.const(zero_point, dtype))


def hybrid_weights(weights: Operand) -> Value:
    """The weights of a layer with float input. Old converters labelled int8 ones as uint8."""
    if weights.dtype == "uint8":
        support(weights.is_constant, "uint8 weights computed at run time in a float layer")
        return weights.value.view("int8")
    return weights.value


def _ones(graph: Graph, shape: Sequence[Expr]) -> Value:
    """A constant where possible, so that what follows from it is computed at build time."""
    if is_static(*shape) and math.prod(shape) <= _FOLDED_ONES:
        return np.ones(shape, "int8")
    return graph.generate(shape, lambda _: tirx.const(1, "int8"))


def hybrid(
    graph: Graph,
    data: Value,
    axes: Sequence[int],
    asymmetric: bool,
    accumulate: Callable[[Value], Value],
    weight_scales: np.ndarray,
) -> relax.Expr:
    """A linear map with int8 weights on floats, which are first quantised along `axes`.

    `accumulate` gives the sums for int8 data whose zero point is 0.
    """
    data = graph.expr(data)
    ends = [graph.expr(end(data, axes, keepdims=True)) for end in (reduce.min, reduce.max)]
    scale, zero_point = (
        graph.expr(
            arrays.elementwise(
                graph,
                lambda a, b, part=part: fixed_point.dynamic_range(a, b, asymmetric)[part],
                *ends,
            )
        )
        for part in (0, 1)
    )
    sums = accumulate(
        arrays.elementwise(graph, fixed_point.quantize_dynamic, data, scale, zero_point)
    )
    if asymmetric:
        shape = [n if axis in axes else 1 for axis, n in enumerate(graph.shape(data))]
        weight_sums = accumulate(_ones(graph, shape))
        sums = arrays.elementwise(graph, lambda s, z, w: s - z * w, sums, zero_point, weight_sums)
    return arrays.elementwise(
        graph, lambda s, a, b: s.astype("float32") * (a * b), sums, scale, weight_scales
    )
