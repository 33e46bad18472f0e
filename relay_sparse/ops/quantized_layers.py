"""Quantised products and convolutions, each one operator that is defined by the steps in `qnn`.

A product takes rows [M, K] and weights [N, K]. A convolution takes NHWC images and OHWI weights.
Weights of 4 or 2 bits are uint8, packed along their last axis with the first in the lowest bits.
Scales, factors and biases have one element per output channel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ..kernels import qnn as arithmetic
from ..kernels.qnn import Rounding, Scheme
from ..kernels.scalars import Expr, static_shape
from . import qnn, reduce
from .registry import Compound, as_tensor, constant_array, operand, tensor_type

# Up to this size a padded copy has so many more pixels that the convolution gets slower.
_SMALL_IMAGE_PIXELS = 32 * 32


def pack(weights: np.ndarray, bits: int) -> np.ndarray:
    """int8 weights whose values fit in `bits`, and whose rows fill whole bytes."""
    fields = weights.view("uint8") & (2**bits - 1)
    count = 8 // bits
    return np.bitwise_or.reduce([fields[..., i::count] << (i * bits) for i in range(count)])


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return packed
    wide = packed.astype("int16")
    fields = [arithmetic.unpack(wide, i, bits).astype("int8") for i in range(8 // bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


def _unpacked(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Constant weights stay constant whatever their size, since the tuned kernels need that."""
    weight, bits = call.args[1], call.attrs.weight_bits
    if bits == 8:
        return weight
    if (packed := constant_array(weight)) is not None:
        return as_tensor(unpack(packed, bits))
    return builder.emit(qnn.UNPACK(weight, attrs=call.attrs))


def _channel_sums(builder: relax.BlockBuilder, weight: relax.Expr) -> relax.Expr:
    axes = tuple(range(1, weight.ty.ndim))
    if (array := constant_array(weight)) is not None:
        return as_tensor(array.sum(axes, dtype="int32"))
    return builder.emit(reduce.sum(builder.emit(relax.op.astype(weight, "int32")), axes))


def _sums_inside_image(call: relax.Call, weight: relax.Expr) -> relax.Expr | None:
    """[height, width, channel]: the sum of the weights whose taps are inside a small image."""
    attrs, array = call.attrs, constant_array(weight)
    size = static_shape(operand(call.args[0], "conv2d: data").shape[1:3])
    if array is None or size is None or size[0] * size[1] > _SMALL_IMAGE_PIXELS:
        return None

    def inside(axis: int) -> np.ndarray:
        starts = np.arange(qnn.conv2d_shape(call)[1 + axis]) * attrs.strides[axis]
        taps = np.arange(array.shape[1 + axis]) * attrs.dilation[axis] - attrs.padding[axis]
        places = starts[:, None] + taps
        return (places >= 0) & (places < size[axis])

    by_tap = array.sum(3, dtype="int32")
    return as_tensor(np.einsum("ya,xb,cab->yxc", inside(0), inside(1), by_tap, order="C"))


def _options(attrs: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(attrs, name) for name in names}


def _accumulate(data: relax.Expr, weight: relax.Expr, attrs: Any, **changes: Any) -> relax.Call:
    options = _options(attrs, "input_zero_point", "weight_zero_point")
    if isinstance(attrs, qnn.QuantizedConvAttrs):
        return qnn.conv2d_accumulate(data, weight, **options, **(_geometry(attrs) | changes))
    return qnn.dense_accumulate(data, weight, **options)


def _geometry(attrs: qnn.QuantizedConvAttrs) -> dict[str, Any]:
    return _options(attrs, "strides", "padding", "dilation", "groups")


