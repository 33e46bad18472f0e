import numpy as np
import pytest
import scipy.sparse
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

from relay_sparse import sparse
from relay_sparse.driver import csr_products
from tests.ops.support import assert_same, messy_csr

DENSE = np.float32([[0, 2, 0], [0, 0, 0], [3, 0, 4], [0, 0, 5]])
PARTS = (np.float32([2, 3, 4, 5]), np.int32([1, 0, 2, 2]), np.int32([0, 1, 1, 3, 4]))


@pytest.mark.parametrize(
    "source",
    [
        DENSE,
        np.asfortranarray(DENSE),
        tvm.runtime.tensor(DENSE),
        PARTS,
        tuple(map(tvm.runtime.tensor, PARTS)),
        (PARTS[0], [1, 0, 2, 2], PARTS[2]),
        scipy.sparse.csc_matrix(DENSE),
        scipy.sparse.coo_array(DENSE),
        scipy.sparse.lil_array(DENSE),
        scipy.sparse.bsr_array(DENSE, blocksize=(2, 1)),
    ],
)
def test_every_source_gives_the_same_matrix(source):
    matrix = sparse.array(source, shape=(4, 3))
    assert (matrix.shape, matrix.dtype, matrix.stype) == ((4, 3), "float32", "csr")
    for result in (matrix.numpy(), matrix.asnumpy(), matrix.to_scipy().toarray()):
        assert_same(result, DENSE)


@settings(max_examples=150)
@given(
    st.integers(0, 70),
    st.integers(0, 50),
    st.integers(0, 2000),
    st.none() | st.integers(0, 140),
    st.integers(1, 3),
)
def test_product_matches_scipy(rows, depth, stored, columns, threads):
    matrix = messy_csr((rows, depth), stored)
    shape = (depth,) if columns is None else (depth, columns)
    x = np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)
    assert_same(sparse.array(matrix).dot(x, threads), matrix @ x)


def test_product_takes_arrays_as_numpy_makes_them():
    matrix = sparse.array(DENSE)
    x = np.arange(61, dtype=np.float32)[1:].reshape(3, 20)
    for operand in (
        x,
        np.asfortranarray(x),
        x[:, ::2],
        np.broadcast_to(x, x.shape),
        x[:, 0],
        [1, 2, 3],
    ):
        assert_same(matrix @ operand, DENSE @ np.asarray(operand))
    assert_same(
        sparse.array(DENSE > 0) @ np.array([True, False, False]), np.array([0, 0, 1, 0], bool)
    )
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(4,\)"):
        matrix @ np.ones(4)


def test_a_new_matrix_needs_no_new_build(monkeypatch):
    sparse.array(DENSE) @ np.ones(3, np.float32)
    monkeypatch.setattr(tvm.tirx, "build", None)
    assert_same(
        sparse.array(np.eye(7, dtype=np.float32)) @ np.ones(7, np.float32), np.ones(7, np.float32)
    )


def test_indices_overwritten_later_are_still_checked():
    matrix = sparse.array(DENSE)
    matrix.indices.copyfrom(np.int32([1, 0, 2, 3]))
    with pytest.raises(IndexError):
        matrix @ np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("part", "value", "defect"),
    [
        (0, [1.0, 2.0], "data has 2 entries but indices has 4"),
        (0, [[1.0] * 4], "data must be a vector"),
        (1, [1, 0, 2, 3], r"indices\[3\] is 3"),
        (1, [-1, 0, 2, 2], r"indices\[0\] is -1"),
        (1, [1.0, 0, 2, 2], "indices must hold integers"),
        (2, [0, 1, 4], "indptr has 3 entries"),
        (2, [1, 1, 1, 3, 4], "indptr must run from 0 to 4"),
        (2, [0, 3, 1, 3, 4], "indptr decreases at row 1"),
    ],
)
def test_a_malformed_matrix_names_its_defect(part, value, defect):
    with pytest.raises(ValueError, match=defect):
        sparse.array((*PARTS[:part], value, *PARTS[part + 1 :]), shape=(4, 3))


def test_a_new_process_finds_the_kernel_on_disk(monkeypatch):
    x = np.ones(3, np.int64)
    matrix = sparse.array(DENSE.astype(np.int64))
    for _ in range(2):
        csr_products.on_cpu.cache_clear()
        assert_same(matrix @ x, DENSE.astype(np.int64) @ x)
        monkeypatch.setattr(tvm.tirx, "build", None)
