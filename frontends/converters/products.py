"""Matrix products: FULLY_CONNECTED, dense or sparse, and BATCH_MATMUL."""

from __future__ import annotations

import functools

import numpy as np
from tvm import relax, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, product
from relay_sparse.ops import csr, qnn

from .. import arrays, quantization, sparsity
from ..graph import Graph, Value
from ..node import Node, Operand
from ..symbolic import is_static, require, support
from ..table import register_operator
from .casts import dense_value
from .convolution import add_bias

# LiteRT's dense 8-bit products come from ruy, whose second rounding sends halves up.
_rescale_dense = functools.partial(fixed_point.rescale, shift=fixed_point.shift_half_up)


@register_operator("FULLY_CONNECTED")
def fully_connected(
    node: Node, data: Operand, weights: Operand, bias: Operand | None = None
) -> Value:
    graph = node.graph
    data.expect("float32", "int8", "uint8", "int16")
    weights.expect_rank(2)
    support(node.options["weights_format"] == 0, "shuffled weights")
    units, depth = weights.shape
    require(not is_static(depth) or depth > 0, "the weights have no columns")
    size = product(data.shape)
    shape = graph.settle(
        [size // depth, depth], (size % depth == 0, f"the input is not made of rows of {depth}")
    )
    rows = graph.expr(arrays.reshape(graph, data.expr, shape))
    offsets = None if bias is None else arrays.reshape(graph, bias.value, [units])
    is_sparse = weights.tensor.sparsity is not None
    if is_sparse and not (weights.dtype == data.dtype == "float32"):
        weights = Operand(graph, weights.tensor.as_dense(), dense_value(graph, weights))

    if data.dtype != "float32":
        result = _quantized(node, data, rows, weights, offsets, is_sparse)
    elif weights.tensor.block_scales is not None:
        result = add_bias(node, _blockwise(node, rows, weights), offsets)
    elif weights.tensor.sparsity is not None:
        result = _sparse(node, rows, weights, offsets)
    else:
        asymmetric = node.options["asymmetric_quantize_inputs"]
        result = add_bias(node, float_product(graph, rows, weights, asymmetric), offsets)
    if not node.options["keep_num_dims"]:
        return result
    kept = graph.settle([*data.shape[:-1], units], (data.shape[-1] == depth, "the depths differ"))
    return arrays.reshape(graph, result, kept)


def float_product(graph: Graph, rows: Value, weights: Operand, asymmetric: bool) -> Value:
    """rows @ weights.T for float rows, which are quantised first if the weights are."""
    if weights.dtype in ("float32", "float16"):
        matrix = (
            weights.expr
            if weights.dtype == "float32"
            else arrays.cast(graph, weights.value, "float32")
        )
        return relax.op.matmul(graph.expr(rows), relax.op.permute_dims(graph.expr(matrix)))
    weights.expect("int8", "uint8")
    matrix = graph.expr(quantization.hybrid_weights(weights))
    scales = quantization.channel_scales(weights, weights.shape[0], axis=0)
    return quantization.hybrid(
        graph, rows, [1], asymmetric, lambda x: qnn.dense_accumulate(graph.expr(x), matrix), scales
    )


def _blockwise(node: Node, rows: Value, weights: Operand) -> Value:
    graph = node.graph
    matrix = graph.expr(quantization.dequantize_blocks(node, weights).T)

    def accumulate(x: Value) -> Value:
        return relax.op.matmul(graph.expr(arrays.cast(graph, x, "float32")), matrix)

    return quantization.hybrid(graph, rows, [1], True, accumulate, np.ones([], "float32"))


def _sparse(node: Node, rows: Value, weights: Operand, bias: Value | None) -> Value:
    graph = node.graph
    graph.reserve(16 * weights.shape[0])
    parts = tuple(graph.expr(part) for part in sparsity.compressed_rows(weights.tensor))
    result = add_bias(node, csr.sparse_dense(rows, parts), bias)
    largest = tirx.max_value("float32")

    def finite(x: Expr) -> Expr:
        """LiteRT's sparse kernel clamps even with no activation; NaN passes."""
        return tirx.Select(x > largest, largest, tirx.Select(x < -largest, -largest, x))

    return arrays.elementwise(graph, finite, result)


def _quantized(
    node: Node, data: Operand, rows: Value, weights: Operand, bias: Value | None, is_sparse: bool
) -> Value:
    graph = node.graph
    weights.expect("int8", "uint8", "int16")
    scales = quantization.channel_scales(weights, weights.shape[0], axis=0)
    # With one scale, LiteRT forms this product in float32.
    wide = "float32" if weights.quantization.scales.size == 1 else "float64"
    factors = (scales.astype(wide) * data.scale).astype("float64") / float(node.output.scale)
    if data.dtype == "int16":
        left = quantization.centred(graph, rows, data.zero_point, "int64")
        right = quantization.centred(graph, weights.value, weights.zero_point, "int64")
        sums = relax.op.matmul(graph.expr(left), relax.op.permute_dims(graph.expr(right)))
        if bias is not None and graph.dtype(bias) == "int64":
            exact = scales.astype("float64") * float(data.scale) / float(node.output.scale)
            return _rescale_in_doubles(node, relax.op.add(sums, graph.expr(bias)), exact)
    else:
        sums = qnn.dense_accumulate(rows, weights.expr, data.zero_point, weights.zero_point)
    rescale = fixed_point.rescale if is_sparse else _rescale_dense
    return quantization.requantize(node, sums, bias, factors, rescale)


def _rescale_in_doubles(node: Node, sums: Value, factors: np.ndarray) -> Value:
    store = quantization.store(node)

    def element(total: Expr, factor: Expr) -> Expr:
        real = fixed_point.clamp(total.astype("float64") * factor, -(2.0**30), 2.0**30)
        return store((real + tirx.Select(real < 0, -0.5, 0.5).astype("float64")).astype("int32"))

    return arrays.elementwise(node.graph, element, sums, factors)


@register_operator("BATCH_MATMUL")
def batch_matmul(node: Node, left: Operand, right: Operand) -> Value:
    graph = node.graph
    left.expect("float32", "int8", "int16")
    require(min(left.rank, right.rank) >= 2, "the operands must have rank 2 or more")
    a, b = (
        arrays.transpose(graph, x.value, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        if node.options[option]
        else x.value
        for x, option in ((left, "adj_x"), (right, "adj_y"))
    )
    *batch, _, columns = graph.shape(b)
    b = graph.with_shape(b, [*batch, graph.shape(a)[-1], columns])

    def matmul(x: Value, y: Value) -> relax.Expr:
        return relax.op.matmul(*arrays.aligned(graph, x, y, keep_last=2))

    if left.dtype == right.dtype == "float32":
        return matmul(a, b)
    if left.dtype == "float32":
        matrix = graph.expr(arrays.cast(graph, b, "int32"))
        axis = right.rank - (2 if node.options["adj_y"] else 1)
        return quantization.hybrid(
            graph,
            a,
            [left.rank - 1],
            node.options["asymmetric_quantize_inputs"],
            lambda x: matmul(arrays.cast(graph, x, "int32"), matrix),
            quantization.channel_scales(right, columns, axis),
        )
    wide = "int64" if left.dtype == "int16" else "int32"
    sums = matmul(
        quantization.centred(graph, a, quantization.background(left), wide),
        quantization.centred(graph, b, quantization.background(right), wide),
    )
    if node.output.dtype == "int32":
        return sums
    factor = np.float64(left.scale * right.scale) / float(node.output.scale)
    rescale = fixed_point.rescale_wide if left.dtype == "int16" else _rescale_dense
    return quantization.requantize(node, sums, None, factor, rescale)
