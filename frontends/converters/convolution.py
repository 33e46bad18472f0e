"""Convolutions: float, 8-bit, 16-bit, and float with 8-bit weights."""

from __future__ import annotations

import dataclasses
import struct
from typing import Any

import numpy as np
from tflite import Padding
from tvm import relax

from relay_sparse.kernels.qnn import Rounding, Scheme
from relay_sparse.kernels.scalars import Expr, ceil_div, product

from .. import arrays, quantization, quantized_layers
from ..delegation import on_xnnpack
from ..graph import Graph, Value
from ..model import Options
from ..node import Input, Node
from ..quantized_layers import Rescaling, Weights
from ..symbolic import all_of, is_static, maximum, require, support
from ..table import register_operator
from .layout import blocks_to_space
from .windows import SlidingWindow, sliding_window

_MEDIAPIPE_PADDINGS = {1: Padding.SAME, 2: Padding.VALID}
_BUILTIN_LANES = 8


def _filter(node: Node, data: Input, weights: Input, bias: Input | None, axis: int) -> Weights:
    """`axis` is the output channel's in the stored weights."""
    data.expect("float32", "int8", "uint8", "int16")
    data.expect_rank(4)
    weights.expect_rank(4)
    support(is_static(data.shape[3], *weights.shape), "an open number of channels")
    channels = weights.shape[axis]
    require(channels > 0, "there are no output channels")
    offsets = None if bias is None else arrays.reshape(node.graph, bias.value, [channels])
    if weights.dtype == "float32":
        return Weights(weights.value, offsets)
    weights.expect("int8", "uint8")
    scales = quantization.channel_scales(weights, channels, axis)
    values = quantization.hybrid_weights(weights) if data.dtype == "float32" else weights.value
    # LiteRT reads a zero point only for uint8 weights.
    zero_point = weights.zero_point if data.dtype == weights.dtype == "uint8" else 0
    return Weights(values, offsets, scales, zero_point, weights.tensor.bits)


def _scheme(node: Node, scales: np.ndarray, groups: int) -> Scheme:
    """How LiteRT quantises the float input of a convolution with integer weights."""
    if on_xnnpack(node):
        return Scheme.XNNPACK
    is_plain = node.operator.opcode == "CONV_2D" and groups == 1
    return quantized_layers.builtin_scheme(not is_plain or bool(np.ptp(scales)))


def _rescaling(node: Node, data: Input, layer: Weights, groups: int) -> Rescaling:
    """Where halves go in the builtin kernels depends on the library or loop that each uses."""
    opcode, is_uint8 = node.operator.opcode, data.dtype == "uint8"
    if on_xnnpack(node):
        return Rescaling(Rounding.FLOAT)
    if data.dtype == "int16" and quantized_layers.bias_dtype(node, layer.bias) != "int32":
        return Rescaling(Rounding.WIDE)
    halves_away: Any
    if opcode == "CONV_2D":
        halves_away = groups > 1
    elif is_uint8:
        halves_away = opcode == "DEPTHWISE_CONV_2D"
    else:  # Vector code sends them up, and the loop over the remaining channels away from zero.
        total = node.graph.shape(layer.values)[0]
        phases = node.options["stride_h"] * node.options["stride_w"]
        channels = total // phases if opcode == "TRANSPOSE_CONV" else total
        halves_away = np.arange(total) % channels >= channels - channels % _BUILTIN_LANES
    return Rescaling(Rounding.FIXED, halves_away, has_float32_product=is_uint8)


