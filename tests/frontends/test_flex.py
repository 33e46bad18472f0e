"""Models from the real converter that hold Flex operators, against TensorFlow's own answers."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.frontends import OperatorConverter, describe

tf = pytest.importorskip("tensorflow")
raw = tf.raw_ops

WIDTH = 23
TABLE = np.random.default_rng(0).normal(size=(WIDTH, 5)).astype("float32")


def request(seed, batch, count):
    rng = np.random.default_rng(seed)
    count *= batch > 0
    rows = np.sort(np.int64(rng.random(count) ** 2 * batch))
    ids = rng.integers(0, WIDTH, count)
    return {
        "indices": np.stack([rows, ids], 1),
        "shuffled": rng.permutation(np.stack([rows, ids], 1)),
        "ids": ids,
        "values": rng.normal(size=count).astype("float32"),
        "shape": np.array([batch, WIDTH]),
        "splits": np.searchsorted(rows, np.arange(batch + 1)),
        "padded": rng.integers(0, WIDTH + 3, (batch, 4)),
    }


def segments(indices, ids, shape):
    rows = indices[:, 0]
    reducers = tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n
    return [
        reduce(TABLE, ids, rows, num_segments=n) for reduce in reducers for n in (None, shape[0])
    ]


def lookups(indices, ids, shape):
    sparse = tf.SparseTensor(indices, ids, shape)
    pruned = sparse.with_values(ids - 5)
    return [
        tf.nn.embedding_lookup_sparse(TABLE, sparse, None, combiner="sqrtn"),
        tf.nn.safe_embedding_lookup_sparse(TABLE, pruned, combiner="mean"),
    ]


def sparse_tensors(shuffled, values, shape):
    sparse = tf.SparseTensor(shuffled, values, shape)
    operands = {
        "a_indices": tf.reverse(shuffled, [1]),
        "a_values": values,
        "a_shape": tf.reverse(shape, [0]),
    }
    ordered = tf.sparse.reorder(sparse.with_values(tf.cast(shuffled[:, 1], tf.float32)))
    return [
        tf.sparse.sparse_dense_matmul(sparse, TABLE),
        raw.SparseTensorDenseMatMul(**operands, b=TABLE.T, adjoint_a=True, adjoint_b=True),
        ordered.indices,
        ordered.values,
        *raw.SparseReshape(input_indices=shuffled, input_shape=shape, new_shape=[WIDTH, 1, -1]),
        *raw.SparseFillEmptyRows(
            indices=shuffled, values=values, dense_shape=shape, default_value=7.0
        ),
        tf.sparse.to_dense(sparse.with_values(values > 0), validate_indices=False),
    ]


def counts(indices, ids, values, shape, splits, padded):
    size, none = tf.constant(WIDTH - 2, tf.int64), tf.zeros([0])
    hot = tf.math.bincount(
        tf.cast(padded, tf.int32), None, WIDTH, WIDTH, tf.float32, None, -1, True
    )
    return [
        hot @ TABLE,
        raw.Bincount(arr=tf.cast(ids, tf.int32), size=WIDTH - 2, weights=values),
        raw.DenseBincount(input=padded, size=size, weights=none),
        raw.SparseBincount(
            indices=indices, values=ids, dense_shape=shape, size=size, weights=values
        ),
        raw.RaggedBincount(splits=splits, values=ids, size=size, weights=none, binary_output=True),
    ]


def ragged(indices, ids, shape, splits):
    rows = tf.gather(TABLE, ids)
    by_splits = tf.RaggedTensor.from_row_splits(rows, splits, validate=False)
    by_ids = tf.RaggedTensor.from_value_rowids(ids, indices[:, 0], shape[0], validate=False)
    nested = tf.RaggedTensor.from_row_splits(by_ids, tf.stack([0, 0, shape[0]]), validate=False)
    return [
        by_splits.to_tensor(TABLE[0]),
        by_splits.to_tensor(shape=[3, 2, 5]),
        by_ids.to_tensor(-1),
        nested.to_tensor(),
        tf.reduce_mean(by_splits, 1),
    ]


@functools.cache
def table():
    keys = np.arange(3, WIDTH, 2)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys**2), -1)


def tables(padded):
    return [table().lookup(padded), table().size() + tf.size(padded, tf.int64)]


FUNCTIONS = [segments, lookups, sparse_tensors, counts, ragged, tables]


def parameters(function):
    return function.__code__.co_varnames[: function.__code__.co_argcount]


@functools.cache
def converted(function):
    from models.generate import convert

    example = request(0, 2, 2)
    shapes = {
        name: [2] if name == "shape" else [None, *example[name].shape[1:]]
        for name in parameters(function)
    }
    specs = [tf.TensorSpec(shape, example[name].dtype, name) for name, shape in shapes.items()]
    operators = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    content = convert(
        lambda *arrays: {f"y{n}": y for n, y in enumerate(function(*arrays))},
        specs,
        [table()] * (function is tables),
        target_spec=tf.lite.TargetSpec(operators),
    )
    return content, relay.compile(content, shape_dict=shapes, cache=False)


def run(function, arrays):
    return converted(function)[1](**{name: arrays[name] for name in parameters(function)})


def assert_matches(function, arrays):
    outputs = run(function, arrays)
    for n, expected in enumerate(function(*(tf.constant(arrays[x]) for x in parameters(function)))):
        actual = np.asarray(outputs[f"y{n}"])
        assert (actual.shape, actual.dtype) == (expected.shape, expected.numpy().dtype), n
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=f"output {n}")


@pytest.mark.parametrize("function", FUNCTIONS)
@settings(max_examples=10, deadline=None)
@given(batch=st.integers(1, 7), count=st.integers(0, 40))
def test_any_request_gives_tensorflow_s_answer(function, batch, count):
    assert_matches(function, request(count, batch, count))


@pytest.mark.parametrize("function", [segments, sparse_tensors, counts, ragged, tables])
def test_an_empty_request(function):
    assert_matches(function, request(0, 0, 0))


def test_every_flex_operator_is_run():
    tested = {opcode for f in FUNCTIONS for opcode in describe(converted(f)[0]).opcodes}
    accepted = {opcode for opcode in OperatorConverter.converters if opcode.startswith("Flex")}
    assert accepted - tested == set()


@pytest.mark.parametrize(
    ("function", "key", "at", "value", "message"),
    [
        (segments, "ids", 3, WIDTH, "out of range"),
        (segments, "indices", 0, 3, "sorted|outside"),
        (segments, "indices", 0, -1, "outside"),
        (sparse_tensors, "shuffled", 2, 4, "outside"),
        (counts, "padded", 1, -1, "negative"),
        (counts, "splits", 1, 99, "row splits"),
        (ragged, "splits", 2, 0, "row splits|sizes"),
    ],
)
def test_a_malformed_tensor_raises(function, key, at, value, message):
    arrays = request(0, 4, 30)
    arrays[key][at] = value
    with pytest.raises(IndexError, match=message):
        run(function, arrays)
    assert_matches(function, request(0, 4, 30))


def test_the_long_ways_round_are_left_out():
    for function, opcode in ((lookups, "unique"), (ragged, "where"), (counts, "max")):
        names = [kernel.name for kernel in converted(function)[1].library.kernels]
        assert "bag_rows" in names and not any(f"tflite_{opcode}" in name for name in names)


@pytest.mark.parametrize("function", [lookups, tables])
def test_check_asks_tensorflow(function):
    arrays = request(0, 4, 30)
    inputs = {name: arrays[name] for name in parameters(function)}
    relay.testing.assert_matches_litert(converted(function)[0], inputs)


def test_other_flex_operators_and_damaged_nodes_are_refused():
    for opcode, error in (
        ("FlexSparseSoftmax", relay.UnsupportedOperatorError),
        ("FlexHashTableV2", relay.InvalidModelError),
    ):
        b = ModelBuilder()
        b.op(opcode, out="resource", custom=b"\xff\x00\x07")
        with pytest.raises(error, match=opcode):
            relay.frontend.from_tflite(b.build(b.op("NEG", b.input([1]))))
