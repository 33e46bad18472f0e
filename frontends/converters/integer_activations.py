"""The quantised activations whose arithmetic in LiteRT is not that of the real function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.special
from tvm import relax, te, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, as_index
from relay_sparse.ops import reduce

from .. import arrays, quantization
from ..graph import Value
from ..node import Node, Operand

Curve = Callable[[np.ndarray], np.ndarray]
_LOWEST, _HIGHEST = -(2**15), 2**15 - 1
_SEGMENTS, _SEGMENT_BITS = 512, 7


def two_slopes(node: Node, data: Operand, below: float, low: float, high: float) -> Value:
    """x from zero on and `below` * x before, limited to the real range from `low` to `high`."""
    store = quantization.store(node, (low, high))

    def element(x: Expr) -> Expr:
        x = as_index(x) - data.zero_point
        positive, negative = (
            fixed_point.rescale(x, *_factor(node, float(data.scale) * slope))
            for slope in (1, below)
        )
        return store(positive if below == 1 else tirx.Select(x >= 0, positive, negative))

    return arrays.elementwise(node.graph, element, data.expr)


def _factor(node: Node, scale: float) -> tuple[Expr, Expr]:
    return fixed_point.split_factor(scale / float(node.output.scale))


def absolute(node: Node, data: Operand) -> Value:
    store, factor = quantization.store(node), _factor(node, float(data.scale))
    return arrays.elementwise(
        node.graph,
        lambda x: store(fixed_point.rescale(tirx.abs(as_index(x) - data.zero_point), *factor)),
        data.expr,
    )


def prelu(node: Node, data: Operand, alpha: Operand) -> Value:
    store = quantization.store(node)

    def element(x: Expr, slope: Expr) -> Expr:
        x, slope = as_index(x) - data.zero_point, as_index(slope) - alpha.zero_point
        positive = fixed_point.rescale(x, *_factor(node, float(data.scale)))
        negative = fixed_point.rescale(
            x * slope, *_factor(node, float(data.scale) * float(alpha.scale))
        )
        return store(tirx.Select(x >= 0, positive, negative))

    return arrays.elementwise(node.graph, element, data.expr, alpha.expr)


def negative(node: Node, data: Operand) -> Value:
    """LiteRT negates the stored values."""
    return relax.op.negative(data.expr)


def square_root(node: Node, data: Operand) -> Value:
    """LiteRT truncates this one."""
    store, step = quantization.store(node), float(node.output.scale)

    def element(x: Expr) -> Expr:
        return store(tirx.min(tirx.sqrt(tirx.max(x, 0.0)) / step, 2.0**30).astype("int32"))

    return arrays.elementwise(node.graph, element, quantization.dequantize(node.graph, data))


def hard_swish(node: Node, data: Operand) -> Value:
    """x * gate, with both in 16-bit fixed point, from a table of the 256 results."""
    data.expect("int8", "uint8")
    limits, fine = np.iinfo(data.dtype), data.scale / np.float32(2**7)
    x = (np.arange(limits.min, limits.max + 1) - data.zero_point) << 7

    def times(value: np.ndarray, multiplier: int) -> np.ndarray:
        return (value * min((multiplier + 2**15) >> 16, _HIGHEST) + 2**14) >> 15

    multiplier, exponent = map(int, fixed_point.split_factor(fine / np.float32(3 / 2**15)))
    gate = times((x << max(exponent - 1, 0)).clip(_LOWEST, _HIGHEST), multiplier)
    gate = _rounded(gate * 2.0 ** min(exponent, 1)).clip(_LOWEST, _HIGHEST)
    multiplier, exponent = map(int, fixed_point.split_factor(fine / node.output.scale))
    steps = np.trunc((gate + 2**15) // 2 * times(x, multiplier) / 2**15)
    table = (_rounded(steps * 2.0**exponent) + node.output.zero_point).clip(limits.min, limits.max)
    return node.graph.generate(
        data.shape,
        lambda at, source, results: results(as_index(source(*at)) - int(limits.min)),
        *(data.expr, table.astype(data.dtype)),
    )


def l2_normalization(node: Node, data: Operand) -> Value:
    """The output's scale is always 1/128. Signed values are scaled before they are rounded."""
    graph, store = node.graph, quantization.store(node)
    values = graph.expr(quantization.centred(graph, data.expr, data.zero_point, "int32"))
    squares = reduce.sum(graph.expr(relax.op.square(values)), -1, keepdims=True)

    def element(x: Expr, total: Expr) -> Expr:
        total = tirx.max(total, 1)
        shift = tirx.max(12 - (31 - _bit_length(total)) // 2, 0)
        # Not a quotient: TVM takes an integer over any float, cast back, to be 0.
        inverse = 1 / tirx.sqrt(total.astype("float64"))
        multiplier = as_index((as_index(2**31) << shift).astype("float64") * inverse)
        if data.dtype == "uint8":
            return store(fixed_point.rescale(x * 128, multiplier, -shift))
        return store(fixed_point.rescale(x, multiplier, 7 - shift))

    return arrays.elementwise(graph, element, values, squares)


def _bit_length(total: Expr) -> Expr:
    return fixed_point.split_real(tirx.max(total, 1))[1]


def _rounded(values: np.ndarray) -> np.ndarray:
    whole = np.trunc(values)
    return whole + np.trunc(2 * (values - whole))


def _knots(
    curve: Curve, scale: np.floating, zero_point: int, output_scale: np.floating
) -> np.ndarray:
    """`curve` at the ends of equal segments of the int16 range, in steps of the output.

    Each knot is moved to halve the error in the middle of its segment. The scales' type is the
    precision of the arithmetic.
    """
    first, last = scale * (_LOWEST - zero_point), scale * (_HIGHEST - zero_point)
    bottom, top = output_scale * _LOWEST, output_scale * _HIGHEST
    step, gain = (last - first) / _SEGMENTS, 2**16 / (top - bottom)
    places = first + np.arange(_SEGMENTS + 1, dtype=scale.dtype) * step
    ends, middles = (curve(x).astype(scale.dtype) * gain for x in (places, places[:-1] + step / 2))
    errors = _rounded((ends[1:] + _rounded(ends[:-1])) / 2) - _rounded(middles)
    knots = np.append(
        _rounded(ends[:-1]) - _rounded(errors / 2), _rounded(curve(np.asarray(last)) * gain)
    )
    return np.nan_to_num(knots, nan=_HIGHEST).clip(_LOWEST, _HIGHEST).astype("int32")


def _interpolate(knots: te.Tensor, x: Expr) -> Expr:
    x = as_index(x) - _LOWEST
    segment, within = x >> _SEGMENT_BITS, x % 2**_SEGMENT_BITS
    rise = (knots(segment + 1) - knots(segment)) * within
    return knots(segment) + fixed_point.shift_half_up(rise, _SEGMENT_BITS)


def interpolated(node: Node, data: Operand) -> Value:
    """A 16-bit function that LiteRT reads from a table."""
    step = node.output.scale
    curves: dict[str, Curve] = {
        "EXP": np.exp,
        "LOG": lambda x: np.where(x > 0, np.log(x), _LOWEST * step),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x), _HIGHEST * step),
        "GELU": _gelu_tanh if node.options["approximate"] else lambda x: x * scipy.special.ndtr(x),
    }
    knots = _knots(curves[node.operator.opcode], data.scale, data.zero_point, step)
    return node.graph.generate(
        data.shape,
        lambda at, x, table: _interpolate(table, x(*at)).astype("int16"),
        data.expr,
        knots,
    )


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def sigmoid_curve(node: Node, data: Operand) -> Value:
    """16-bit LOGISTIC and TANH, which share a table of the former with 24 entries to the unit."""
    is_tanh = node.operator.opcode == "TANH"
    fine = 2**16 * scipy.special.expit(np.arange(513) / 48)
    sag = fine[1::2] - (fine[:-1:2] + fine[2::2]) / 2
    table = np.rint(fine[:-1:2] + sag / 2).astype("int32")
    table[-1] = 2**16 - 1
    fraction, exponent = np.frexp(float(data.scale) * 3 * 2**12)
    multiplier, shift = int(fraction * 2**15), int(np.clip(15 - exponent, 0, 31))
    bits = 8 if is_tanh else 9

    def element(at: list[Expr], source: te.Tensor, knots: te.Tensor) -> Expr:
        x = fixed_point.shift_half_up(as_index(source(*at)) * multiplier, shift)
        segment, within = tirx.min(tirx.abs(x) >> bits, 254), tirx.abs(x) % 2**bits
        value = (as_index(knots(segment)) << bits) + within * (knots(segment + 1) - knots(segment))
        ceiling = 0xFFFF << 8 if is_tanh else 0x7FFF << 10
        value = tirx.Select(tirx.abs(x) >> bits >= 255, as_index(ceiling), value)
        mirrored = tirx.Select(x >= 0, value, 2 ** (16 + bits) - 1 - value)
        centred = mirrored - 2**23 if is_tanh else mirrored
        return fixed_point.shift_half_up(centred, 8 if is_tanh else 10).astype("int16")

    return node.graph.generate(data.shape, element, data.expr, table)