def _convolve(node: Node, data: Input, layer: Weights, window: SlidingWindow) -> Value:
    graph = node.graph
    channels, *_, group_size = graph.shape(layer.values)
    require(
        0 < group_size <= data.shape[3]
        and data.shape[3] % group_size == channels % (data.shape[3] // group_size) == 0,
        f"weights of shape {graph.shape(layer.values)} do not fit {data.shape[3]} channels",
    )
    shape = graph.settle([data.shape[0], *window.output_size(data.shape[1:3]), channels])
    if any(graph.same([size], [0]) for size in shape):  # TVM refuses an empty result.
        return arrays.broadcast_to(graph, np.zeros([], node.output.dtype), shape)
    image, padding = data.expr, window.padding
    if not is_static(*padding):
        widths = [(0, 0), *window.widths, (0, 0)]
        image = graph.expr(arrays.pad(graph, image, widths, quantization.background(data)))
        padding = [0] * 4
    groups = data.shape[3] // group_size
    geometry: dict[str, Any] = {
        "strides": window.strides,
        "padding": padding,
        "dilation": window.dilation,
        "groups": groups,
    }
    if layer.scales is None:
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
        sums = relax.op.nn.conv2d(image, graph.expr(layer.values), **layouts, **geometry)
        return add_bias(node, sums, layer.bias)
    if data.dtype == "float32":
        scheme = _scheme(node, layer.scales, groups)
        if scheme == Scheme.XNNPACK and _is_pointwise(node, window, group_size, channels, groups):
            result = _dynamic_by_pixel(graph, image, layer, shape)
        else:
            result = quantized_layers.dynamic(graph, image, layer, scheme, **geometry)
        return quantization.activate(node, result)
    how = _rescaling(node, data, layer, groups)
    return quantized_layers.requantized(node, data, image, layer, how, **geometry)


def _is_pointwise(
    node: Node, window: SlidingWindow, depth: int, channels: int, groups: int
) -> bool:
    """Whether XNNPACK runs the convolution as a product, with each pixel as a row."""
    is_single_tap = {*window.size, *window.strides, groups} == {1}
    return node.operator.opcode == "CONV_2D" and is_single_tap and depth + channels > 2


def _dynamic_by_pixel(graph: Graph, image: Value, layer: Weights, shape: list[Expr]) -> Value:
    channels, *_, depth = graph.shape(layer.values)
    rows = arrays.reshape(graph, image, graph.settle([product(shape[:3]), depth]))
    matrix = dataclasses.replace(
        layer, values=arrays.reshape(graph, layer.values, [channels, depth])
    )
    return arrays.reshape(
        graph, quantized_layers.dynamic(graph, rows, matrix, Scheme.XNNPACK), shape
    )


def add_bias(node: Node, sums: Value, bias: Value | None) -> Value:
    """The end of a float layer: its bias, then its fused activation."""
    graph = node.graph
    if bias is not None:
        sums = relax.op.add(graph.expr(sums), graph.expr(bias))
    return quantization.activate(node, sums)


@register_operator("CONV_2D")
def conv_2d(node: Node, data: Input, weights: Input, bias: Input | None = None) -> Value:
    layer = _filter(node, data, weights, bias, axis=0)
    window = sliding_window(node.options, data.shape[1:3], weights.shape[1:3])
    return _convolve(node, data, layer, window)


@register_operator("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(node: Node, data: Input, weights: Input, bias: Input | None = None) -> Value:
    layer = _filter(node, data, weights, bias, axis=3)
    require(weights.shape[0] == 1, f"depthwise weights have shape {weights.shape}")
    per_channel = arrays.transpose(node.graph, layer.values, [3, 1, 2, 0])
    window = sliding_window(node.options, data.shape[1:3], weights.shape[1:3])
    return _convolve(node, data, dataclasses.replace(layer, values=per_channel), window)


@register_operator("TRANSPOSE_CONV")
def transpose_conv(
    node: Node, output_shape: Input, weights: Input, data: Input, bias: Input | None = None
) -> Value:
    _, height, width, _ = output_shape.integers()
    return _transposed(node, node.options, data, weights, bias, [height, width])


@register_operator("Convolution2DTransposeBias")
def mediapipe_transpose_conv(node: Node, data: Input, weights: Input, bias: Input) -> Value:
    require(len(node.operator.custom_options) >= 12, "its options are missing")
    padding, stride_w, stride_h = struct.unpack_from("<3i", node.operator.custom_options)
    options = Options(padding=_MEDIAPIPE_PADDINGS[padding], stride_h=stride_h, stride_w=stride_w)
    axes = zip(data.shape[1:3], weights.shape[1:3], (stride_h, stride_w), strict=True)
    is_same = options["padding"] == Padding.SAME
    size = [n * stride if is_same else (n - 1) * stride + taps for n, taps, stride in axes]
    return _transposed(node, options, data, weights, bias, size)


def _transposed(
    node: Node,
    options: Options,
    data: Input,
    weights: Input,
    bias: Input | None,
    size: list[Expr],
) -> Value:
    """Each phase of the stride is an ordinary convolution, so none multiplies inserted zeros."""
    graph = node.graph
    layer = _filter(node, data, weights, bias, axis=0)
    require(weights.shape[3] == data.shape[3], "the weights do not fit the input's channels")
    forward = sliding_window(options, size, weights.shape[1:3])
    strides, starts = forward.strides, [before for before, _ in forward.widths]
    taps = [ceil_div(n, stride) for n, stride in zip(forward.size, strides, strict=True)]
    widths, rules = [], []
    for extent, wanted, start, stride, n in zip(
        data.shape[1:3], size, starts, strides, taps, strict=True
    ):
        after = graph.simplify(maximum(ceil_div(wanted + start, stride) - extent, 0))
        widths.append((n - 1, after if is_static(after) else n))
        rules.append(all_of(wanted > 0, after <= n))
    shape = graph.settle(
        [data.shape[0], *size, weights.shape[0]],
        (all_of(*rules), "the output shape does not fit the input"),
    )
    phases = _convolve(
        node,
        data,
        _by_phase(graph, layer, strides, taps),
        SlidingWindow(taps, (1, 1), (1, 1), widths),
    )
    return arrays.crop(graph, blocks_to_space(graph, phases, *strides), [0, *starts, 0], shape)


def _by_phase(graph: Graph, layer: Weights, strides: Any, taps: list[int]) -> Weights:
    """The filter with one copy of the output channels for each position within a stride."""
    channels, height, width, depth = graph.shape(layer.values)
    copies = strides[0] * strides[1]
    graph.reserve(8 * copies * channels)
    extra = [(0, taps[0] * strides[0] - height), (0, taps[1] * strides[1] - width)]
    weights = arrays.pad(graph, layer.values, [(0, 0), *extra, (0, 0)], layer.zero_point)
    weights = arrays.reshape(
        graph, weights, [channels, taps[0], strides[0], taps[1], strides[1], depth]
    )
    weights = arrays.transpose(graph, arrays.flip(graph, weights, [1, 3]), [2, 4, 0, 1, 3, 5])
    weights = arrays.reshape(graph, weights, [copies * channels, *taps, depth])

    def repeated(vector: Value | None) -> Value | None:
        if vector is None or arrays.is_known(vector):
            return None if vector is None else np.tile(vector, copies)
        return relax.op.tile(vector, copies)

    return dataclasses.replace(
        layer, values=weights, bias=repeated(layer.bias), scales=repeated(layer.scales)
    )


@register_operator("CONV_3D")
def conv_3d(node: Node, data: Input, weights: Input, bias: Input | None = None) -> Value:
    graph = node.graph
    data.expect("float32")
    window = sliding_window(node.options, data.shape[1:4], weights.shape[:3])
    padded = arrays.pad(graph, data.expr, [(0, 0), *window.widths, (0, 0)], 0)
    graph.settle(window.output_size(data.shape[1:4]))
    return _convolve_3d(
        node, padded, weights.value, bias, strides=window.strides, dilation=window.dilation
    )


def _convolve_3d(
    node: Node, volume: Value, weights: Value, bias: Input | None, **geometry: Any
) -> Value:
    graph, layouts = node.graph, {"data_layout": "NDHWC", "kernel_layout": "DHWIO"}
    *_, depth, channels = graph.shape(weights)
    volume = graph.with_shape(volume, [*graph.shape(volume)[:4], depth])
    sums = relax.op.nn.conv3d(graph.expr(volume), graph.expr(weights), **layouts, **geometry)
    offsets = None if bias is None else arrays.reshape(graph, bias.value, [channels])
    return add_bias(node, sums, offsets)


@register_operator("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    node: Node, output_shape: Input, weights: Input, data: Input, bias: Input | None = None
) -> Value:
    graph = node.graph
    data.expect("float32")
    data.expect_rank(5)
    _, *size, _ = output_shape.integers()
    forward = sliding_window(node.options, size, weights.shape[:3])
    fits = (a == b for a, b in zip(forward.output_size(size), data.shape[1:4], strict=True))
    size = graph.settle(size, (all_of(*fits), "the output shape does not fit the input"))
    spans = [(n - 1) * gap for n, gap in zip(forward.size, forward.dilation, strict=True)]
    spread = arrays.spread(
        graph,
        data.expr,
        [0, *(span - pair[0] for span, pair in zip(spans, forward.widths, strict=True)), 0],
        [1, *forward.strides, 1],
        [data.shape[0], *(n + span for n, span in zip(size, spans, strict=True)), data.shape[4]],
        np.zeros([], "float32"),
    )
    mirrored = arrays.transpose(
        graph, arrays.flip(graph, weights.value, [0, 1, 2]), [0, 1, 2, 4, 3]
    )
    return _convolve_3d(node, spread, mirrored, bias, dilation=forward.dilation)
