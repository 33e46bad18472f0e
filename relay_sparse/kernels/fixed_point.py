"""LiteRT's integer arithmetic, on scalars or vectors. Intermediate values are int64."""

from typing import Any

import numpy as np
from tvm import tirx

from .scalars import Expr, as_index, element_dtype, lanes_of, splat, vector_dtype

# The largest float32 below one half: adding it and truncating rounds halves away from zero.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def convert(value: Expr, dtype: str) -> Expr:
    """`value` with elements of `dtype`."""
    return value.astype(vector_dtype(dtype, lanes_of(value)))


def like(value: Expr, number: float) -> Expr:
    """`number` with the type and lanes of `value`."""
    return splat(tirx.const(number, element_dtype(value)), lanes_of(value))


def split_factor(real: Any) -> tuple[Any, Any]:
    """(multiplier, exponent) with real = multiplier * 2^(exponent - 31), per element."""
    fraction, exponent = np.frexp(np.asarray(real, "float64"))
    multiplier = np.floor(fraction * 2**31 + 0.5).astype("int64")
    carry = multiplier == 2**31
    multiplier, exponent = np.where(carry, 2**30, multiplier), exponent.astype("int64") + carry
    vanishes = exponent < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, np.minimum(exponent, 30))


def shift_half_up(value: Expr, bits: Expr) -> Expr:
    """value / 2^bits, with halves going up."""
    bits = as_index(bits)
    return (as_index(value) + ((as_index(1) << bits) >> 1)) >> bits


def shift_half_away(value: Expr, bits: Expr) -> Expr:
    """value / 2^bits, with halves going away from zero."""
    value = as_index(value)
    return tirx.Select(value < 0, -shift_half_up(-value, bits), shift_half_up(value, bits))


def rescale(value: Expr, multiplier: Expr, exponent: Expr, shift: Any = shift_half_away) -> Expr:
    """value * multiplier * 2^(exponent - 31), rounded twice; `shift` does the second rounding."""
    exponent = as_index(exponent)
    high = shift_half_up((as_index(value) << tirx.max(exponent, 0)) * as_index(multiplier), 31)
    return shift(high, tirx.max(-exponent, 0))


def rescale_wide(value: Expr, multiplier: Expr, exponent: Expr) -> Expr:
    """`rescale` for 48-bit values: the multiplier keeps 15 bits, and there is one rounding."""
    short = tirx.min(shift_half_up(multiplier, 16), 0x7FFF)
    return shift_half_up(as_index(value) * short, tirx.max(15 - as_index(exponent), 0))


def clamp(value: Expr, low: float, high: float) -> Expr:
    return tirx.max(tirx.min(value, like(value, high)), like(value, low))


def saturate(value: Expr, dtype: str) -> Expr:
    limits = np.iinfo(dtype)
    return convert(clamp(value, int(limits.min), int(limits.max)), dtype)


def round_half_away(value: Expr) -> Expr:
    """A float32 as the nearest int32. Values beyond 2^30 stop there, so the cast is defined."""
    half = tirx.Select(value < 0, like(value, -_ALMOST_HALF), like(value, _ALMOST_HALF))
    return convert(clamp(value + half, -(2.0**30), 2.0**30), "int32")


def round_double(value: Expr) -> Expr:
    """A float64 that is within range as the nearest int32, halves away from zero."""
    return convert(value + tirx.Select(value < 0, like(value, -0.5), like(value, 0.5)), "int32")


def split_real(real: Expr) -> tuple[Expr, Expr]:
    """`split_factor` of a positive number that is known only at run time."""
    bits = tirx.reinterpret("int64", real.astype("float64"))
    significand = (bits & as_index(2**52 - 1)) | as_index(2**52)
    # The limits keep every shift by the exponent defined.
    return shift_half_up(significand, 22), clamp((bits >> 52) - 1022, -62, 31)


def dynamic_range(low: Expr, high: Expr, asymmetric: bool) -> tuple[Expr, Expr]:
    """The float32 scale and int32 zero point that fit int8 to values from `low` to `high`."""
    zero, one = like(low, 0), like(low, 1)
    low, high = tirx.min(zero, low), tirx.max(zero, high)
    if not asymmetric:
        return tirx.Select(low == high, one, tirx.max(-low, high) / 127), convert(zero, "int32")
    scale = convert(tirx.Select(low == high, like(low, 255), high - low), "float64") / 255
    under, over = (convert(end, "float64") / scale for end in (low, high))
    # The end that is nearer to zero is kept exact. It decides the tie of a symmetric range.
    zero_point = tirx.Select(128 - under < 127 + over, -128 - under, 127 - over)
    return convert(scale, "float32"), round_double(clamp(zero_point, -128, 127))


def quantize_dynamic(value: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return steps_to_int8(value * (1 / scale), zero_point)


def steps_to_int8(steps: Expr, zero_point: Expr) -> Expr:
    # The clamp keeps the product that gave `steps` out of a fused multiply-add, which misses ties.
    return saturate(round_half_away(clamp(steps, -256, 256)) + zero_point, "int8")


def sum_of_products(*terms: tuple[Expr, Any]) -> Expr:
    """The float32 sum of integer * factor, each product rounded as if there were no FMA.

    A fused multiply-add would land on the other side of a tie in the rounding that follows.
    """

    def rounded(x: Expr, factor: Any) -> Expr:
        product = x.astype("float32").astype("float64") * tirx.const(float(factor), "float64")
        if isinstance(product, tirx.FloatImm):  # TVM does not round a constant that it casts.
            return tirx.const(float(np.float32(product.value)), "float64")
        return product.astype("float32").astype("float64")

    first, *others = (rounded(*term) for term in terms)
    return sum(others, first).astype("float32")
