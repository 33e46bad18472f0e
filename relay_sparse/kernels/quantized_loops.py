"""Portable compute for the quantised operators; the arithmetic itself is in `qnn`."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx, topi

from . import qnn
from .scalars import Expr, dtype_of, static


def conv2d_shape(data: Sequence[Expr], weight: Sequence[Expr], attrs: Any) -> list[Expr]:
    def extent(axis: int) -> Expr:
        padded = data[axis + 1] + attrs.padding[axis] + attrs.padding[axis + 2]
        return (padded - (weight[axis + 1] - 1) * attrs.dilation[axis] - 1) // attrs.strides[
            axis
        ] + 1

    return [data[0], extent(0), extent(1), weight[0]]


def sum_dtype(data_dtype: str) -> str:
    return "int64" if str(data_dtype) == "int16" else "int32"


def _term(feature: Expr, weight: Expr, attrs: Any) -> Expr:
    wide = sum_dtype(dtype_of(feature))
    return (feature.astype(wide) - attrs.input_zero_point) * (
        weight.astype(wide) - attrs.weight_zero_point
    )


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
        term = _term(padded(n, row, column, channel), weight(c, dy, dx, dc), attrs)
        return te.sum(term, [dy, dx, dc])

    return te.compute(conv2d_shape(data.shape, weight.shape, attrs), element, name="conv2d")


def conv2d(
    data: te.Tensor, weight: te.Tensor, bias: te.Tensor, scale: te.Tensor, attrs: Any
) -> te.Tensor:
    totals = conv2d_accumulate(data, weight, attrs)

    def element(*at: Expr) -> Expr:
        centred = qnn.rescale(totals[at] + bias[at[3]], scale[at[3]], *qnn.centred_bounds(attrs))
        return (centred + attrs.output_zero_point).astype(data.dtype)

    return te.compute(totals.shape, element, name="requantize")


def dense_accumulate(data: te.Tensor, weight: te.Tensor, attrs: Any) -> te.Tensor:
    k = te.reduce_axis((0, data.shape[1]), "k")

    def element(row: Expr, unit: Expr) -> Expr:
        return te.sum(_term(data(row, k), weight(unit, k), attrs), k)

    return te.compute((data.shape[0], weight.shape[0]), element, name="dense")


def add(a: te.Tensor, b: te.Tensor, attrs: Any) -> te.Tensor:
    shape = topi.add(a, b).shape
    left, right = topi.broadcast_to(a, shape), topi.broadcast_to(b, shape)

    def element(*at: Expr) -> Expr:
        terms = left[at].astype("int32"), right[at].astype("int32")
        centred = qnn.weighted_sum(
            *terms, attrs.multipliers, attrs.offset, attrs.shift, *qnn.centred_bounds(attrs)
        )
        return (centred + attrs.output_zero_point).astype(a.dtype)

    return te.compute(shape, element, name="add")


def elementwise(formula: Callable[..., Expr], *tensors: te.Tensor) -> te.Tensor:
    """`formula` of each element of the first tensor, and of the others broadcast to it."""

    def read(tensor: te.Tensor, at: Sequence[Expr]) -> Expr:
        axes = zip(at[len(at) - tensor.ndim :], tensor.shape, strict=True)
        return tensor(*(0 if static(extent) == 1 else i for i, extent in axes))

    return te.compute(tensors[0].shape, lambda *at: formula(*(read(x, at) for x in tensors)))


def unpack(weight: te.Tensor, attrs: Any) -> te.Tensor:
    fields = 8 // attrs.weight_bits

    def element(*at: Expr) -> Expr:
        byte = weight(*at[:-1], at[-1] // fields).astype("int32")
        return qnn.unpack(byte, (at[-1] % fields).astype("int32"), attrs.weight_bits).astype("int8")

    return te.compute([*weight.shape[:-1], weight.shape[-1] * fields], element, name="unpack")


def blockwise_accumulate(
    data: te.Tensor, weight: te.Tensor, scales: te.Tensor, attrs: Any
) -> te.Tensor:
    """`weight` and `scales` have the output channel last, so that vectors run across it."""
    fields = 8 // attrs.weight_bits
    size = weight.shape[0] // scales.shape[0]
    block, k = te.reduce_axis((0, scales.shape[0]), "block"), te.reduce_axis((0, size), "k")

    def element(row: Expr, unit: Expr) -> Expr:
        at = block * size + k
        byte = weight(at, unit).astype("int32")
        terms = [
            data(row, at * fields + i)
            * (qnn.unpack(byte, i, attrs.weight_bits).astype("float32") - attrs.weight_zero_point)
            for i in range(fields)
        ]
        return te.sum(sum(terms[1:], terms[0]) * scales(block, unit), [block, k])

    return te.compute((data.shape[0], weight.shape[1]), element, name="blockwise")
