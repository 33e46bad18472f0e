"""Tables of the 16-bit logistic and tanh that LiteRT's integer LSTM computes in fixed point.

They are off by a few units from the real functions, and a recurrence amplifies any difference, so
the rounding of each step is followed. A Qn number has n integer bits, and 15 - n of fraction.
"""

import functools
import math

import numpy as np

_ONE = 2**15 - 1  # The largest Q0 number stands for 1.
INPUTS = np.arange(-(2**15), 2**15)  # A table is indexed by its input + 2^15.


def _constant(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (15 - integer_bits))


def _times(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return np.minimum((a * b + 2**14) >> 15, _ONE)


def _scaled(a: np.ndarray, bits: int) -> np.ndarray:
    """a * 2^bits, saturating upwards and rounding halves away from zero downwards."""
    if bits >= 0:
        return np.clip(a << bits, -(2**15), _ONE)
    return np.sign(a) * ((np.abs(a) + (1 << (-bits - 1))) >> -bits)


def _exp_of_negative(a: np.ndarray, integer_bits: int) -> np.ndarray:
    """A polynomial on the last quarter, times one factor for each higher bit of `a`."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last_quarter = (a & (quarter - 1)) - quarter
    x = _scaled(last_quarter, integer_bits) + _constant(1 / 8)
    square = _times(x, x)
    higher = _times(_scaled(_times(square, square), -2) + _times(square, x), _constant(1 / 3))
    centre = _constant(math.exp(-1 / 8))
    result = np.minimum(centre + _times(x + _scaled(higher + square, -1), centre), _ONE)
    for power in range(-2, min(integer_bits, 5)):
        has_bit = (last_quarter - a) >> (fraction_bits + power) & 1
        result = np.where(has_bit, _times(result, _constant(math.exp(-(2.0**power)))), result)
    if integer_bits > 5:
        result = np.where(a < -(32 << fraction_bits), 0, result)
    return np.where(a == 0, _ONE, result)


def _two_over_one_plus(a: np.ndarray) -> np.ndarray:
    """2 / (1 + a) in Q2, by three Newton steps."""
    half = (a + _ONE + 1) // 2
    x = _constant(48 / 17, 2) + _times(half, _constant(-32 / 17, 2))
    for _ in range(3):
        x = x + _scaled(_times(x, _constant(1, 2) - _times(half, x)), 2)
    return x


@functools.cache
def logistic_table() -> np.ndarray:
    """From Q3 to Q0."""
    positive = _scaled(_two_over_one_plus(_exp_of_negative(-np.abs(INPUTS), 3)), 1)
    return np.select([INPUTS > 0, INPUTS < 0], [positive, _ONE - positive], 2**14).astype("int16")


@functools.cache
def tanh_table(integer_bits: int) -> np.ndarray:
    """From Q`integer_bits` to Q0."""
    decay = _exp_of_negative(-np.abs(INPUTS), integer_bits + 1)
    return (np.sign(INPUTS) * _scaled(_two_over_one_plus(decay) - _constant(1, 2), 2)).astype(
        "int16"
    )
