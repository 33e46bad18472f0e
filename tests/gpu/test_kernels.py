"""The paths that only large or skewed inputs take. tests/ops covers the operators' meaning."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from relay_sparse.ops import csr
from tests import devices
from tests.gpu.support import compiled_for
from tests.ops.support import assert_same, messy_csr

pytestmark = pytest.mark.usefixtures("small_card")


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_the_last_of_many_duplicates_wins_on_every_run(gpu, dtype):
    random, shape = np.random.default_rng(0), (7, 131)
    indices = random.integers(0, shape, (1500, 2), np.int32)
    values = random.integers(-99, 99, 1500).astype(dtype)
    default = relay.const(100, dtype)
    run = compiled_for(
        [indices, values], lambda i, v: relay.sparse_to_dense(i, shape, v, default), gpu
    )
    with pytest.raises(IndexError):
        run(np.where(np.arange(1500)[:, None] == 1365, np.int32([0, 131]), indices), values)
    for _ in range(3):
        random.shuffle(indices)
        expected = np.full(shape, 100, dtype)
        for index, value in zip(indices, values, strict=True):
            expected[tuple(index)] = value
        assert_same(run(indices, values), expected)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10, 1027), 1), ((10_003,), 0), ((2, 4000), 1), ((3001, 5), 0), ((300, 9), 1)],
)
def test_reducers_across_threads_and_blocks(gpu, shape, axis):
    """Few distinct values, so that every thread and block holds a tie."""
    array = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)

    def body(x):
        last = relay.argmin(x, axis, select_last_index=True)
        return [relay.sum(x, axis), relay.argmax(x, axis), last]

    total, first, last = compiled_for([array], body, gpu)(array)
    assert_same(total, array.sum(axis))
    assert_same(first, array.argmax(axis).astype(np.int32))
    assert_same(last, (shape[axis] - 1 - np.flip(array, axis).argmin(axis)).astype(np.int32))


def test_an_open_length_may_be_short_or_long(gpu):
    arrays = [
        np.random.default_rng(0).integers(-9, 99, shape).astype(np.float32)
        for shape in [(1, 1), (70, 9), (2, 1500)]
    ]
    run = compiled_for(arrays[:1], lambda x: [relay.sum(x, 1), relay.max(x, 0)], gpu, symbolic=True)
    for array in arrays:
        total, peak = run(array)
        assert_same(total, array.sum(1))
        assert_same(peak, array.max(0))


@pytest.mark.parametrize("columns", [1, 13, 24])
def test_products_with_a_few_very_long_rows(gpu, columns):
    random = np.random.default_rng(columns)
    density = np.where(np.arange(50) % 20 == 3, 0.9, 0.004)[:, None]
    weights = random.integers(1, 5, (50, 600)) * (random.random((50, 600)) < density)
    matrix = scipy.sparse.csr_array(weights.astype(np.float32))
    dense = random.integers(-4, 5, (600, columns)).astype(np.float32)
    arrays = [matrix.data, matrix.indices, matrix.indptr, dense]
    run = compiled_for(arrays, lambda *x: csr.product(csr.Csr(*x[:3]), x[3], csr.Product()), gpu)
    bad = matrix.indices.copy()
    bad[matrix.indptr[24] - 9] = 600
    with pytest.raises(IndexError):
        run(matrix.data, bad, matrix.indptr, dense)
    assert_same(run(*arrays), matrix @ dense)


def test_transposing_sorts_any_number_of_entries(gpu):
    columns, empty = 300, messy_csr((1, 1), 0)
    parts = [empty.data, empty.indices, empty.indptr]

    def body(*matrix):
        return relay.nn.sparse_transpose(matrix, (None, columns)).astuple()

    run = compiled_for(parts, body, gpu, symbolic=True)

    @settings(max_examples=6)
    @given(st.integers(0, 200), st.integers(0, 1500))
    def check(rows, stored):
        matrix = messy_csr((rows, columns), stored)
        result = scipy.sparse.csr_array(
            tuple(run(matrix.data, matrix.indices, matrix.indptr)), (columns, rows)
        )
        assert result.has_sorted_indices
        assert_same(result.toarray(), matrix.toarray().T)

    check()


@pytest.mark.parametrize("columns", [(), (3,), (40,)])
def test_a_csr_array_multiplies_on_its_cuda_device(columns):
    device = devices.device(devices.target("cuda"))
    matrix = messy_csr((70, 50), 900)
    dense = np.random.default_rng(0).integers(-4, 5, (50, *columns)).astype(np.float32)
    array = relay.sparse.array(matrix, device=device)
    assert array.data.device == device
    assert_same(array @ dense, matrix @ dense)


def test_small_float64_constants_keep_their_value(gpu):
    array = np.float64([1, 3])
    run = compiled_for([array], lambda x: relay.multiply(x, relay.const(1e-20, "float64")), gpu)
    assert_same(run(array), array * 1e-20)
