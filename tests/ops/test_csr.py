import numpy as np
import pytest
import scipy.sparse
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te

import relay_sparse as relay
from relay_sparse.backends.targets import resolve_target
from tests import devices
from tests.ops.support import assert_same, both_executors, compiled, messy_csr, variable_for

KINDS = st.sampled_from(["graph", "debug"])


def parts(matrix):
    return matrix.data, matrix.indices, matrix.indptr


def variables(matrix, symbolic=False):
    return [
        variable_for(part, f"part{i}", symbolic and part.ndim == 1)
        for i, part in enumerate(parts(matrix))
    ]


def integers(shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(1).integers(-4, 5, shape).astype(dtype)


@settings(max_examples=8)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([1, 3, 8, 75]),
    st.sampled_from([None, (1, 4), (3, 2)]),
    st.booleans(),
    st.sampled_from(["float32", "float64", "int32"]),
    KINDS,
)
def test_sparse_dense(height, width, batch, block, sparse_lhs, dtype, kind):
    matrix = messy_csr((height * 3, width * 4), 150, dtype)
    matrix = matrix.tobsr(block) if block else matrix
    array = integers((batch, width * 4), dtype)
    x, sparse = variable_for(array), variables(matrix)
    run = compiled([x, *sparse], relay.nn.sparse_dense(x, sparse, sparse_lhs), kind=kind)
    assert_same(run(array, *parts(matrix)), matrix @ array.T if sparse_lhs else array @ matrix.T)


@pytest.mark.parametrize("batch", [1, 20])
def test_constant_weights_skip_what_is_absent(target, batch):
    matrix = scipy.sparse.csc_array(np.float32([[1, 0, 2], [0, 0, 0], [0, 3, 0], [4, 0, 0]]))
    array = np.tile(np.float32([1, np.inf, 2]), (batch, 1))
    x = variable_for(array)
    result = compiled([x], relay.nn.sparse_dense(x, matrix), target)(array)
    assert_same(result, np.tile(np.float32([5, 0, np.inf, 4]), (batch, 1)))


@settings(max_examples=6)
@given(
    st.integers(0, 12),
    st.integers(1, 12),
    st.integers(0, 60),
    st.sampled_from(["int32", "int64"]),
    KINDS,
)
def test_add_and_transpose(rows, columns, stored, index_dtype, kind):
    matrix, array = (
        messy_csr((rows, columns), stored, index_dtype=index_dtype),
        integers((rows, columns)),
    )
    x, sparse = variable_for(array), variables(matrix)
    outputs = [relay.nn.sparse_add(x, sparse), *relay.nn.sparse_transpose(sparse, matrix.shape)]
    total, *transposed = compiled([x, *sparse], outputs, kind=kind)(array, *parts(matrix))
    assert_same(total, array + matrix.toarray())
    assert_same(
        scipy.sparse.csr_array(tuple(transposed), (columns, rows)).toarray(), matrix.toarray().T
    )


@both_executors
def test_square_transpose_needs_no_shape(target, kind):
    matrix = messy_csr((5, 5), 12)
    sparse = variables(matrix, symbolic=True)
    run = compiled(sparse, relay.nn.sparse_transpose(sparse).astuple(), target, kind)
    assert_same(
        scipy.sparse.csr_array(tuple(run(*parts(matrix))), (5, 5)).toarray(), matrix.toarray().T
    )


@pytest.mark.parametrize("operator", ["vector", "matrix", "add", "transpose"])
def test_malformed_run_time_indices_raise(target, operator):
    matrix = messy_csr((4, 4), 40)
    array = integers((1 if operator == "vector" else 4, 4))
    x, sparse = variable_for(array), variables(matrix)
    body = {
        "add": lambda: relay.nn.sparse_add(x, sparse),
        "transpose": lambda: relay.nn.sparse_transpose(sparse)[0],
    }.get(operator, lambda: relay.nn.sparse_dense(x, sparse))()
    run = compiled([x, *sparse], body, target)
    for part, position, value in [(1, 7, 4), (1, 39, -1), (2, 0, -5), (2, 2, 1 << 30), (2, 4, 41)]:
        damaged = [each.copy() for each in parts(matrix)]
        damaged[part][position] = value
        with pytest.raises(IndexError, match="sparse matrix"):
            run(array, *damaged)
    assert np.isfinite(run(array, *parts(matrix))).all()


def test_type_relation():
    matrix = messy_csr((4, 5), 6)
    with pytest.raises(ValueError, match="5 columns but dense_mat has 3"):
        relay.nn.sparse_dense(relay.var("x", shape=[2, 3]), matrix)
    with pytest.raises(TypeError, match="float64"):
        relay.nn.sparse_add(relay.var("x", shape=[4, 5], dtype="float64"), matrix)
    with pytest.raises(ValueError, match="3 rows"):
        relay.nn.sparse_add(relay.var("x", shape=[3, 5]), matrix)


def build_te(target, tensors):
    function = tvm.compile(te.create_prim_func(tensors), resolve_target(target))

    def run(arrays, expected):
        arguments = [
            tvm.runtime.tensor(np.ascontiguousarray(a), devices.device(target))
            for a in [*arrays, expected + 1]
        ]
        function(*arguments)
        assert_same(arguments[-1].numpy(), expected)

    return run


def test_one_compiled_csrmm_serves_any_matrix(target):
    m, k, n = te.var("m"), te.var("k"), te.var("n")
    a, b, bias = relay.sparse.placeholder((m, k)), te.placeholder((k, n)), te.placeholder((m,))
    with resolve_target(target):
        run = build_te(target, [*parts(a), b, bias, relay.topi.sparse.csrmm(a, b, bias)])
    for rows, depth, columns, stored in [
        (1, 1, 1, 0),
        (7, 5, 3, 4),
        (40, 30, 1, 700),
        (90, 30, 131, 3000),
        (3, 9000, 20, 50),
    ]:
        if devices.is_too_slow(target, (depth, columns)):
            continue
        matrix, dense, offsets = (
            messy_csr((rows, depth), stored),
            integers((depth, columns)),
            integers(rows),
        )
        run([*parts(matrix), dense, offsets], matrix @ dense + offsets[:, None])


def test_csrmv_after_elementwise_work_on_the_data():
    a, x = relay.sparse.placeholder((te.var("m"), 6), te.var("stored")), te.placeholder((6, 1))
    inputs = [*parts(a), x]
    a.data = te.compute(a.data.shape, lambda i: inputs[0][i] * 2)
    matrix, vector = messy_csr((9, 6), 30), integers((6, 1))
    build_te("llvm", [*inputs, relay.topi.sparse.csrmv(a, x)])(
        [*parts(matrix), vector], 2 * matrix @ vector
    )


@pytest.mark.parametrize("sparse_weights", [False, True])
def test_dense_with_either_side_sparse(sparse_weights):
    matrix, array = messy_csr((7, 6), 30), integers((11, 6))
    sparse, dense = relay.sparse.placeholder((7, 6)), te.placeholder((11, 6))
    sides, expected = (
        ((dense, sparse), array @ matrix.T)
        if sparse_weights
        else ((sparse, dense), matrix @ array.T)
    )
    bias, offsets = te.placeholder(expected.shape[1:]), integers(expected.shape[1])
    run = build_te("llvm", [*parts(sparse), dense, bias, relay.topi.sparse.dense(*sides, bias)])
    run([*parts(matrix), array, offsets], expected + offsets)
    with pytest.raises(NotImplementedError, match="exactly one"):
        relay.topi.sparse.dense(dense, dense)
