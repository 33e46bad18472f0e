"""Operators that change how values are stored."""

from __future__ import annotations

import math

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import fixed_point, qnn
from relay_sparse.kernels.scalars import Expr, as_index, dtype_of, product, ravel

from .. import arrays, quantization, sparsity
from ..delegation import on_xnnpack
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import require
from ..table import register_operator
from .arithmetic import differs
from .spectral import pack_complex, real_part

_SIMD_VALUES = 16


def dense_value(graph: Graph, operand: Input) -> Value:
    tensor = operand.tensor
    if tensor.sparsity is None:
        return operand.value
    graph.reserve(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize)
    return sparsity.densify(tensor)


@register_operator("DENSIFY")
def densify(node: Node, data: Input) -> Value:
    require(data.tensor.sparsity is not None, f"{data.tensor} is not sparse")
    return dense_value(node.graph, data)


@register_operator("DEQUANTIZE")
def dequantize(node: Node, data: Input) -> Value:
    node.output.expect("float32", "float16")
    if data.dtype == "float16":
        reals = data.value
    elif data.tensor.block_shape:
        reals = quantization.dequantize_blocks(node, data)
    else:
        reals = quantization.dequantize(node.graph, data)
    return arrays.cast(node.graph, reals, node.output.dtype)


@register_operator("QUANTIZE")
def quantize(node: Node, data: Input) -> Value:
    if data.dtype != "float32":
        return _requantize(node, data)
    if not on_xnnpack(node):
        return quantization.quantize(node.graph, data.expr, node.output)
    store, inverse = quantization.store(node), float(1 / node.output.scale)
    return arrays.elementwise(
        node.graph, lambda x: store(qnn.rescale(x, inverse, -(2**8), 2**8)), data.expr
    )


def _requantize(node: Node, data: Input) -> Value:
    graph, output, store = node.graph, node.output, quantization.store(node)
    if on_xnnpack(node):
        ratio = data.scale / output.scale
        bits = 15 - max(math.frexp(ratio)[1], 0)  # XNNPACK's multiplier is an int16.
        multiplier = int(np.rint(ratio * 2**bits))
        offset = 2 ** (bits - 1) - data.zero_point * multiplier
        return arrays.elementwise(
            graph, lambda x: store((x.astype("int32") * multiplier + offset) >> bits), data.expr
        )
    factor = fixed_point.split_factor(float(data.scale) / float(output.scale))
    is_8_bit = "int16" not in (data.dtype, output.dtype)
    in_groups = product(data.shape) // _SIMD_VALUES * _SIMD_VALUES

    def element(index: list[Expr], source: te.Tensor) -> Expr:
        x = as_index(source(*index)) - data.zero_point
        steps = fixed_point.rescale(x, *factor)
        if is_8_bit and data.scale < output.scale:
            # Whole groups of values go through SIMD code, which rounds halves up.
            halves_up = fixed_point.rescale(x, *factor, fixed_point.shift_half_up)
            steps = tirx.Select(ravel(index, data.shape) < in_groups, halves_up, steps)
        return store(steps)

    return graph.generate(data.shape, element, data.expr)


@register_operator("CAST")
def cast(node: Node, data: Input) -> Value:
    graph, dtype, value = node.graph, node.output.dtype, data.value
    if data.dtype == dtype:
        return value
    if data.dtype == "complex64":
        value = arrays.elementwise(graph, real_part, data.expr)
    if dtype == "complex64":
        reals = arrays.cast(graph, value, "float32")
        return arrays.elementwise(graph, lambda x: pack_complex(x, tirx.const(0.0)), reals)
    if dtype == "bool":  # TVM's own cast makes NaN false.
        return arrays.elementwise(graph, is_nonzero, value)
    return arrays.cast(graph, value, dtype)


def is_nonzero(x: Expr) -> Expr:
    return differs(x, tirx.const(0, dtype_of(x)))


@register_operator("BITCAST")
def bitcast(node: Node, data: Input) -> Value:
    """A wider element becomes a last axis of narrower ones, lowest bytes first, and back."""
    graph, dtype = node.graph, node.output.dtype
    source_bits, target_bits = (8 * np.dtype(name).itemsize for name in (data.dtype, dtype))
    shape = list(data.shape)
    if source_bits > target_bits:
        shape.append(source_bits // target_bits)
    elif source_bits < target_bits:
        parts = target_bits // source_bits
        require(graph.same(shape[-1:], [parts]), f"the last dimension must be {parts}")
        shape.pop()

    def element(index: list[Expr], source: Expr) -> Expr:
        def bits(*at: Expr) -> Expr:
            return tirx.reinterpret(f"uint{source_bits}", source(*at)).astype("uint64")

        if source_bits > target_bits:
            word = bits(*index[:-1]) >> (index[-1] * target_bits).astype("uint64")
        elif source_bits < target_bits:
            word = bits(*index, 0)
            for part in range(1, target_bits // source_bits):
                word |= bits(*index, part) << tirx.const(part * source_bits, "uint64")
        else:
            word = bits(*index)
        return tirx.reinterpret(dtype, word.astype(f"uint{target_bits}"))

    return graph.generate(shape, element, data.expr)
