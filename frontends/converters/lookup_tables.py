"""Quantised operators that read a table which is filled while importing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.special
from tvm import te, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.interpolation import HIGHEST, LOWEST, Curve, interpolate, knots, rounded
from relay_sparse.kernels.scalars import Expr, as_index

from .. import arrays, quantization
from ..delegation import on_xnnpack
from ..graph import Graph, Value
from ..node import Input, Node

_ROOT_BITS = 20  # The fraction bits of 1 / sqrt(n), between RSQRT's two steps.


def _in_float32(function: Curve) -> Curve:
    """`function` correctly rounded, as the C library has it. NumPy's own can be a bit off."""
    return lambda x: function(x.astype("float64")).astype("float32")


_exp, _expm1, _log, _tanh, _erfc = map(
    _in_float32, (np.exp, np.expm1, np.log, np.tanh, scipy.special.erfc)
)


def _curve(node: Node) -> Curve:
    """The operator's function of float32 values."""
    output = node.output
    lowest, highest = ((n - output.zero_point) * output.scale for n in output.limits)
    curves: dict[str, Curve] = {
        "ELU": lambda x: np.where(x < 0, _expm1(x), x),
        "EXP": _exp,
        "GELU": _gelu_tanh if node.options["approximate"] else _gelu,
        "LOG": lambda x: np.where(x > 0, _log(x), lowest),
        "LOGISTIC": lambda x: 1 / (1 + _exp(-x)),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x), highest),
        "TANH": _tanh,
    }
    return curves[node.operator.opcode]


def _gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * _erfc(x * -(0.5**0.5))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + _tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _steps_from_zero(data: Input) -> np.ndarray:
    """Every value that the type of `data` can store, less its zero point."""
    limits = np.iinfo(data.dtype)
    return np.arange(limits.min, limits.max + 1) - data.zero_point


def _look_up(graph: Graph, data: Input, table: np.ndarray) -> Value:
    """`table` has an entry for each of `_steps_from_zero`."""
    first = int(np.iinfo(data.dtype).min)
    return graph.generate(
        data.shape, lambda at, x, entries: entries(as_index(x(*at)) - first), data.expr, table
    )


def _tabulated(node: Node, data: Input, steps: np.ndarray) -> Value:
    """The output, given its `steps` from zero for each of `_steps_from_zero`."""
    output = node.output
    stored = (steps + output.zero_point).clip(*output.limits)
    return _look_up(node.graph, data, stored.astype(output.dtype))


def eight_bit_curve(node: Node, data: Input) -> Value:
    reals = _curve(node)(_steps_from_zero(data).astype("float32") * data.scale)
    steps = np.nan_to_num(reals * (1 / node.output.scale)).clip(-(2**9), 2**9)
    if not on_xnnpack(node):
        return _tabulated(node, data, rounded(steps))
    # XNNPACK adds the zero point first, and sends halves to the even neighbour.
    zero_point = node.output.zero_point
    return _tabulated(node, data, np.rint(steps + zero_point) - zero_point)


