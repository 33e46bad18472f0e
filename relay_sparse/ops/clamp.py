"""RELU and its bounded kin as LiteRT has them: NaN passes, where Relax's own make it a number."""

import math

import tvm
from tvm import relax, te, tirx
from tvm_ffi.dataclasses import py_class

from ..kernels.scalars import Expr, element_dtype, is_float, lanes_of, splat
from .registry import Operator, operand, tensor_type


@py_class("relay_sparse.ClampAttrs")
class ClampAttrs(tvm.ir.Attrs):
    low: float
    high: float


def clamp_of(x: Expr, low: float, high: float) -> Expr:
    """For a scalar or a vector. It selects, because a GPU's min and max drop NaN."""

    def bound(value: float) -> Expr:
        return splat(tirx.const(value, element_dtype(x)), lanes_of(x))

    result = x if low == -math.inf else tirx.Select(x < bound(low), bound(low), x)
    return result if high == math.inf else tirx.Select(result > bound(high), bound(high), result)


def _infer(call: relax.Call) -> relax.TensorType:
    data = operand(call.args[0], "clamp: data")
    if not is_float(data.dtype):
        raise TypeError(f"clamp: data must be floating-point, not {data.dtype}")
    return tensor_type(data.shape, data.dtype)


def _lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def compute(data: te.Tensor) -> te.Tensor:
        bounds = call.attrs.low, call.attrs.high
        return te.compute(data.shape, lambda *at: clamp_of(data(*at), *bounds), name="clamp")

    return builder.call_te(compute, call.args[0], primfunc_name_hint="clamp")


CLAMP = Operator("clamp", _infer, _lower)


def clamp(data: relax.Expr, low: float, high: float) -> relax.Call:
    return CLAMP(data, attrs=ClampAttrs(low=float(low), high=float(high)))
