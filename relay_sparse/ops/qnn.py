"""Quantised convolution, product and addition, in integers."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm_ffi.dataclasses import py_class

from ..kernels import qnn as compute
from ..kernels.scalars import provably_different
from .registry import Operator, as_tensor, operand, tensor_type


@py_class("relay_sparse.QuantizedConvAttrs")
class QuantizedConvAttrs(tvm.ir.Attrs):
    strides: tuple[int, ...]
    padding: tuple[int, ...]  # top, left, bottom, right
    dilation: tuple[int, ...]
    groups: int
    input_zero_point: int
    weight_zero_point: int
    output_zero_point: int = 0
    bounds: tuple[int, ...] = ()


@py_class("relay_sparse.QuantizedDenseAttrs")
class QuantizedDenseAttrs(tvm.ir.Attrs):
    input_zero_point: int
    weight_zero_point: int


@py_class("relay_sparse.QuantizedAddAttrs")
class QuantizedAddAttrs(tvm.ir.Attrs):
    multipliers: tuple[int, ...]
    offset: int
    shift: int
    output_zero_point: int
    bounds: tuple[int, ...]


def _infer_conv(call: relax.Call) -> relax.TensorType:
    data, weight = operand(call.args[0], "conv2d: data"), operand(call.args[1], "conv2d: weight")
    if (
        data.ndim != 4
        or weight.ndim != 4
        or provably_different(weight.shape[3] * call.attrs.groups, data.shape[3])
    ):
        raise ValueError(
            f"conv2d: weight {list(weight.shape)} does not fit data {list(data.shape)}"
        )
    shape = compute.conv2d_shape(data.shape, weight.shape, call.attrs)
    return tensor_type(shape, data.dtype if len(call.args) > 2 else "int32")


def _infer_dense(call: relax.Call) -> relax.TensorType:
    data, weight = operand(call.args[0], "dense: data"), operand(call.args[1], "dense: weight")
    if data.ndim != 2 or weight.ndim != 2 or provably_different(data.shape[1], weight.shape[1]):
        raise ValueError(f"dense: weight {list(weight.shape)} does not fit data {list(data.shape)}")
    return tensor_type([data.shape[0], weight.shape[0]], "int32")


def _infer_add(call: relax.Call) -> tvm.ir.Type:
    return as_tensor(relax.op.add(*call.args)).ty


def _operator(name: str, infer: Any, kernel: Any) -> Operator:
    def lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return builder.call_te(
            lambda *tensors: kernel(*tensors, call.attrs), *call.args, primfunc_name_hint=name
        )

    return Operator(name, infer, lower)


CONV2D = _operator("qnn_conv2d", _infer_conv, compute.conv2d)
CONV2D_ACCUMULATE = _operator("qnn_conv2d_accumulate", _infer_conv, compute.conv2d_accumulate)
DENSE_ACCUMULATE = _operator("qnn_dense_accumulate", _infer_dense, compute.dense_accumulate)
ADD = _operator("qnn_add", _infer_add, compute.add)


def _conv_attrs(
    strides: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    input_zero_point: int = 0,
    weight_zero_point: int = 0,
    output_zero_point: int = 0,
    bounds: Sequence[int] = (),
) -> QuantizedConvAttrs:
    return QuantizedConvAttrs(
        strides=_ints(strides),
        padding=_ints(padding),
        dilation=_ints(dilation),
        groups=int(groups),
        input_zero_point=int(input_zero_point),
        weight_zero_point=int(weight_zero_point),
        output_zero_point=int(output_zero_point),
        bounds=_ints(bounds),
    )


def _ints(values: Sequence[int]) -> list[int]:
    return [int(value) for value in values]


def conv2d(
    data: Any, weight: Any, bias: Any, scale: Any, *, bounds: Sequence[int], **options: Any
) -> relax.Call:
    """An 8-bit NHWC convolution with OHWI weights, an int32 bias and a float32 scale per channel.

    The result is round-half-even(float32(sum + bias) * scale) + output_zero_point, within `bounds`.
    """
    return CONV2D(
        *map(as_tensor, (data, weight, bias, scale)), attrs=_conv_attrs(bounds=bounds, **options)
    )


def conv2d_accumulate(data: Any, weight: Any, **options: Any) -> relax.Call:
    """The int32 sums of (data - input_zero_point) * (weight - weight_zero_point)."""
    return CONV2D_ACCUMULATE(as_tensor(data), as_tensor(weight), attrs=_conv_attrs(**options))


def dense_accumulate(
    data: Any, weight: Any, input_zero_point: int = 0, weight_zero_point: int = 0
) -> relax.Call:
    """The int32 product (data - input_zero_point) @ (weight - weight_zero_point).T."""
    attrs = QuantizedDenseAttrs(
        input_zero_point=int(input_zero_point), weight_zero_point=int(weight_zero_point)
    )
    return DENSE_ACCUMULATE(as_tensor(data), as_tensor(weight), attrs=attrs)


def add(
    a: Any,
    b: Any,
    multipliers: Sequence[int],
    offset: int,
    shift: int,
    output_zero_point: int,
    bounds: Sequence[int],
) -> relax.Call:
    """((a * m0 + b * m1 + offset) >> shift) + output_zero_point in int32, within `bounds`."""
    attrs = QuantizedAddAttrs(
        multipliers=_ints(multipliers),
        offset=int(offset),
        shift=int(shift),
        output_zero_point=int(output_zero_point),
        bounds=_ints(bounds),
    )
    return ADD(as_tensor(a), as_tensor(b), attrs=attrs)