def softmax(node: Node, data: Operand) -> Value:
    """16-bit: the exponential and the reciprocal of the sum both come from tables."""
    graph, unit = node.graph, 1 / np.float64(2**16 - 1)
    factor = fixed_point.split_factor(float(data.scale) * node.options["beta"] / (10 * unit))

    def exponential(at: list[Expr], x: te.Tensor, top: te.Tensor, knots: te.Tensor) -> Expr:
        below = fixed_point.rescale(as_index(x(*at)) - top(*at[:-1]), *factor)
        return _interpolate(knots, fixed_point.saturate(below + _HIGHEST, "int16"))

    def reciprocal(at: list[Expr], totals: te.Tensor, knots: te.Tensor) -> Expr:
        total = totals(*at)
        significand = fixed_point.shift_half_up(total << 17, _bit_length(total))
        return _interpolate(knots, fixed_point.saturate(significand - 3 * 2**15, "int16"))

    def share(at: list[Expr], terms: te.Tensor, totals: te.Tensor, inverses: te.Tensor) -> Expr:
        row = at[:-1]
        value = fixed_point.shift_half_up(
            terms(*at) * inverses(*row), _bit_length(totals(*row)) - 1
        )
        return fixed_point.clamp(value, 0, _HIGHEST).astype("int16")

    powers = _knots(np.exp, 10 * unit, _HIGHEST, 2 * unit)
    terms = graph.generate(data.shape, exponential, data.expr, reduce.max(data.expr, -1), powers)
    terms = graph.expr(terms)
    totals = graph.expr(reduce.sum(terms, -1))
    ratios = _knots(lambda x: 1 / (1 + x), unit, _LOWEST, 2 * unit)
    inverses = graph.generate(data.shape[:-1], reciprocal, totals, ratios)
    return graph.generate(data.shape, share, terms, totals, inverses)
