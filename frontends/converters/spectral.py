"""Fourier transforms and complex tensors, each element of which is held in one int64."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels.fourier import fourier_transform
from relay_sparse.kernels.scalars import Expr, as_index, product

from .. import arrays
from ..graph import Graph, Value
from ..node import Node, Operand
from ..symbolic import all_of, is_static, require, support
from ..table import register_operator


def real_part(number: Expr) -> Expr:
    return tirx.reinterpret("float32", number.astype("int32"))


def imaginary_part(number: Expr) -> Expr:
    return real_part(number >> 32)


def pack_complex(real: Expr, imaginary: Expr) -> Expr:
    low, high = (as_index(tirx.reinterpret("uint32", part)) for part in (real, imaginary))
    return low | (high << 32)


def complex_product(x: Expr, y: Expr) -> Expr:
    a, b, c, d = real_part(x), imaginary_part(x), real_part(y), imaginary_part(y)
    return pack_complex(a * c - b * d, a * d + b * c)


def _magnitude(number: Expr) -> Expr:
    real, imaginary = (part(number).astype("float64") for part in (real_part, imaginary_part))
    return tirx.sqrt(real * real + imaginary * imaginary).astype("float32")


_PARTS = {"REAL": real_part, "IMAG": imaginary_part, "COMPLEX_ABS": _magnitude}


@register_operator(*_PARTS)
def complex_part(node: Node, data: Operand) -> Value:
    data.expect("complex64")
    return arrays.elementwise(node.graph, _PARTS[node.operator.opcode], data.expr)


@register_operator("RFFT2D")
def rfft2d(node: Node, data: Operand, fft_length: Operand) -> Value:
    graph = node.graph
    data.expect("float32")
    *batch, height, width = data.shape
    rows, columns = fft_length.integers()
    support(is_static(rows, columns), "an FFT length computed at run time")
    for length in (rows, columns):
        require(length > 0 and length.bit_count() == 1, f"length {length} is not a power of two")
    count, bins = product(batch), columns // 2 + 1

    def cropped_or_padded(index: list[Expr], source: te.Tensor) -> Expr:
        image, row, column, part = index
        inside = all_of(row < height, column < width, part == 0)
        return tirx.if_then_else(inside, source(image, row, column), tirx.const(0.0))

    images = arrays.reshape(graph, data.expr, [count, height, width])
    shape = graph.settle([count, rows, columns, 2])
    spectrum = transform(graph, graph.generate(shape, cropped_or_padded, images), 2)
    spectrum = transform(graph, arrays.crop(graph, spectrum, [0] * 4, [count, rows, bins, 2]), 1)
    packed = graph.generate(
        [count, rows, bins], lambda index, x: pack_complex(x(*index, 0), x(*index, 1)), spectrum
    )
    return arrays.reshape(graph, packed, [*batch, rows, bins])


def transform(graph: Graph, pairs: Value, axis: int) -> Value:
    length = graph.shape(pairs)[axis]
    if length == 1:
        return pairs
    graph.reserve(32 * length)
    roots = np.exp(-2j * np.pi * np.arange(length // 2) / length).astype("complex64")
    return graph.kernel(lambda x, w: fourier_transform(x, w, axis), pairs, roots.view("float32"))
