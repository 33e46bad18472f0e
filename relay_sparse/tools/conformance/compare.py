"""When an array counts as equal to LiteRT's."""

from dataclasses import dataclass

import numpy as np

from ...runtime.manifest import describe

DEFAULT_TOLERANCE = 1e-4
# Below this, a float32 result that should be zero is rounding noise from values of ordinary size.
_NOISE = 1e-7


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest absolute difference, or None if the arrays differ in kind."""

    name: str
    matches: bool
    error: float | None
    allowed: float
    detail: str


def compare(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float, slack: float = 0.0
) -> Comparison:
    """Integers must be equal, and floats within `tolerance` times the largest expected value.

    Either may be off by `slack`.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        found, wanted = (describe(array.dtype, array.shape) for array in (actual, expected))
        return Comparison(name, False, None, 0.0, f"got {found}, LiteRT has {wanted}")
    allowed = slack
    if expected.dtype.kind in "fc":
        share = max(tolerance, float(np.finfo(expected.dtype).eps))
        allowed = max(share * largest(expected), _NOISE, slack)
    distance = distances(actual, expected)
    error = float(distance.max(initial=0))
    if error <= allowed:
        return Comparison(name, True, error, allowed, f"off by at most {error:.3g}")
    worst = np.unravel_index(distance.argmax(), distance.shape)
    detail = (
        f"{np.count_nonzero(distance > allowed)} of {distance.size} values are off by more than "
        f"{allowed:.3g}; at {[int(i) for i in worst]} got {actual[worst]!s}, "
        f"LiteRT has {expected[worst]!s}"
    )
    return Comparison(name, False, error if np.isfinite(error) else None, allowed, detail)


def largest(values: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Infinite where just one side is NaN or infinite."""
    if expected.dtype == object:  # strings
        return np.asarray(actual != expected, np.float64)
    if expected.dtype.kind in "biu":
        # Subtracting as unsigned is exact, where floats would merge neighbours above 2**53.
        high, low = np.maximum(actual, expected), np.minimum(actual, expected)
        return np.asarray(np.subtract(high, low, dtype=np.uint64, casting="unsafe"), np.float64)
    wide = np.result_type(expected.dtype, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.abs(actual.astype(wide) - expected.astype(wide))
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))
