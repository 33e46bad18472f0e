import numpy as np
import pytest
from numpy import inf, nan

from relay_sparse.tools.conformance.compare import compare


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "matches"),
    [
        ([100, 0.009], [100, 0], "float32", True),
        ([100, 0.011], [100, 0], "float32", False),
        ([2e-5], [1e-5], "float32", False),
        ([nan, inf, -inf, 1], [nan, inf, -inf, 1], "float32", True),
        ([inf, 2], [inf, 1], "float32", False),
        ([nan], [1], "float32", False),
        ([1], [nan], "float32", False),
        ([inf], [-inf], "float32", False),
        ([], [], "float32", True),
        (1, 2, "float32", False),
        ([1 + 1j], [1 - 1j], "complex64", False),
        ([2**60 + 1], [2**60], "int64", False),
        (-128, 127, "int8", False),
        ([True], [False], "bool", False),
        ([True], [True], "bool", True),
        ([[1]], [1], "int32", False),
    ],
)
def test_what_counts_as_equal(actual, expected, dtype, matches):
    result = compare("y", np.array(actual, dtype), np.array(expected, dtype), 1e-4)
    assert result.matches == matches


def test_slack_is_in_the_units_of_the_values():
    expected = np.int8([-1, 10])
    assert compare("y", np.int8([-1, 12]), expected, 1e-4, slack=2).matches
    assert compare("y", np.int8([-1, 13]), expected, 1e-4, slack=2).error == 3
    assert not compare("y", np.int8([-1, 13]), expected, 1e-4, slack=2).matches
