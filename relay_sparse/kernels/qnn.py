"""The arithmetic of quantised layers, shared by the portable and the tuned kernels.

Each function takes scalars, or vectors that all have the same number of lanes.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from . import fixed_point
from .fixed_point import convert, like
from .scalars import Expr, lanes_of, vector_dtype

# Adding this to a small float rounds it, half to even, into the low mantissa bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_EXPONENT_BITS = 0x7F800000
_MANTISSA_BITS = 0x007FFFFF
_SMALLEST_NORMAL = float(np.finfo("float32").tiny)


class Rounding(enum.StrEnum):
    """How an integer sum becomes steps of the output."""

    FLOAT = "float"  # XNNPACK: a float32 product, halves to even.
    FIXED = "fixed"  # The builtin kernels: a 31-bit multiplier, then a shift, each rounded.
    WIDE = "wide"  # Theirs for 48-bit sums: a 15-bit multiplier, rounded once.
    DOUBLE = "double"  # Theirs for 48-bit products: a float64 product, halves away from zero.


class Scheme(enum.StrEnum):
    """How a layer quantises each row or image of its float input to int8."""

    XNNPACK = "xnnpack"  # With a zero point, halves to even.
    ASYMMETRIC = "asymmetric"  # The builtin kernels: with a zero point, halves away from zero.
    SYMMETRIC = "symmetric"  # Theirs with no zero point.
    NONE = "none"  # The input stays float. Only a blockwise product takes this.


class DynamicRange(NamedTuple):
    """real = scale * (stored - zero_point); `multiplier` is 1 / scale, as LiteRT rounds it."""

    multiplier: Expr
    scale: Expr
    zero_point: Expr


def _round_half_even(value: Expr) -> Expr:
    """A float32 below 2^22 in size as int32. A product must be clamped first, or an FMA forms."""
    return (
        tirx.reinterpret(vector_dtype("int32", lanes_of(value)), value + _ROUNDER) - _ROUNDER_BITS
    )


def rescale(total: Expr, scale: Expr, low: int, high: int) -> Expr:
    """round-half-even(float32(total) * scale), kept within [low, high], as int32."""
    product = convert(total, "float32") * scale
    return _round_half_even(tirx.min(tirx.max(product, float(low)), float(high)))


def factor_tables(real: Any, rounding: str, halves_away: Any = False) -> list[np.ndarray]:
    """The arrays from which `requantize` takes its `factors`, each of the shape of `real`.

    `halves_away` says where the shift of `Rounding.FIXED` sends halves away from zero and not up.
    """
    if rounding in (Rounding.FLOAT, Rounding.DOUBLE):
        return [np.array(real, "float32" if rounding == Rounding.FLOAT else "float64")]
    tables = list(fixed_point.split_factor(real))
    if rounding == Rounding.FIXED:
        tables.append(halves_away & (tables[1] < 0))
    return [np.array(table, "int32") for table in tables]


def requantize(total: Expr, factors: Sequence[Expr], rounding: str, low: int, high: int) -> Expr:
    """A sum with its bias, times a real factor and kept within [low, high], as int32."""
    if rounding == Rounding.FLOAT:
        return rescale(total, factors[0], low, high)
    if rounding == Rounding.DOUBLE:
        real = convert(total, "float64") * factors[0]
        return fixed_point.round_double(fixed_point.clamp(real, low, high))
    if rounding == Rounding.WIDE:
        return convert(
            fixed_point.clamp(fixed_point.rescale_wide(total, *factors), low, high), "int32"
        )
    multiplier, exponent, halves_away = factors

    def shift(value: Expr, bits: Expr) -> Expr:
        nudge = (value >> 63) & -convert(halves_away, "int64")
        return fixed_point.shift_half_up(value + nudge, bits)

    steps = fixed_point.rescale(total, multiplier, exponent, shift)
    return convert(fixed_point.clamp(steps, low, high), "int32")


def dynamic_range(low: Expr, high: Expr, scheme: str) -> DynamicRange:
    """How to quantise values from `low` to `high`. The scale is NaN if they are."""
    zero, one = like(low, 0), like(low, 1)
    below, above = tirx.Select(low > zero, zero, low), tirx.Select(high < zero, zero, high)
    if scheme == Scheme.XNNPACK:
        multiplier = tirx.Select(below == above, one, 255 / (above - below))
        under, over = tirx.max(below * multiplier, -255.0), tirx.min(above * multiplier, 255.0)
        # The end of the range that is nearer to zero is kept exact.
        zero_point = tirx.Select((under - 128) + (over + 127) > zero, -128 - under, 127 - over)
        return DynamicRange(multiplier, 1 / multiplier, _round_half_even(zero_point))
    scale, zero_point = fixed_point.dynamic_range(low, high, scheme == Scheme.ASYMMETRIC)
    scale = tirx.Select(below <= above, scale, low)
    if scheme == Scheme.ASYMMETRIC:
        return DynamicRange(1 / scale, scale, zero_point)
    multiplier = tirx.Select(below == above, one, 127 / tirx.max(-below, above))
    return DynamicRange(multiplier, scale, zero_point)


def quantize_dynamic(value: Expr, multiplier: Expr, zero_point: Expr, scheme: str) -> Expr:
    """A float32 as int8, by its row's `DynamicRange`."""
    if scheme != Scheme.XNNPACK:
        return fixed_point.steps_to_int8(value * multiplier, zero_point)
    steps = _round_half_even(fixed_point.clamp(value * multiplier, -256.0, 256.0))
    return fixed_point.saturate(steps + zero_point, "int8")


def dequantize_sum(
    total: Expr, zero_point: Expr, weight_sum: Expr, scale: Expr, weight_scale: Expr, bias: Expr
) -> Expr:
    """The float32 result of a dynamic-range layer; `total` sums stored input * weight."""
    return convert(total - zero_point * weight_sum, "float32") * scale * weight_scale + bias


def unpack(byte: Any, position: Any, bits: int) -> Any:
    """The signed field at `position` in a byte, counted from the lowest bits; NumPy's work too.

    `byte` must be of a signed type that is wider than 8 bits.
    """
    sign = 1 << (bits - 1)
    return (((byte >> (position * bits)) & (2 * sign - 1)) ^ sign) - sign


def round_to_int4(value: Expr, largest: Expr, levels: float) -> Expr:
    """The nearest int4 multiple of the least power of two that is `largest` / `levels` or more."""
    floats, integers = (vector_dtype(dtype, lanes_of(value)) for dtype in ("float32", "int32"))
    least = tirx.reinterpret(
        integers, fixed_point.clamp(largest / levels, _SMALLEST_NORMAL, 2.0**127)
    )
    step = tirx.reinterpret(floats, (least + _MANTISSA_BITS) & _EXPONENT_BITS)
    steps = convert(_round_half_even(fixed_point.clamp(value / step, -8.0, 7.0)), "float32")
    return tirx.Select(largest >= like(largest, 0), steps * step, largest)  # NaN passes.


def weighted_sum(
    a: Expr, b: Expr, multipliers: Sequence[int], offset: int, shift: int, low: int, high: int
) -> Expr:
    return tirx.min(
        tirx.max((a * multipliers[0] + b * multipliers[1] + offset) >> shift, low), high
    )


def centred_bounds(attrs: Any) -> tuple[int, int]:
    """The bounds of an output once its zero point is taken off."""
    low, high = attrs.bounds
    return low - attrs.output_zero_point, high - attrs.output_zero_point
