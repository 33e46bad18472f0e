"""Portable compute for the quantised operators, and the arithmetic that fast kernels share."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx, topi

from .scalars import Expr, lanes_of, vector_dtype

# Adding this to a small float rounds it, half to even, into the low mantissa bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000


def rescale(total: Expr, scale: Expr, low: int, high: int) -> Expr:
    """round-half-even(float32(total) * scale), kept within [low, high], as int32."""
    floats, integers = (vector_dtype(dtype, lanes_of(total)) for dtype in ("float32", "int32"))
    clamped = tirx.min(tirx.max(total.astype(floats) * scale, float(low)), float(high))
    return tirx.reinterpret(integers, clamped + _ROUNDER) - _ROUNDER_BITS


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


def conv2d_shape(data: Sequence[Expr], weight: Sequence[Expr], attrs: Any) -> list[Expr]:
    def extent(axis: int) -> Expr:
        padded = data[axis + 1] + attrs.padding[axis] + attrs.padding[axis + 2]
        return (padded - (weight[axis + 1] - 1) * attrs.dilation[axis] - 1) // attrs.strides[
            axis
        ] + 1

    return [data[0], extent(0), extent(1), weight[0]]


def _centred(value: Expr, zero_point: int) -> Expr:
    return value.astype("int32") - zero_point


def conv2d_accumulate(data: te.Tensor, weight: te.Tensor, attrs: Any) -> te.Tensor:
    top, left, bottom, right = attrs.padding
    if any(attrs.padding):
        zero = tirx.const(attrs.input_zero_point, str(data.dtype))
        padded = topi.nn.pad(data, [0, top, left, 0], [0, bottom, right, 0], zero)
    else:
        padded = data
    dy, dx, dc = (te.reduce_axis((0, extent), "k") for extent in weight.shape[1:])
    per_group = weight.shape[0] // attrs.groups

    def element(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        row = y * attrs.strides[0] + dy * attrs.dilation[0]
        column = x * attrs.strides[1] + dx * attrs.dilation[1]
        channel = dc if attrs.groups == 1 else c // per_group * weight.shape[3] + dc
        pixel = _centred(padded[n, row, column, channel], attrs.input_zero_point)
        return te.sum(
            pixel * _centred(weight[c, dy, dx, dc], attrs.weight_zero_point), [dy, dx, dc]
        )

    return te.compute(conv2d_shape(data.shape, weight.shape, attrs), element, name="conv2d")


def conv2d(
    data: te.Tensor, weight: te.Tensor, bias: te.Tensor, scale: te.Tensor, attrs: Any
) -> te.Tensor:
    totals = conv2d_accumulate(data, weight, attrs)

    def element(*at: Expr) -> Expr:
        centred = rescale(totals[at] + bias[at[3]], scale[at[3]], *centred_bounds(attrs))
        return (centred + attrs.output_zero_point).astype(data.dtype)

    return te.compute(totals.shape, element, name="requantize")


def dense_accumulate(data: te.Tensor, weight: te.Tensor, attrs: Any) -> te.Tensor:
    k = te.reduce_axis((0, data.shape[1]), "k")

    def element(row: Expr, unit: Expr) -> Expr:
        feature = _centred(data[row, k], attrs.input_zero_point)
        return te.sum(feature * _centred(weight[unit, k], attrs.weight_zero_point), k)

    return te.compute((data.shape[0], weight.shape[0]), element, name="dense")


def add(a: te.Tensor, b: te.Tensor, attrs: Any) -> te.Tensor:
    shape = topi.add(a, b).shape
    left, right = topi.broadcast_to(a, shape), topi.broadcast_to(b, shape)

    def element(*at: Expr) -> Expr:
        terms = left[at].astype("int32"), right[at].astype("int32")
        centred = weighted_sum(
            *terms, attrs.multipliers, attrs.offset, attrs.shift, *centred_bounds(attrs)
        )
        return (centred + attrs.output_zero_point).astype(a.dtype)

    return te.compute(shape, element, name="add")
