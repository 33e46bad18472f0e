"""Fourier transforms and complex tensors, each element of which is held in one int64."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels.fourier import fourier_transform
from relay_sparse.kernels.scalars import Expr, as_index, product

from .. import arrays
from ..graph import Graph, Value
from ..node import Input, Node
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
def complex_part(node: Node, data: Input) -> Value:
    data.expect("complex64")
    return arrays.elementwise(node.graph, _PARTS[node.operator.opcode], data.expr)


@register_operator("RFFT2D")
def rfft2d(node: Node, data: Input, fft_length: Input) -> Value:
    graph = node.graph
    data.expect("float32")
    *batch, height, width = data.shape
    rows, columns = fft_length.integers()
    support(is_static(rows, columns), "an FFT length computed at run time")
    for length in (rows, columns):
        require(length > 0 and length.bit_count() == 1, f"length {length} is not a power of two")
    count, bins = product(batch), columns // 2 + 1

    def cropped_or_padded(index: list[Expr], source: te.Tensor) -> Expr:
        inside = all_of(index[1] < height, index[2] < width)
        return tirx.if_then_else(inside, source(*index), tirx.const(0.0)).astype("float64")

    images = arrays.reshape(graph, data.expr, [count, height, width])
    spectrum = real_transform(graph, [count, rows, columns], cropped_or_padded, images)

    def packed(index: list[Expr], pairs: te.Tensor) -> Expr:
        return pack_complex(*(pairs(*index, part).astype("float32") for part in (0, 1)))

    numbers = graph.generate([count, rows, bins], packed, _transform(graph, spectrum, 1))
    return arrays.reshape(graph, numbers, [*batch, rows, bins])


def real_transform(
    graph: Graph, shape: list[Expr], sample: Callable[..., Expr], *values: Value
) -> Value:
    """The transform along the last axis of the float64 `sample(index, *tensors)` of `shape`.

    The result is [..., length / 2 + 1, (real, imaginary)]. LiteRT works in doubles too: in float32
    the quiet bins of a clean tone are only rounding noise, which a logarithm then magnifies.
    """
    *lines, length = graph.settle(shape)
    zero, half = tirx.const(0, "float64"), length // 2
    if length == 1:
        return graph.generate(
            [*lines, 1, 2],
            lambda at, *x: tirx.Select(at[-1] == 0, sample(at[:-1], *x), zero),
            *values,
        )
    # The even and the odd samples go through one complex transform of half the length.
    paired = graph.generate(
        [*lines, half, 2], lambda at, *x: sample([*at[:-2], 2 * at[-2] + at[-1]], *x), *values
    )

    def separated(index: list[Expr], z: te.Tensor, roots: te.Tensor) -> Expr:
        *line, k, part = index
        (a, b), (c, d) = ([z(*line, at % half, i) for i in (0, 1)] for at in (k, length - k))
        cosine, sine = roots(2 * k), roots(2 * k + 1)
        real = (a + c) + cosine * (b + d) - sine * (c - a)
        imaginary = (b - d) + cosine * (c - a) + sine * (b + d)
        return tirx.Select(part == 0, real, imaginary) * 0.5

    halved = _transform(graph, paired, len(lines))
    return graph.generate([*lines, half + 1, 2], separated, halved, _roots(graph, length))


def _roots(graph: Graph, length: int) -> np.ndarray:
    """exp(-2 pi i k / length) for k up to length / 2, as real and imaginary parts in turn."""
    graph.reserve(32 * length)
    roots = np.exp(-2j * np.pi * np.arange(length // 2 + 1) / length)
    roots[-1] = -1
    return roots.view("float64")


def _transform(graph: Graph, pairs: Value, axis: int) -> Value:
    length = graph.shape(pairs)[axis]
    if length == 1:
        return pairs
    return graph.kernel(lambda x, w: fourier_transform(x, w, axis), pairs, _roots(graph, length))
