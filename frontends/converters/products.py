"""Matrix products: FULLY_CONNECTED, dense or sparse, and BATCH_MATMUL."""

from __future__ import annotations

import math

import numpy as np
from tvm import relax

from relay_sparse.kernels.qnn import Rounding, Scheme
from relay_sparse.kernels.scalars import product
from relay_sparse.ops import activation, csr, qnn, reduce
from relay_sparse.ops.quantized_layers import blockwise

from .. import arrays, quantization, quantized_layers, sparsity
from ..delegation import on_xnnpack
from ..graph import Graph, Value
from ..node import Input, Node
from ..quantized_layers import Rescaling, Weights, builtin_scheme
from ..symbolic import is_static, require, support
from ..table import register_operator
from .casts import dense_value
from .convolution import add_bias

# The values of `quant_spec`, each with the zero point of its 2-bit weights.
_SPEC_ZERO_POINTS = {"int2_fp32_int4_e8m0_drq": 0.0, "cint2_fp32_int4_e8m0_drq": -0.5}
_SPEC_BLOCK = 32
_INT4_MAX = 7
# The builtin kernel for 4-bit weights takes a matrix of at least this many rows and columns.
_INT4_KERNEL_UNITS, _INT4_KERNEL_DEPTH = 4, 32


@register_operator("FULLY_CONNECTED")
def fully_connected(node: Node, data: Input, weights: Input, bias: Input | None = None) -> Value:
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
        weights = Input(graph, weights.tensor.as_dense(), dense_value(graph, weights))

    if node.map_option("quant_spec"):
        result = _by_quant_spec(node, data, rows, weights, offsets)
    elif weights.tensor.block_shape:
        result = _blockwise(node, data, rows, weights, bias)
    elif data.dtype != "float32":
        result = _quantized(node, data, rows, weights, offsets, is_sparse)
    elif weights.tensor.sparsity is not None:
        result = _sparse(node, rows, weights, offsets)
    elif weights.dtype in ("float32", "float16"):
        result = add_bias(node, float_product(graph, rows, weights, False), offsets)
    else:
        layer = _dynamic_weights(weights, offsets)
        result = quantized_layers.dynamic(graph, rows, layer, _scheme(node, weights))
        result = quantization.activate(node, result)
    if not node.options["keep_num_dims"]:
        return result
    kept = graph.settle([*data.shape[:-1], units], (data.shape[-1] == depth, "the depths differ"))
    return arrays.reshape(graph, result, kept)


def float_product(graph: Graph, rows: Value, weights: Input, asymmetric: bool) -> Value:
    """rows @ weights.T for float rows; as in the builtin kernels if the weights are quantised."""
    if weights.dtype in ("float32", "float16"):
        matrix = (
            weights.expr
            if weights.dtype == "float32"
            else arrays.cast(graph, weights.value, "float32")
        )
        return relax.op.matmul(graph.expr(rows), relax.op.permute_dims(graph.expr(matrix)))
    layer = _dynamic_weights(weights, None)
    return quantized_layers.dynamic(graph, rows, layer, builtin_scheme(asymmetric))


def _dynamic_weights(weights: Input, bias: Value | None) -> Weights:
    weights.expect("int8", "uint8")
    scales = quantization.channel_scales(weights, weights.shape[0], axis=0)
    return Weights(quantization.hybrid_weights(weights), bias, scales, bits=weights.tensor.bits)


def _scheme(node: Node, weights: Input) -> Scheme:
    """How LiteRT quantises the float rows of a product. Some kernels ignore the option."""
    tensor = weights.tensor
    if on_xnnpack(node):
        return Scheme.XNNPACK
    if tensor.block_shape and not tensor.has_block_shape:
        return Scheme.ASYMMETRIC
    if not tensor.block_shape and tensor.bits == 4 and weights.is_constant:
        *_, units, depth = weights.shape
        if units >= _INT4_KERNEL_UNITS and depth >= _INT4_KERNEL_DEPTH and depth % 2 == 0:
            return Scheme.SYMMETRIC
    return builtin_scheme(node.options["asymmetric_quantize_inputs"])


def _block_product(
    graph: Graph, rows: Value, layer: Weights, scheme: Scheme, zero_point: float = 0.0
) -> Value:
    """`layer.scales` has a row for each output channel, and a column for each block."""
    block = layer.values.shape[1] // graph.shape(layer.scales)[1]
    values, bits = quantized_layers.packed(graph, layer.values, layer.bits, block)
    return blockwise(
        graph.expr(rows),
        values,
        graph.expr(layer.scales),
        quantized_layers.bias_or_zeros(graph, layer, "float32"),
        weight_bits=bits,
        scheme=scheme.value,
        weight_zero_point=zero_point,
    )


