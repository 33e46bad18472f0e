import pickle

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax, te

import relay_sparse as relay
from relay_sparse.backends.targets import resolve_target
from relay_sparse.ops.expressions import as_module
from tests import devices
from tests.ops.support import assert_same, both_executors, compiled, variable_for

CORNERS = np.full((2, 3, 4), 4)
CORNERS[0, 0, 0], CORNERS[1, 2, 3] = 1, 2
EXAMPLES = pytest.mark.parametrize(
    ("indices", "values", "default", "expected"),
    [
        (1, 3, 0, [0, 3, 0, 0, 0]),
        (1, 3, None, [0, 3, 0, 0, 0]),
        ([0, 1, 4], [3, 3, 3], 0, [3, 3, 0, 0, 3]),
        ([[0, 0], [1, 2]], [1, 2], 0, [[1, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 0]]),
        ([[0, 0, 0], [1, 2, 3]], [1, 2], 4, CORNERS),
        ([0, 1, 4], [3.1, 3.1, 3.1], 3.5, [3.1, 3.1, 3.5, 3.5, 3.1]),
        ([0, 1, 4], [3.1, 3.1, 3.1], None, [3.1, 3.1, 0, 0, 3.1]),
    ],
)


def narrow(value):
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def reference(indices, shape, values, default):
    dense = np.full(shape, default, values.dtype)
    for index, value in zip(indices, np.broadcast_to(values, len(indices)), strict=True):
        dense[tuple(index)] = value
    return dense


@EXAMPLES
@both_executors
def test_examples(target, kind, indices, values, default, expected):
    arrays = [narrow(x) for x in (indices, values, default) if x is not None]
    params = [variable_for(array, f"x{i}") for i, array in enumerate(arrays)]
    dense = relay.sparse_to_dense(params[0], np.shape(expected), *params[1:])
    assert_same(compiled(params, dense, target, kind)(*arrays), narrow(expected))


@EXAMPLES
def test_examples_as_tensor_expressions(target, indices, values, default, expected):
    arrays, expected = (
        [narrow(x) for x in (indices, values, default) if x is not None],
        narrow(expected),
    )
    tensors = [te.placeholder(array.shape, str(array.dtype)) for array in arrays]
    with resolve_target(target) as resolved:
        dense = relay.topi.sparse_to_dense(tensors[0], expected.shape, *tensors[1:])
        function = tvm.compile(te.create_prim_func([*tensors, dense]), resolved)
    arguments = [tvm.runtime.tensor(a, devices.device(target)) for a in [*arrays, expected * 0 - 1]]
    function(*arguments)
    assert_same(arguments[-1].numpy(), expected)


@given(
    st.lists(st.integers(1, 6), min_size=0, max_size=6),
    st.integers(0, 40),
    st.sampled_from(["bool", "uint8", "int16", "int64", "uint64", "float16", "float32", "float64"]),
    st.sampled_from(["int32", "int64"]),
    st.booleans(),
    st.sampled_from(["graph", "debug"]),
)
def test_matches_assignment_in_order(shape, count, dtype, index_dtype, one_value, kind):
    random = np.random.default_rng(count)
    indices = (random.random((count, len(shape))) * shape).astype(index_dtype)
    values, default = (
        np.asarray(random.integers(0, 3, () if one_value else count), dtype),
        np.ones((), dtype),
    )
    params = [variable_for(array, f"x{i}") for i, array in enumerate((indices, values, default))]
    run = compiled(params, relay.sparse_to_dense(params[0], shape, *params[1:]), kind=kind)
    assert_same(run(indices, values, default), reference(indices, shape, values, default))


@pytest.fixture(scope="module")
def open_ended(target):
    """The entry count and the output shape both arrive at run time."""
    params = [
        relay.var("indices", shape=[None, 2], dtype="int64"),
        relay.var("shape", shape=[2], dtype="int64"),
        relay.var("values", shape=[None]),
    ]
    dense = relay.sparse_to_dense(*params, default_value=-1)
    return compiled(params, [dense, relay.max(relay.add(dense, 1), axis=1)], target)


