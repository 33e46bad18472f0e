"""Functions of an int16 that LiteRT reads from a table, with straight lines between its entries."""

from collections.abc import Callable

import numpy as np
from tvm import te

from . import fixed_point
from .scalars import Expr, as_index

Curve = Callable[[np.ndarray], np.ndarray]
LOWEST, HIGHEST = -(2**15), 2**15 - 1
_SEGMENTS, _SEGMENT_BITS = 512, 7


def rounded(values: np.ndarray) -> np.ndarray:
    """The nearest integers, with halves going away from zero."""
    whole = np.trunc(values)
    return whole + np.trunc(2 * (values - whole))


def knots(
    curve: Curve, scale: np.floating, zero_point: int, output_scale: np.floating
) -> np.ndarray:
    """`curve` at the ends of equal segments of the int16 range, in steps of the output.

    Each knot is moved to halve the error in the middle of its segment. The scales' type is the
    precision of the arithmetic.
    """
    first, last = scale * (LOWEST - zero_point), scale * (HIGHEST - zero_point)
    bottom, top = output_scale * LOWEST, output_scale * HIGHEST
    step, gain = (last - first) / _SEGMENTS, 2**16 / (top - bottom)
    places = first + np.arange(_SEGMENTS + 1, dtype=scale.dtype) * step
    ends, middles = (curve(x).astype(scale.dtype) * gain for x in (places, places[:-1] + step / 2))
    errors = rounded((ends[1:] + rounded(ends[:-1])) / 2) - rounded(middles)
    table = np.append(
        rounded(ends[:-1]) - rounded(errors / 2), rounded(curve(np.asarray(last)) * gain)
    )
    return np.nan_to_num(table, nan=HIGHEST).clip(LOWEST, HIGHEST).astype("int32")


def interpolate(table: te.Tensor, x: Expr) -> Expr:
    """The value at `x` of the curve whose `knots` are in `table`."""
    x = as_index(x) - LOWEST
    segment, within = x >> _SEGMENT_BITS, x % 2**_SEGMENT_BITS
    rise = (table(segment + 1) - table(segment)) * within
    return table(segment) + fixed_point.shift_half_up(rise, _SEGMENT_BITS)
