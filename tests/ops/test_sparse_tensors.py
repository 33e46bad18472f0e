import numpy as np
import pytest
import tvm

import relay_sparse as relay
from relay_sparse.kernels import hashing
from relay_sparse.ops.bags import bag
from relay_sparse.ops.sparse_tensors import HASH_FIND
from tests import devices
from tests.ops.support import assert_same, compiled


@pytest.fixture(params=devices.NAMES)
def target(request):
    return devices.target(request.param)


def entries(rank):
    return relay.var("indices", shape=[None, rank], dtype="int64")


@pytest.mark.parametrize("count", [None, 7])
def test_segment_sum(target, count):
    params = [relay.var("data", shape=[None, 2]), relay.var("ids", shape=[None], dtype="int32")]
    run = compiled(params, relay.segment_sum(*params, count), target)
    data = np.arange(10, dtype="float32").reshape(5, 2)
    expected = np.zeros((count or 4, 2), "float32")
    expected[[0, 1, 3]] = data[1], data[4], data[0] + data[3]
    assert_same(run(data, np.int32([3, 0, -1, 3, 1])), expected)
    assert_same(run(data[:0], np.int32([])), np.zeros((count or 0, 2), "float32"))
    if count:
        with pytest.raises(IndexError):
            run(data, np.int32([0, 0, 0, 0, count]))


def test_sparse_reshape(target):
    shapes = [relay.var(name, shape=[n], dtype="int64") for name, n in (("old", 3), ("new", 2))]
    params = [entries(3), *shapes]
    run = compiled(params, relay.sparse_reshape(*params), target)
    indices = np.random.default_rng(0).integers(0, [2, 3, 6], (9, 3))
    moved, shape = run(indices, [2, 3, 6], [9, -1])
    flat = np.ravel_multi_index(indices.T, (2, 3, 6))
    assert_same(moved, np.stack(np.unravel_index(flat, (9, 4)), 1))
    assert_same(shape, [9, 4])
    for bad in ([5, -1], [-1, -1], [0, -1], [-6, -6], [2**40, 2**40]):
        with pytest.raises((ValueError, IndexError), match="sparse_reshape"):
            run(indices, [2, 3, 6], bad)
    with pytest.raises(IndexError, match="outside"):
        run([[0, 3, 0]], [2, 3, 6], [9, 4])


def test_sparse_fill_empty_rows(target):
    params = [entries(2), relay.var("x", shape=[None]), relay.var("n", shape=[2], dtype="int64")]
    run = compiled(params, relay.sparse_fill_empty_rows(*params, 9.0), target)
    indices, values, is_empty = run([[3, 1], [0, 3], [3, 0]], np.float32([1, 2, 3]), [5, 6])
    assert_same(indices, [[0, 3], [1, 0], [2, 0], [3, 1], [3, 0], [4, 0]])
    assert_same(values, np.float32([2, 9, 9, 1, 3, 9]))
    assert_same(is_empty, [False, True, True, False, True])
    with pytest.raises(IndexError, match="a row is outside"):
        run([[5, 0]], np.float32([1]), [5, 6])


def test_a_bag_checks_its_splits(target):
    table = np.arange(12, dtype="float64" if target == "llvm" else "float32").reshape(4, 3)
    params = [relay.var(name, shape=[None], dtype="int64") for name in ("ids", "splits")]
    run = compiled(params, bag(table, *params, divisor="count_or_one"), target)
    assert_same(run([0, 2, 3], [0, 2, 2, 3]), np.stack([table[1], 0 * table[0], table[3]]))
    for splits in ([0, 4], [2, 1], [-1, 2]):
        with pytest.raises(IndexError, match="row splits"):
            run([0, 2, 3], splits)


def test_hash_find(target):
    keys = np.array([5, -(2**63), 2**63 - 1, 5, 0, *range(2**32, 2**37, 2**32)])
    order, starts = hashing.build(keys)
    queries = relay.var("queries", shape=[None], dtype="int64")
    call = HASH_FIND(queries, relay.const(keys[order], "int64"), relay.const(starts))
    places = compiled([queries], call, target)([*keys, 6, -1])
    assert_same(order[places[:-2]], [0, 1, 2, 0, *range(4, len(keys))])
    assert_same(places[-2:], [-1, -1])


@pytest.mark.parametrize("step", [1, 2**10, 2**31, 2**40])
def test_regular_keys_spread_over_the_buckets(step):
    assert np.diff(hashing.build(np.arange(2**16) * step)[1]).max() <= 12


def test_they_compile_under_plain_tvm():
    params = [relay.var("data", shape=[3]), relay.var("ids", shape=[3], dtype="int32")]
    function = relay.Function(params, relay.segment_sum(*params))
    machine = tvm.relax.VirtualMachine(tvm.compile(tvm.IRModule({"main": function})), tvm.cpu())
    arrays = map(tvm.runtime.tensor, (np.float32([1, 2, 4]), np.int32([2, 0, 2])))
    assert_same(machine["main"](*arrays).numpy(), np.float32([2, 0, 5]))


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (TypeError, lambda: relay.segment_sum([1.0], [0.0])),
        (ValueError, lambda: relay.segment_sum([1.0, 2.0], [0])),
        (ValueError, lambda: relay.sparse_reshape([[0, 0]], [2, 3, 4], [24])),
        (ValueError, lambda: relay.sparse_fill_empty_rows([[0, 0]], [1, 2], [2, 2], 0)),
    ],
)
def test_the_type_relations_refuse(error, make):
    with pytest.raises(error, match=r"segment_sum|sparse_"):
        make()