@pytest.mark.parametrize(
    ("shape", "count"), [((3, 4), 0), ((0, 4), 0), ((5, 1), 9), ((900, 700), 50_000)]
)
def test_last_duplicate_wins_at_any_size(target, open_ended, shape, count):
    devices.skip_if_too_slow(target, shape)
    random = np.random.default_rng(0)
    indices = (random.random((count, 2)) ** 4 * shape).astype(np.int64)
    values = random.random(count, np.float32)
    expected = reference(indices, shape, values, -1)
    dense, peaks = open_ended(indices, shape, values)
    assert_same(dense, expected)
    assert_same(peaks, (expected + 1).max(axis=1))


@pytest.mark.parametrize("shape", [(3, 4), (900, 700)])
@pytest.mark.parametrize("bad", [(-1, 0), (1, -1), (0, 700), (900, 0), (1 << 32, 0)])
def test_bad_index_raises_and_the_module_still_works(target, open_ended, shape, bad):
    devices.skip_if_too_slow(target, shape)
    values = np.float32([1, 2])
    with pytest.raises(IndexError, match="sparse_indices"):
        open_ended([(0, 0), bad], shape, values)
    assert open_ended([(0, 0), (2, 3)], shape, values)[0][2, 3] == 2


@pytest.mark.parametrize(
    ("shape", "cause"), [((-1, 4), "negative"), ((1 << 40, 1 << 40), "2\\^48")]
)
def test_impossible_run_time_shape(open_ended, shape, cause):
    with pytest.raises(ValueError, match=f"output_shape.*{cause}"):
        open_ended([(0, 0)], shape, np.float32([1]))


def test_run_time_lengths_must_agree(open_ended):
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        open_ended([(0, 0), (1, 1)], (3, 4), np.float32([1]))


def test_output_past_two_to_the_31():
    indices = relay.var("indices", shape=[2, 2], dtype="int32")
    dense = relay.sparse_to_dense(indices, [65_537, 32_768], relay.const([7, 9], "uint8"))
    module = relay.graph_executor.GraphModule(
        relay.build(relay.Function([indices], dense))["default"](tvm.cpu())
    )
    module.run(indices=np.int32([[0, 1], [65_536, 32_767]]))
    result = np.from_dlpack(module.get_output(0))
    assert (result[0, 1], result[-1, -1], np.count_nonzero(result)) == (7, 9, 2)


@pytest.mark.parametrize(
    ("changes", "error", "names"),
    [
        ({"indices": ([3], "float32")}, TypeError, "sparse_indices"),
        ({"indices": ([3, 1, 1], "int32")}, ValueError, "sparse_indices"),
        ({"indices": ([3, 2], "int32")}, ValueError, "output_shape"),
        ({"values": ([3, 1], "float32")}, ValueError, "sparse_values"),
        ({"values": ([4], "float32")}, ValueError, "sparse_values"),
        ({"default": ([1], "float32")}, ValueError, "default_value"),
        ({"default": ([], "int32")}, TypeError, "default_value"),
    ],
)
def test_type_relation_names_the_argument(changes, error, names):
    types = {
        "indices": ([3], "int32"),
        "values": ([3], "float32"),
        "default": ([], "float32"),
    } | changes
    indices, values, default = (relay.var(name, shape=s, dtype=d) for name, (s, d) in types.items())
    with pytest.raises(error, match=names):
        relay.sparse_to_dense(indices, [5], values, default)


def test_pickles_and_compiles_with_plain_tvm():
    indices = relay.var("indices", shape=[None], dtype="int32")
    body = relay.argmax(relay.sparse_to_dense(indices, [6], relay.const(2.0)))
    mod = pickle.loads(pickle.dumps(as_module(relay.Function([indices], body))))
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    assert main(tvm.runtime.tensor(np.int32([4, 3]))).numpy() == 3