def _blockwise(node: Node, data: Input, rows: Value, weights: Input, bias: Input | None) -> Value:
    graph = node.graph
    data.expect("float32", "int8")
    weights.expect("int8")
    scales, offsets = quantization.block_scales(node, weights), None
    if on_xnnpack(node):  # It rounds the scales to bfloat16.
        fraction, exponent = np.frexp(scales)
        scales = np.ldexp(np.rint(fraction * 256), exponent - 8)
    if bias is not None:
        offsets = bias.value if "float" in bias.dtype else quantization.dequantize(graph, bias)
        offsets = arrays.reshape(graph, arrays.cast(graph, offsets, "float32"), [len(scales)])
    layer = Weights(weights.value, offsets, scales, bits=weights.tensor.bits)
    if data.dtype == "float32":
        return quantization.activate(
            node, _block_product(graph, rows, layer, _scheme(node, weights))
        )
    reals = quantization.dequantize(graph, Input(graph, data.tensor, rows))
    result = quantization.activate(node, _block_product(graph, reals, layer, Scheme.NONE))
    if node.output.is_quantized:
        return quantization.quantize(graph, result, node.output)
    return arrays.cast(graph, result, node.output.dtype)


def _by_quant_spec(
    node: Node, data: Input, rows: Value, weights: Input, bias: Value | None
) -> Value:
    """2-bit weights, and rows rounded to int4 in blocks that each have a power of two as scale."""
    graph, spec = node.graph, node.map_option("quant_spec")
    name, dilation = spec.get("spec"), spec.get("act_dilation")
    support(isinstance(name, str) and name in _SPEC_ZERO_POINTS, f"the quant_spec {name!r}")
    unknown = sorted(spec.keys() - {"spec", "act_dilation"})
    support(not unknown, f"the quant_spec entries {unknown}")
    require(
        isinstance(dilation, int | float) and 0 <= dilation < math.inf,
        "the quant_spec needs a finite act_dilation that is not negative",
    )
    data.expect("float32")
    support(weights.is_constant, "a quant_spec with weights that are computed at run time")
    (count, depth), units = graph.shape(rows), weights.shape[0]
    require(
        weights.tensor.bits == 2 and depth % _SPEC_BLOCK == 0,
        f"the quant_spec needs 2-bit weights in rows of a multiple of {_SPEC_BLOCK}",
    )
    blocks = graph.expr(arrays.reshape(graph, rows, [count, depth // _SPEC_BLOCK, _SPEC_BLOCK]))
    largest = graph.expr(reduce.max(graph.expr(relax.op.abs(blocks)), [2], keepdims=True))
    attrs = qnn.RoundToInt4Attrs(levels=_INT4_MAX + float(spec["act_dilation"]))
    rounded = arrays.reshape(graph, qnn.ROUND_TO_INT4(blocks, largest, attrs=attrs), [count, depth])
    scales = quantization.channel_scales(weights, units, axis=0)[:, None]
    layer = Weights(weights.value, bias, scales, bits=2)
    result = _block_product(graph, rounded, layer, Scheme.NONE, _SPEC_ZERO_POINTS[spec["spec"]])
    return quantization.activate(node, result)


def _sparse(node: Node, rows: Value, weights: Input, bias: Value | None) -> Value:
    graph = node.graph
    graph.reserve(16 * weights.shape[0])
    parts = tuple(graph.expr(part) for part in sparsity.compressed_rows(weights.tensor))
    # LiteRT's sparse kernel clamps to the finite floats even with no activation.
    return activation.saturate(graph.expr(add_bias(node, csr.sparse_dense(rows, parts), bias)))


def _quantized(
    node: Node, data: Input, rows: Value, weights: Input, bias: Value | None, is_sparse: bool
) -> Value:
    weights.expect("int8", "uint8", "int16")
    scales = quantization.channel_scales(weights, weights.shape[0], axis=0)
    is_per_tensor = weights.quantization.scales.size == 1
    if on_xnnpack(node):
        how = Rescaling(Rounding.FLOAT)
    elif data.dtype == "int16" and quantized_layers.bias_dtype(node, bias) == "int64":
        how = Rescaling(Rounding.DOUBLE)
    else:
        how = Rescaling(Rounding.FIXED, halves_away=is_sparse, has_float32_product=is_per_tensor)
    layer = Weights(weights.value, bias, scales, weights.zero_point, weights.tensor.bits)
    return quantized_layers.requantized(node, data, rows, layer, how)


@register_operator("BATCH_MATMUL")
def batch_matmul(node: Node, left: Input, right: Input) -> Value:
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

    if left.dtype == right.dtype == "float32":
        return _matmul(graph, a, b)
    right.expect("int8", "int16")
    if node.output.dtype == "int32":
        return _integer_sums(graph, left, a, right, b)
    scales = _matmul_scales(right, node.options["adj_y"], summed=-2)
    is_one_matrix = arrays.is_known(b) and math.prod(batch) == 1 and len(batch) + 2 <= left.rank
    if is_one_matrix and (left.dtype == "float32" or left.quantization.scales.size == 1):
        return _matmul_by_weights(node, left, a, right, b, scales)
    if left.dtype == "float32":
        return _dynamic_matmul(graph, a, b, scales, _scheme(node, right))
    how = _matmul_rescaling(node, left)
    tables = how.tables(node, _matmul_scales(left, node.options["adj_x"], summed=-1), scales)
    operands = _integer_sums(graph, left, a, right, b), np.zeros([], "int32"), *tables
    attrs = qnn.make_attrs(qnn.QuantizedAttrs, **how.options(node))
    return qnn.REQUANTIZE(*map(graph.expr, operands), attrs=attrs)


def _matmul(graph: Graph, a: Value, b: Value) -> relax.Expr:
    return relax.op.matmul(*arrays.aligned(graph, a, b, keep_last=2))


def _matmul_scales(operand: Input, is_transposed: bool, summed: int) -> np.ndarray:
    """An operand's scales, shaped to broadcast against the result."""
    scales, _ = quantization.broadcast_parameters(operand, operand.rank)
    if scales.size == 1:
        return scales
    scales = np.atleast_2d(scales)
    scales = scales.swapaxes(-1, -2) if is_transposed else scales
    support(scales.shape[summed] == 1, f"scales along the axis of {operand.tensor} that is summed")
    return scales


def _matmul_rescaling(node: Node, left: Input) -> Rescaling:
    if on_xnnpack(node):
        return Rescaling(Rounding.FLOAT)
    rounding = Rounding.WIDE if left.dtype == "int16" else Rounding.FIXED
    return Rescaling(rounding, halves_away=True, has_float32_product=True)


def _matmul_by_weights(
    node: Node, left: Input, a: Value, right: Input, b: np.ndarray, scales: np.ndarray
) -> Value:
    """With one constant matrix it is a fully connected layer, for which there are tuned kernels."""
    graph = node.graph
    (*outer, depth), columns = graph.shape(a), b.shape[-1]
    rows = arrays.reshape(graph, a, graph.settle([product(outer), depth]))
    matrix, scales = b.reshape(depth, columns).T, np.broadcast_to(scales.ravel(), [columns])
    if left.dtype == "float32":
        layer = Weights(matrix, None, scales, bits=right.tensor.bits)
        result = quantized_layers.dynamic(graph, rows, layer, _scheme(node, right))
    else:
        layer = Weights(matrix, None, scales, right.zero_point, right.tensor.bits)
        result = quantized_layers.requantized(
            node, left, rows, layer, _matmul_rescaling(node, left)
        )
    return arrays.reshape(graph, result, [*outer, columns])


def _dynamic_matmul(graph: Graph, a: Value, b: Value, scales: np.ndarray, scheme: Scheme) -> Value:
    a, b = arrays.aligned(graph, a, arrays.cast(graph, b, "int32"), keep_last=2)
    ranges = qnn.dynamic_range(graph.expr, a, [-1], scheme)
    stored = arrays.cast(graph, graph.expr(qnn.quantize_dynamic(a, ranges, scheme)), "int32")
    sums, column_sums = _matmul(graph, stored, b), reduce.sum(b, [-2], keepdims=True)
    operands = sums, ranges.zero_point, column_sums, ranges.scale, scales, np.zeros([], "float32")
    return qnn.DEQUANTIZE_SUM(*map(graph.expr, operands))


def _integer_sums(graph: Graph, left: Input, a: Value, right: Input, b: Value) -> Value:
    wide = "int64" if left.dtype == "int16" else "int32"
    return _matmul(
        graph,
        quantization.centred(graph, a, quantization.background(left), wide),
        quantization.centred(graph, b, quantization.background(right), wide),
    )
