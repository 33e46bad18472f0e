"""Normalisations along the last axis. A float softmax is Relax's own `nn.softmax`.

Each is a compound, so a backend may take it whole or leave it to the kernels of its parts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm_ffi.dataclasses import py_class

from ..kernels import fixed_point
from ..kernels.interpolation import HIGHEST, LOWEST, interpolate, knots
from ..kernels.scalars import Expr, as_index, smaller
from . import reduce
from .registry import Compound, Lower, operand, tensor_type


@py_class("relay_sparse.L2NormAttrs")
class L2NormAttrs(tvm.ir.Attrs):
    epsilon: float  # The least norm that is divided by.


@py_class("relay_sparse.LocalResponseNormAttrs")
class LocalResponseNormAttrs(tvm.ir.Attrs):
    """x / (bias + alpha * the sum of squares within `radius` channels) ^ beta."""

    radius: int
    bias: float
    alpha: float
    beta: float


@py_class("relay_sparse.QuantizedL2NormAttrs")
class QuantizedL2NormAttrs(tvm.ir.Attrs):
    """The input's scale cancels, and the output's is always 1/128."""

    input_zero_point: int
    output_zero_point: int


@py_class("relay_sparse.QuantizedSoftmaxAttrs")
class QuantizedSoftmaxAttrs(tvm.ir.Attrs):
    beta: float
    input_scale: float
    input_zero_point: int
    output_scale: float
    output_zero_point: int
    out_dtype: str


def _norm(name: str, *dtypes: str) -> Callable[[Lower], Compound]:
    """Registers the decorated definition, whose one operand has one of `dtypes`."""

    def infer(call: relax.Call) -> relax.TensorType:
        data = operand(call.args[0], f"{name}: data")
        if data.dtype not in dtypes:
            raise TypeError(f"{name}: data must be {' or '.join(dtypes)}, not {data.dtype}")
        if data.ndim == 0:
            raise ValueError(f"{name}: data must have at least one axis")
        return tensor_type(data.shape, str(getattr(call.attrs, "out_dtype", data.dtype)))

    return lambda define: Compound(name, infer, define)


def _each(
    builder: relax.BlockBuilder, name: str, element: Callable[..., Expr], *values: relax.Expr
) -> relax.Call:
    """A kernel with the shape of the first value, whose element is `element(index, *tensors)`."""

    def compute(*tensors: te.Tensor) -> te.Tensor:
        return te.compute(tensors[0].shape, lambda *at: element(at, *tensors), name=name)

    return builder.call_te(compute, *values, primfunc_name_hint=name)


def _sum_of_squares(builder: relax.BlockBuilder, data: relax.Expr) -> relax.Var:
    return builder.emit(reduce.sum(builder.emit(relax.op.square(data)), -1, keepdims=True))


@_norm("l2_norm", "float32")
def l2_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (data,) = call.args
    length = builder.emit(relax.op.sqrt(_sum_of_squares(builder, data)))
    floor = relax.const(call.attrs.epsilon, "float32")
    return relax.op.divide(data, builder.emit(relax.op.maximum(length, floor)))


@_norm("local_response_norm", "float32")
def local_response_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs = call.attrs
    bias, alpha, beta = (tirx.const(x, "float32") for x in (attrs.bias, attrs.alpha, attrs.beta))

    def compute(data: te.Tensor) -> te.Tensor:
        radius = smaller(attrs.radius, data.shape[-1])
        widths = [0] * (data.ndim - 1) + [as_index(radius)]
        squares = topi.nn.pad(topi.multiply(data, data), widths, widths, 0.0)
        tap = te.reduce_axis((as_index(0), as_index(2 * radius + 1)))
        return te.compute(data.shape, lambda *at: te.sum(squares(*at[:-1], at[-1] + tap), tap))

    def element(at: Any, x: te.Tensor, totals: te.Tensor) -> Expr:
        return x(*at) * tirx.pow(bias + alpha * totals(*at), -beta)

    sums = builder.emit_te(compute, *call.args, primfunc_name_hint="window_squares")
    return _each(builder, "local_response_norm", element, *call.args, sums)


@_norm("quantized_l2_norm", "int8", "uint8")
def quantized_l2_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Signed values are scaled before they are rounded, and unsigned ones after."""
    dtype, attrs = str(call.ty.dtype), call.attrs
    wide = builder.emit(relax.op.astype(call.args[0], "int32"))
    values = builder.emit(relax.op.subtract(wide, relax.const(attrs.input_zero_point, "int32")))

    def element(at: Any, x: te.Tensor, totals: te.Tensor) -> Expr:
        total = tirx.max(totals(*at[:-1], 0), 1)
        shift = tirx.max(12 - (31 - _bit_length(total)) // 2, 0)
        # A product, because TVM simplifies int(integer / float) to 0.
        inverse = 1 / tirx.sqrt(total.astype("float64"))
        multiplier = as_index((as_index(2**31) << shift).astype("float64") * inverse)
        if dtype == "uint8":
            steps = fixed_point.rescale(x(*at) * 128, multiplier, -shift)
        else:
            steps = fixed_point.rescale(x(*at), multiplier, 7 - shift)
        return fixed_point.saturate(steps + attrs.output_zero_point, dtype)

    return _each(builder, "l2_norm", element, values, _sum_of_squares(builder, values))


@_norm("quantized_softmax", "int8", "uint8", "int16")
def quantized_softmax(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (data,), attrs = call.args, call.attrs
    if str(data.ty.dtype) == "int16":
        return _softmax_from_tables(builder, data, attrs)

    def logit(at: Any, x: te.Tensor) -> Expr:
        real = (x(*at).astype("int32") - attrs.input_zero_point).astype("float32")
        return real * attrs.input_scale * attrs.beta

    def stored(at: Any, x: te.Tensor) -> Expr:
        steps = fixed_point.round_half_away(x(*at) / attrs.output_scale)
        return fixed_point.saturate(steps + attrs.output_zero_point, str(attrs.out_dtype))

    logits = builder.emit(_each(builder, "softmax_logits", logit, data))
    return _each(builder, "softmax_steps", stored, builder.emit(relax.op.nn.softmax(logits)))


def _softmax_from_tables(builder: relax.BlockBuilder, data: relax.Expr, attrs: Any) -> relax.Expr:
    """16-bit: the exponential and the reciprocal of the sum both come from tables."""
    unit = 1 / np.float64(2**16 - 1)
    factor = fixed_point.split_factor(attrs.input_scale * attrs.beta / (10 * unit))

    def exponential(at: Any, x: te.Tensor, top: te.Tensor, table: te.Tensor) -> Expr:
        below = fixed_point.rescale(as_index(x(*at)) - top(*at[:-1]), *factor)
        return interpolate(table, fixed_point.saturate(below + HIGHEST, "int16"))

    def reciprocal(at: Any, totals: te.Tensor, table: te.Tensor) -> Expr:
        significand = fixed_point.shift_half_up(totals(*at) << 17, _bit_length(totals(*at)))
        return interpolate(table, fixed_point.saturate(significand - 3 * 2**15, "int16"))

    def share(at: Any, terms: te.Tensor, totals: te.Tensor, inverses: te.Tensor) -> Expr:
        row = at[:-1]
        bits = _bit_length(totals(*row)) - 1
        value = fixed_point.shift_half_up(terms(*at) * inverses(*row), bits)
        return fixed_point.clamp(value, 0, HIGHEST).astype(str(attrs.out_dtype))

    powers = relax.const(knots(np.exp, 10 * unit, HIGHEST, 2 * unit))
    ratios = relax.const(knots(lambda x: 1 / (1 + x), unit, LOWEST, 2 * unit))
    top = builder.emit(reduce.max(data, -1))
    terms = builder.emit(_each(builder, "softmax_terms", exponential, data, top, powers))
    totals = builder.emit(reduce.sum(terms, -1))
    inverses = builder.emit(_each(builder, "softmax_inverses", reciprocal, totals, ratios))
    return _each(builder, "softmax_shares", share, terms, totals, inverses)


def _bit_length(total: Expr) -> Expr:
    return fixed_point.split_real(tirx.max(total, 1))[1]