def hard_swish(node: Node, data: Input) -> Value:
    """x * gate, with both in 16-bit fixed point."""
    x, fine = _steps_from_zero(data) << 7, data.scale / np.float32(2**7)

    def times(value: np.ndarray, multiplier: int) -> np.ndarray:
        return (value * min((multiplier + 2**15) >> 16, HIGHEST) + 2**14) >> 15

    multiplier, exponent = map(int, fixed_point.split_factor(fine / np.float32(3 / 2**15)))
    gate = times((x << max(exponent - 1, 0)).clip(LOWEST, HIGHEST), multiplier)
    gate = rounded(gate * 2.0 ** min(exponent, 1)).clip(LOWEST, HIGHEST)
    multiplier, exponent = map(int, fixed_point.split_factor(fine / node.output.scale))
    steps = np.trunc((gate + 2**15) // 2 * times(x, multiplier) / 2**15)
    return _tabulated(node, data, rounded(steps * 2.0**exponent))


def _times(a: np.ndarray | int, b: np.ndarray | int) -> np.ndarray:
    """The fixed-point product a * b / 2^31, with halves going up."""
    return (np.asarray(a, "int64") * b + 2**30) >> 31


def _bit_lengths(values: np.ndarray) -> np.ndarray:
    return np.frexp(values)[1].astype("int64")


def _inverse_roots(values: np.ndarray) -> np.ndarray:
    """2^_ROOT_BITS / sqrt(values), from five Newton steps in fixed point with 28 fraction bits."""
    pairs = (31 - _bit_lengths(values)) // 2 - 1
    half = values << (2 * pairs - 2)  # Of the value, once that is between 1/4 and 1.
    x = np.full_like(values, 2**28)
    for _ in range(5):
        cube = _times(_times(x, x), x) << 6
        x = (_times(3 << 27, x) - _times(half, cube)) << 3
    root = _times(x, round(2**30.5))
    return np.where(values == 1, 2**_ROOT_BITS, _times(1 << (_ROOT_BITS - 11 + pairs), root))


def reciprocal_root(node: Node, data: Input) -> Value:
    """8-bit RSQRT, in LiteRT's fixed point. Zero and below give the greatest value."""
    values = _steps_from_zero(data)
    factor = 1 / float(np.sqrt(data.scale) * node.output.scale)
    multiplier, exponent = map(int, fixed_point.split_factor(factor))
    steps = _times(_inverse_roots(np.maximum(values, 1)), multiplier)
    steps = rounded(steps * 2.0 ** (exponent - _ROOT_BITS))
    return _tabulated(node, data, np.where(values > 0, steps, np.inf))


def _reciprocals(values: np.ndarray) -> np.ndarray:
    """2^(30 + bit length) / values, from three Newton steps with 29 fraction bits."""
    half = values << (31 - _bit_lengths(values))  # Between 1/2 and 1, with 31 fraction bits.
    x = round(48 / 17 * 2**29) + _times(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        x += _times(x, 2**29 - _times(half, x)) << 2
    return np.minimum(x << 1, 2**31 - 1)


def quotient(node: Node, a: Input, b: Input) -> Value:
    """DIV, as the product with a fixed-point reciprocal. A division by zero saturates."""
    graph, store = node.graph, quantization.store(node)
    graph.reserve(64 * 2 ** np.iinfo(b.dtype).bits)
    ratio = float(a.scale) / (float(b.scale) * float(node.output.scale))
    multiplier, exponent = fixed_point.split_factor(ratio)
    dividends, divisors = _steps_from_zero(a), np.maximum(abs(_steps_from_zero(b)), 1)
    # How far the dividend, and its negative, can be shifted left within 32 bits.
    headrooms = [31 - _bit_lengths(np.maximum(n, -1 - n)) for n in (dividends, -dividends)]
    by_dividend = [bits.astype("int8") for bits in headrooms]
    by_divisor = [_reciprocals(divisors).astype("int32"), _bit_lengths(divisors).astype("int8")]

    def element(x: Expr, y: Expr, *looked_up: Expr) -> Expr:
        x, y = as_index(x) - a.zero_point, as_index(y) - b.zero_point
        plain, negated, reciprocal, length = map(as_index, looked_up)
        dividend = tirx.Select(y < 0, -x << negated, x << plain)
        bits = tirx.Select(y < 0, negated, plain) + length - 1 - int(exponent)
        high = (((dividend * reciprocal + 2**30) >> 31) * int(multiplier) + 2**30) >> 31
        steps = fixed_point.shift_half_away(high, fixed_point.clamp(bits, 0, 62))
        return store(tirx.Select(y == 0, x << 16, steps))

    if a.dtype == "int16":
        columns = [_look_up(graph, a, table) for table in by_dividend]
        columns += [_look_up(graph, b, table) for table in by_divisor]
        return arrays.elementwise(graph, element, a.expr, b.expr, *columns)
    # With 8 bits, constant folding makes a table of every quotient.
    stored = (dividends + a.zero_point).astype(a.dtype)
    rows = [table[:, None] for table in by_dividend]
    quotients = arrays.elementwise(graph, element, stored[:, None], stored, *rows, *by_divisor)
    first = int(stored[0])
    places = graph.expr(
        arrays.elementwise(
            graph,
            lambda x, y: (x.astype("int32") - first) * 256 + y.astype("int32") - first,
            a.expr,
            b.expr,
        )
    )
    return graph.generate(
        graph.shape(places),
        lambda at, place, table: table(as_index(place(*at))),
        *(places, arrays.reshape(graph, quotients, [256 * 256])),
    )


def interpolated(node: Node, data: Input) -> Value:
    """A 16-bit function, with straight lines between the entries of its table."""
    table = knots(_curve(node), data.scale, data.zero_point, node.output.scale)
    return node.graph.generate(
        data.shape, lambda at, x, ends: interpolate(ends, x(*at)).astype("int16"), data.expr, table
    )


def sigmoid_curve(node: Node, data: Input) -> Value:
    """16-bit LOGISTIC and TANH, which share a table of the logistic at every 1/24."""
    is_tanh = node.operator.opcode == "TANH"
    fine = 2**16 * scipy.special.expit(np.arange(513) / 48)
    sag = fine[1::2] - (fine[:-1:2] + fine[2::2]) / 2
    table = np.rint(fine[:-1:2] + sag / 2).astype("int32")
    table[-1] = 2**16 - 1
    fraction, exponent = np.frexp(float(data.scale) * 3 * 2**12)
    multiplier, shift = int(fraction * 2**15), int(np.clip(15 - exponent, 0, 31))
    bits = 8 if is_tanh else 9

    def element(at: list[Expr], source: te.Tensor, entries: te.Tensor) -> Expr:
        x = fixed_point.shift_half_up(as_index(source(*at)) * multiplier, shift)
        segment, within = tirx.min(tirx.abs(x) >> bits, 254), tirx.abs(x) % 2**bits
        value = (as_index(entries(segment)) << bits) + within * (
            entries(segment + 1) - entries(segment)
        )
        ceiling = 0xFFFF << 8 if is_tanh else 0x7FFF << 10
        value = tirx.Select(tirx.abs(x) >> bits >= 255, as_index(ceiling), value)
        mirrored = tirx.Select(x >= 0, value, 2 ** (16 + bits) - 1 - value)
        centred = mirrored - 2**23 if is_tanh else mirrored
        return fixed_point.shift_half_up(centred, 8 if is_tanh else 10).astype("int16")

    return node.graph.generate(data.shape, element, data.expr, table)


# The operators that have a table, by the width of their input.
FORMS: dict[int, dict[str, Callable[[Node, Input], Value]]] = {
    8: {
        **dict.fromkeys(("ELU", "EXP", "GELU", "LOG", "LOGISTIC", "TANH"), eight_bit_curve),
        "HARD_SWISH": hard_swish,
        "RSQRT": reciprocal_root,
    },
    16: {
        **dict.fromkeys(("EXP", "GELU", "LOG", "RSQRT"), interpolated),
        **dict.fromkeys(("LOGISTIC", "TANH"), sigmoid_curve),
    },
}
