"""Quantised tensors: conversion to and from floats, and fused activations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from tflite import ActivationFunctionType as Activation
from tvm import relax

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, is_float
from relay_sparse.ops.clamp import clamp

from . import arrays
from .graph import Graph, Value
from .node import Input, Node, Slot
from .symbolic import require, support
from .validation import check_index

ACTIVATION_RANGES = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


def fused_range(node: Node) -> tuple[float, float]:
    """The range that the operator's fused activation clamps to."""
    activation = node.options["fused_activation_function"]
    support(activation in ACTIVATION_RANGES, f"fused activation {activation}")
    return ACTIVATION_RANGES[activation]


def clip(graph: Graph, value: Value, low: float, high: float) -> Value:
    if (low, high) == (-math.inf, math.inf):
        return value
    if is_float(graph.dtype(value)):
        return clamp(graph.expr(value), low, high)
    if (low, high) == (0.0, math.inf):
        return relax.op.nn.relu(graph.expr(value))
    return relax.op.clip(graph.expr(value), int(low), int(high))


def activate(node: Node, value: Value) -> Value:
    """Applies the fused activation to a result that is not quantised."""
    return clip(node.graph, value, *fused_range(node))


def bounds(node: Node, real: tuple[float, float] | None = None) -> tuple[int, int]:
    """The quantised output's stored values in a `real` range, or the fused activation's."""
    output = node.output
    steps = np.array(real or fused_range(node), "float32") / output.scale
    stored = np.trunc(steps.astype("float64") + np.copysign(0.5, steps)) + output.zero_point
    low, high = np.clip(stored, *output.limits)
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


def broadcast_parameters(slot: Slot, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    parameters = slot.quantization
    shape = [] if parameters.scales.size == 1 else [-1] + [1] * (rank - 1 - parameters.axis)
    return parameters.scales.reshape(shape), parameters.zero_points.astype("int32").reshape(shape)


def dequantize(graph: Graph, operand: Input) -> Value:
    scales, zero_points = broadcast_parameters(operand, operand.rank)
    if operand.is_constant:
        graph.reserve(4 * operand.value.size)
        return np.asarray((operand.value - zero_points).astype("float32") * scales)
    return arrays.elementwise(
        graph,
        lambda x, zero_point, scale: (x.astype("int32") - zero_point).astype("float32") * scale,
        *(operand.expr, zero_points, scales),
    )


def block_scales(node: Node, weights: Input) -> np.ndarray:
    """The float32 scales of a constant blockwise matrix, as [its rows, the blocks in a row]."""
    tensors, index = node.subgraph.tensors, weights.tensor.block_scales
    assert index is not None
    check_index(index, len(tensors), "tensor", weights.tensor)
    weights.expect_rank(2)
    scales, block = tensors[index].data, weights.tensor.block_shape
    support(weights.is_constant and scales is not None, "blocks that are computed at run time")
    assert scales is not None
    (rows, columns), (height, width) = weights.shape, block
    require(
        min(block) > 0
        and rows % height == columns % width == 0
        and scales.size * height * width == rows * columns,
        f"{weights.tensor} does not divide into {scales.size} blocks of shape {list(block)}",
    )
    node.graph.reserve(4 * scales.size * height)
    return np.repeat(scales.astype("float32").reshape(rows // height, -1), height, axis=0)


def dequantize_blocks(node: Node, weights: Input) -> np.ndarray:
    scales = block_scales(node, weights)
    node.graph.reserve(4 * weights.value.size)
    return (weights.value.reshape(*scales.shape, -1) * scales[..., None]).reshape(weights.shape)


def as_real(graph: Graph, operand: Input) -> Value:
    return dequantize(graph, operand) if operand.is_quantized else operand.typed


def quantize(graph: Graph, value: Value, slot: Slot) -> relax.Expr:
    def element(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return fixed_point.saturate(fixed_point.round_half_away(x / scale) + zero_point, slot.dtype)

    return arrays.elementwise(
        graph, element, value, *broadcast_parameters(slot, len(graph.shape(value)))
    )


def through_floats(node: Node, function: Callable[..., Value], *operands: Input) -> Value:
    """`function` of the operands' real values, stored as the output requires."""
    graph = node.graph
    for operand in operands:
        support(operand.dtype != "complex64", "complex arithmetic")
    result = function(*(graph.expr(as_real(graph, operand)) for operand in operands))
    if operands[0].is_quantized:
        return quantize(graph, result, node.output)
    return result


def channel_scales(weights: Input, channels: int, axis: int) -> np.ndarray:
    """The scale of each output channel, which is `axis` of the weights."""
    parameters = weights.quantization
    require(
        parameters.scales.size == 1 or parameters.axis == axis,
        f"{weights.tensor} has scales along axis {parameters.axis}, not {axis}",
    )
    return np.broadcast_to(parameters.scales, [channels])


def centred(graph: Graph, value: Value, zero_point: int, dtype: str) -> Value:
    """`value - zero_point` in the wider `dtype`."""
    wide = arrays.cast(graph, value, dtype)
    if arrays.is_known(wide) or not zero_point:
        return wide - zero_point if zero_point else wide
    return relax.op.subtract(wide, relax.const(zero_point, dtype))


def hybrid_weights(weights: Input) -> Value:
    """The weights of a layer with float input. Old converters labelled int8 ones as uint8."""
    if weights.dtype == "uint8":
        support(weights.is_constant, "uint8 weights computed at run time in a float layer")
        return weights.value.view("int8")
    return weights.value
