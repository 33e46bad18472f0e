"""Operators that change how values are stored."""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, as_index, dtype_of

from .. import arrays, quantization, sparsity
from ..graph import Graph, Value
from ..node import Node, Operand
from ..symbolic import require
from ..table import register_operator
from .arithmetic import differs
from .spectral import pack_complex, real_part


def dense_value(graph: Graph, operand: Operand) -> Value:
    tensor = operand.tensor
    if tensor.sparsity is None:
        return operand.value
    graph.reserve(math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize)
    return sparsity.densify(tensor)


@register_operator("DENSIFY")
def densify(node: Node, data: Operand) -> Value:
    require(data.tensor.sparsity is not None, f"{data.tensor} is not sparse")
    return dense_value(node.graph, data)


@register_operator("DEQUANTIZE")
def dequantize(node: Node, data: Operand) -> Value:
    node.output.expect("float32", "float16")
    if data.dtype == "float16":
        reals = data.value
    elif data.tensor.block_shape:
        reals = quantization.dequantize_blocks(node, data)
    else:
        reals = quantization.dequantize(node.graph, data)
    return arrays.cast(node.graph, reals, node.output.dtype)


@register_operator("QUANTIZE")
def quantize(node: Node, data: Operand) -> Value:
    output = node.output
    if data.dtype == "float32":
        return quantization.quantize(node.graph, data.expr, output)
    factor = fixed_point.split_factor(float(data.scale) / float(output.scale))
    store = quantization.store(node)
    return arrays.elementwise(
        node.graph,
        lambda x: store(fixed_point.rescale(as_index(x) - data.zero_point, *factor)),
        data.expr,
    )


@register_operator("CAST")
def cast(node: Node, data: Operand) -> Value:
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
def bitcast(node: Node, data: Operand) -> Value:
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
