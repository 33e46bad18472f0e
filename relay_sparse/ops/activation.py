"""Activations that Relax lacks, as single operators so that a layer can fuse them."""

from tvm import relax, te, tirx

from ..kernels.scalars import Expr, element_dtype, is_float
from .registry import Operator, operand, tensor_type


def hard_swish_of(x: Expr) -> Expr:
    def number(value: float) -> Expr:
        return tirx.const(value, element_dtype(x))

    return x * tirx.min(number(6), tirx.max(number(0), x + number(3))) * number(1 / 6)


def _infer(call: relax.Call) -> relax.TensorType:
    data = operand(call.args[0], "hard_swish: data")
    if not is_float(data.dtype):
        raise TypeError(f"hard_swish: data must be floating-point, not {data.dtype}")
    return tensor_type(data.shape, data.dtype)


def _lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def hard_swish(data: te.Tensor) -> te.Tensor:
        return te.compute(data.shape, lambda *at: hard_swish_of(data(*at)), name="hard_swish")

    return builder.call_te(hard_swish, call.args[0])


hard_swish = Operator("hard_swish", _infer, _lower)
