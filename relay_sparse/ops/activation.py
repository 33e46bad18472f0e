"""Activations that Relax lacks, as single operators so that a layer can fuse them."""

from collections.abc import Callable

from tvm import relax, te, tirx

from ..kernels.scalars import Expr, element_dtype, is_float, lanes_of, splat
from .registry import Operator, operand, tensor_type


def hard_swish_of(x: Expr) -> Expr:
    def number(value: float) -> Expr:
        return tirx.const(value, element_dtype(x))

    return x * tirx.min(number(6), tirx.max(number(0), x + number(3))) * number(1 / 6)


def saturate_of(x: Expr) -> Expr:
    """Infinities become the largest finite values; NaN passes."""
    largest = splat(tirx.max_value(element_dtype(x)), lanes_of(x))
    lowest = splat(tirx.min_value(element_dtype(x)), lanes_of(x))
    return tirx.Select(x > largest, largest, tirx.Select(x < lowest, lowest, x))


def _elementwise(name: str, function: Callable[[Expr], Expr]) -> Operator:
    def infer(call: relax.Call) -> relax.TensorType:
        data = operand(call.args[0], f"{name}: data")
        if not is_float(data.dtype):
            raise TypeError(f"{name}: data must be floating-point, not {data.dtype}")
        return tensor_type(data.shape, data.dtype)

    def compute(data: te.Tensor) -> te.Tensor:
        return te.compute(data.shape, lambda *at: function(data(*at)), name=name)

    def lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return builder.call_te(compute, call.args[0], primfunc_name_hint=name)

    return Operator(name, infer, lower)


hard_swish = _elementwise("hard_swish", hard_swish_of)
saturate = _elementwise("saturate", saturate_of)
