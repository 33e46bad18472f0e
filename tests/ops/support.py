import numpy as np
import pytest
import scipy.sparse

import relay_sparse as relay

both_executors = pytest.mark.parametrize("kind", ["graph", "debug"])


def variable_for(array, name="x", symbolic=False):
    array = np.asarray(array)
    return relay.var(
        name, shape=[None] * array.ndim if symbolic else array.shape, dtype=str(array.dtype)
    )


def compiled(params, body, target="llvm", kind="graph"):
    """A function from NumPy arrays to a NumPy array, or to a list of them."""
    function = relay.create_executor(kind, target=target).evaluate(relay.Function(params, body))

    def run(*arrays):
        result = function(*map(np.asarray, arrays))
        return [part.numpy() for part in result] if isinstance(result, list) else result.numpy()

    return run


def assert_same(actual, expected, **tolerance):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if tolerance and expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, **tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def messy_csr(shape, stored, dtype="float32", index_dtype="int32"):
    """Whole numbers in unsorted and repeated columns, with some rows empty and some long."""
    random = np.random.default_rng(stored)
    stored *= all(shape)
    rows = np.sort((random.random(stored) ** 2 * shape[0]).astype(int))
    matrix = scipy.sparse.csr_array(shape, dtype=dtype)
    matrix.data = random.integers(-4, 5, stored).astype(dtype)
    matrix.indices = (random.random(stored) * shape[1]).astype(index_dtype)
    matrix.indptr = np.searchsorted(rows, np.arange(shape[0] + 1)).astype(index_dtype)
    return scipy.sparse.csr_array(matrix)