def _define_requantized(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, _, bias, *factors = call.args
    attrs, weight = call.attrs, _unpacked(builder, call)
    if isinstance(attrs, qnn.QuantizedConvAttrs) and attrs.rounding == Rounding.FLOAT:
        options = _options(
            attrs, "input_zero_point", "weight_zero_point", "output_zero_point", "bounds"
        )
        return qnn.conv2d(data, weight, bias, factors[0], **options, **_geometry(attrs))
    sums = builder.emit(_accumulate(data, weight, attrs))
    return qnn.REQUANTIZE(sums, bias, *factors, attrs=attrs)


def _define_dynamic(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, _, scales, bias = call.args
    attrs, weight = call.attrs, _unpacked(builder, call)
    ranges = qnn.dynamic_range(builder.emit, data, range(1, data.ty.ndim), attrs.scheme)
    # The border of an image stands for its zero point, which only run time knows. So either the
    # floats are padded, or each pixel's sum of weights leaves out the taps that lie outside.
    is_padded = isinstance(attrs, qnn.QuantizedConvAttrs) and any(attrs.padding)
    weight_sums, changes = _sums_inside_image(call, weight) if is_padded else None, {}
    if weight_sums is None:
        weight_sums = _channel_sums(builder, weight)
        if is_padded:
            top, left, bottom, right = attrs.padding
            data = builder.emit(relax.op.nn.pad(data, [0, 0, top, bottom, left, right, 0, 0]))
            changes = {"padding": (0, 0, 0, 0)}
    stored = builder.emit(qnn.quantize_dynamic(data, ranges, attrs.scheme))
    sums = builder.emit(_accumulate(stored, weight, attrs, **changes))
    return qnn.DEQUANTIZE_SUM(sums, ranges.zero_point, weight_sums, ranges.scale, scales, bias)


def _define_blockwise(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, weight, scales, bias = call.args
    emit, scheme = builder.emit, call.attrs.scheme

    def accumulate(rows: relax.Expr) -> relax.Expr:
        by_column = (emit(relax.op.permute_dims(table)) for table in (weight, scales))
        return emit(qnn.BLOCKWISE_ACCUMULATE(rows, *by_column, attrs=call.attrs))

    if scheme == Scheme.NONE:
        return relax.op.add(accumulate(data), bias)
    ranges = qnn.dynamic_range(emit, data, [1], scheme)
    stored = emit(relax.op.astype(emit(qnn.quantize_dynamic(data, ranges, scheme)), "int32"))
    centred = emit(relax.op.astype(emit(relax.op.subtract(stored, ranges.zero_point)), "float32"))
    return relax.op.add(emit(relax.op.multiply(accumulate(centred), ranges.scale)), bias)


def _infer(shape: Callable[[relax.Call], list[Expr]], dtype: str | None = None) -> Any:
    return lambda call: tensor_type(shape(call), dtype or call.attrs.out_dtype)


def _infer_blockwise(call: relax.Call) -> relax.TensorType:
    shape = qnn.dense_shape(call)
    weight, scales = (operand(arg, "blockwise product").shape for arg in call.args[1:3])
    if len(scales) != 2 or scales[0] != weight[0] or not scales[1] or weight[1] % scales[1]:
        raise ValueError(f"blockwise product: scales {list(scales)} do not fit the weight")
    return tensor_type(shape, "float32")


REQUANTIZED_DENSE = Compound("qnn_requantized_dense", _infer(qnn.dense_shape), _define_requantized)
REQUANTIZED_CONV2D = Compound(
    "qnn_requantized_conv2d", _infer(qnn.conv2d_shape), _define_requantized
)
DYNAMIC_DENSE = Compound("qnn_dynamic_dense", _infer(qnn.dense_shape, "float32"), _define_dynamic)
DYNAMIC_CONV2D = Compound(
    "qnn_dynamic_conv2d", _infer(qnn.conv2d_shape, "float32"), _define_dynamic
)
BLOCKWISE_DENSE = Compound("qnn_blockwise_dense", _infer_blockwise, _define_blockwise)


def _layer(dense: Compound, conv2d: Compound, operands: Any, options: Any) -> relax.Call:
    tensors = [as_tensor(value) for value in operands]
    if tensors[0].ty.ndim == 4:
        return conv2d(*tensors, attrs=qnn.make_attrs(qnn.QuantizedConvAttrs, **options))
    return dense(*tensors, attrs=qnn.make_attrs(qnn.QuantizedAttrs, **options))


def requantized(data: Any, weight: Any, bias: Any, *factors: Any, **options: Any) -> relax.Call:
    """An integer product, or for images a convolution, with an integer result.

    `factors` are `kernels.qnn.factor_tables` for the option `rounding`. It takes every attribute
    but `scheme`.
    """
    return _layer(REQUANTIZED_DENSE, REQUANTIZED_CONV2D, (data, weight, bias, *factors), options)


def dynamic(data: Any, weight: Any, scales: Any, bias: Any, **options: Any) -> relax.Call:
    """A product or convolution of float32 data, each row or image quantised by `scheme` first.

    Its other options are `weight_bits` and a convolution's geometry.
    """
    return _layer(DYNAMIC_DENSE, DYNAMIC_CONV2D, (data, weight, scales, bias), options)


def blockwise(data: Any, weight: Any, scales: Any, bias: Any, **options: Any) -> relax.Call:
    """A product of float32 rows with weights that have float32 `scales` [N, blocks in a row].

    Each block is whole bytes. The options are those of `qnn.BlockwiseAttrs`.
    """
    tensors = map(as_tensor, (data, weight, scales, bias))
    return BLOCKWISE_DENSE(*tensors, attrs=qnn.BlockwiseAttrs(**options))
