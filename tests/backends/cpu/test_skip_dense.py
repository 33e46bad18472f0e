import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import relay_sparse as relay
from tests.ops.support import assert_same, compiled

SHAPE = (6, 3, 400)
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (400, 19)).astype(np.float32)


def entries():
    return relay.var("indices", shape=[None, 3], dtype="int32"), relay.var("values", shape=[None])


@pytest.fixture(scope="module", params=[0.0, -2.0])
def rewritten(request):
    params = entries()
    dense = relay.sparse_to_dense(params[0], SHAPE, params[1], request.param)
    outputs = [
        relax.op.matmul(dense, relay.const(WEIGHTS)),
        relay.sum(dense, [0, 2], keepdims=True),
        relax.op.sum(dense),
    ]
    kernels = relay.build(relay.Function(params, outputs)).kernels
    names = [kernel.name for kernel in kernels]
    assert "bag_rows" in names and not any("sparse_to_dense" in name for name in names)
    return request.param, compiled(params, outputs)


@settings(max_examples=40)
@given(count=st.integers(0, 3000), crowding=st.integers(1, 9))
def test_duplicates_and_the_default_behave_as_before(rewritten, count, crowding):
    default, run = rewritten
    random = np.random.default_rng(count)
    indices = (random.random((count, 3)) ** crowding * SHAPE).astype(np.int32)
    values = random.integers(-2, 3, count).astype(np.float32)
    dense = np.full(SHAPE, default, np.float32)
    for index, value in zip(indices, values, strict=True):
        dense[tuple(index)] = value
    for result, expected in zip(
        run(indices, values),
        [dense @ WEIGHTS, dense.sum((0, 2), keepdims=True), dense.sum()],
        strict=True,
    ):
        assert_same(result, expected)


@pytest.mark.parametrize("bad", [(0, 0, 400), (6, 0, 0), (0, -1, 5)])
def test_a_bad_index_still_raises(rewritten, bad):
    with pytest.raises(IndexError, match="sparse_indices"):
        rewritten[1](np.int32([bad, (0, 0, 0)]), np.float32([1, 2]))


def test_an_infinite_default_reaches_only_the_sums_that_hold_it():
    indices, default = relay.var("indices", shape=[2, 2], dtype="int32"), relay.var("default")
    dense = relay.sparse_to_dense(indices, (2, 50), relay.const([1.0, 2.0]), default)
    result = compiled([indices, default], relay.sum(dense, 0))(
        np.int32([[0, 0], [1, 0]]), np.float32(np.inf)
    )
    assert_same(result, np.float32([3] + [np.inf] * 49))
