"""float32 exp, sigmoid, tanh and erf as arithmetic, because LLVM calls libm one lane at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ....kernels.builder import Kernel
from ....kernels.scalars import PURE, Expr, element_dtype, lanes_of, splat, vector_dtype

# Adding this rounds a small float to an integer, which is left in the low mantissa bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts; the first has few bits, so its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
# erf(x) / x as a ratio of polynomials in x * x, fitted for the least relative error up to x = 4.
# In float32 it is within 5e-7.
_ERF_ABOVE = [1.12837914, 0.193546003, 0.0531018766, 0.00388338699, 2.84567327e-4, 1.98678065e-6]
_ERF_BELOW = [1.0, 0.504858235, 0.115350395, 0.0152073356, 0.0011855825, 3.74202329e-5]


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    name = tirx.Var("x", value.ty)
    return tirx.Let(name, value, body(name))


def _like(x: Expr, number: float) -> Expr:
    return splat(tirx.const(number, "float32"), lanes_of(x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _like(x, coefficient)
    return total


def _exp(x: Expr) -> Expr:
    integers, floats = (vector_dtype(dtype, lanes_of(x)) for dtype in ("int32", "float32"))

    def power_of_two(exponent: Expr) -> Expr:
        return tirx.reinterpret(floats, (exponent + 127) << 23)

    def scaled(clamped: Expr, n: Expr) -> Expr:
        whole = n.astype(floats)
        rest = clamped - whole * _like(x, _LN2_HIGH) - whole * _like(x, _LN2_LOW)
        series = _let(rest, lambda r: _polynomial(r, _EXP_SERIES))
        # Two factors reach both the subnormals and infinity.
        return series * power_of_two(n >> 1) * power_of_two(n - (n >> 1))

    def reduced(clamped: Expr) -> Expr:
        rounded = clamped * _like(x, 1 / math.log(2)) + _like(x, _ROUNDER)
        n = tirx.reinterpret(integers, rounded) - _ROUNDER_BITS
        return _let(n, lambda n: scaled(clamped, n))

    # With the constant first, min and max pass NaN through.
    return _let(tirx.Min(_like(x, 89), tirx.Max(_like(x, -104), x)), reduced)


def exp_up_to_zero(k: Kernel, x: Expr) -> Expr:
    """A cheaper `exp` for a softmax. It is zero where the result would be subnormal."""
    integers, floats = (vector_dtype(dtype, lanes_of(x)) for dtype in ("int32", "float32"))
    (x,) = k.hold([x])
    # With the exponent's bias in the rounder, a shift turns the low bits into 2 ** whole.
    (rounded,) = k.hold([x * _like(x, 1 / math.log(2)) + _like(x, _ROUNDER + 127)])
    (whole,) = k.hold([rounded - _like(x, _ROUNDER + 127)])
    (rest,) = k.hold([whole * _like(x, -_LN2_LOW) + (whole * _like(x, -_LN2_HIGH) + x)])
    power = tirx.reinterpret(floats, tirx.reinterpret(integers, rounded) << 23)
    return tirx.Select(x < _like(x, -87), _like(x, 0), _polynomial(rest, _EXP_SERIES[:7]) * power)


def _sigmoid(x: Expr) -> Expr:
    return _like(x, 1) / (_like(x, 1) + _exp(x * _like(x, -1)))


def _tanh(x: Expr) -> Expr:
    """A power series near zero, where the form with `exp` would cancel."""

    def pick(x: Expr) -> Expr:
        size, one, two = tirx.abs(x), _like(x, 1), _like(x, 2)
        far = one - two / (_exp(size * two) + one)
        signed = _let(far, lambda y: tirx.Select(x < _like(x, 0), y * _like(x, -1), y))
        return tirx.Select(size < _like(x, 0.4), x * _polynomial(x * x, _TANH_SERIES), signed)

    return _let(x, pick)


def _erf(x: Expr) -> Expr:
    def ratio(x: Expr, square: Expr) -> Expr:
        near = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
        value = tirx.Select(square < _like(x, 16), near, x)
        return tirx.Min(_like(x, 1), tirx.Max(_like(x, -1), value))

    return _let(x, lambda x: _let(x * x, lambda square: ratio(x, square)))


def _intrinsic(name: str, expansion: Callable[[Expr], Expr]) -> str:
    """An operator that is expanded only after TVM's simplifier, which cannot copy a Let."""
    operator = f"tirx.relay_sparse.{name}"
    tvm.ir.register_op_attr(operator, "TCallEffectKind", PURE)
    tirx.register_intrin_lowering(operator, "default", f=lambda call: expansion(call.args[0]))
    return operator


_REPLACEMENTS = {
    f"tirx.{name}": _intrinsic(name, expansion)
    for name, expansion in {"exp": _exp, "sigmoid": _sigmoid, "tanh": _tanh, "erf": _erf}.items()
}


def replace_transcendentals(node: Any) -> Any:
    def replace(call: Expr) -> Expr:
        operator = _REPLACEMENTS.get(getattr(call.op, "name", ""))
        if operator is None or element_dtype(call) != "float32":
            return call
        return tirx.call_intrin(call.ty, operator, call.args[0])

    return tvm_ffi.structural_map(node, (tvm.ir.Call, replace))
