"""Each spelling of a sparse feature becomes a bag, and still gives LiteRT's answer."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from models.builder import ModelBuilder, Sparse
from relay_sparse.frontends.reader import read_model
from relay_sparse.tools.conformance import litert
from relay_sparse.tools.inspection import layers
from tests import devices

WIDTH, UNITS, EXTRA, LENGTH = 61, 19, 3, 4


class Features(ModelBuilder):
    """Declares each part of a request as an input on first use."""

    def __init__(self):
        super().__init__()
        self.rng, self.inputs = np.random.default_rng(0), {}

    def __getitem__(self, name):
        if name not in self.inputs:
            example = request(0, 2, 2)[name]
            shape = example.shape if name == "shape" else [None, *example.shape[1:]]
            self.inputs[name] = self.input(shape, str(example.dtype), name=name)
        return self.inputs[name]

    def floats(self, *shape):
        return self.rng.normal(size=shape).astype("float32")

    def dense(self, values=None, default=0.0, shape=None):
        if shape is None:
            rows = self.op(
                "SLICE", self.op("SHAPE", self["extra"], out="int32", out_type=2), [0], [1]
            )
            shape = self.op("CONCATENATION", rows, [WIDTH], axis=0)
        values = values or self["values"]
        operands = self["indices"], shape, values, default
        return self.op("SPARSE_TO_DENSE", *operands, out=values.dtype)

    def product(self, x, width=WIDTH, is_8_bit=False, **options):
        weights = self.floats(UNITS, width)
        if is_8_bit:
            steps = np.int8(np.clip(weights * 40, -127, 127))
            weights = self.constant(steps, scale=self.rng.uniform(0.01, 0.03, UNITS))
            # XNNPACK needs the ranks.
            x.table.shape, options["out"] = [1, width], self.tensor([None, UNITS])
        return self.op("FULLY_CONNECTED", x, weights, self.floats(UNITS), **options)

    def one_hot(self, ids):
        return self.op("ONE_HOT", ids, WIDTH, 1.0, 0.0, out="float32", axis=-1)

    def rows(self, ids):
        return self.op("GATHER", self.floats(WIDTH, UNITS), ids)

    def joined(self):
        parts = self["extra"], self.dense(), self.op("MUL", self.dense(), 2.0)
        return self.op("CONCATENATION", *parts, axis=1)


def request(seed, batch, count, is_sorted=False):
    """Entries that often repeat, in any order, with some rows left empty."""
    rng = np.random.default_rng(seed)
    count *= batch > 0
    indices = np.int32(rng.random((count, 2)) ** 3 * [batch, WIDTH])
    if is_sorted:
        indices = np.unique(indices, axis=0)
    count = len(indices)
    return {
        "indices": indices,
        "ids": indices[:, 1].copy(),
        "values": rng.normal(size=count).astype("float32"),
        "counts": rng.integers(-3, 4, count, "int32"),
        "segments": indices[:, 0] - np.int32(rng.random(count) < 0.2),
        "runs": np.int32(np.cumsum([0, *rng.integers(0, 2, count)])[:count]),
        "shape": np.int32([batch, WIDTH]),
        "extra": rng.normal(size=(batch, EXTRA)).astype("float32"),
        "padded": np.int32(rng.random((batch, LENGTH)) ** 3 * WIDTH),
        "strays": rng.integers(-2, WIDTH + 9, (batch, LENGTH), "int32"),
        "mask": np.float32(rng.random((batch, LENGTH, 1)) < 0.6),
    }


def _weighted(b):
    distinct, places = b.op("UNIQUE", b["ids"], out=["int32", "int32"], idx_out_type=2)
    rows = b.op("GATHER", b.rows(distinct), places)
    weighed = b.op("MUL", rows, b.op("EXPAND_DIMS", b["values"], 1))
    return b.op("SEGMENT_SUM", weighed, b["runs"])


def _row_factors(b):
    return b.op("SLICE", b["extra"], [0, 0], [-1, 1])


def _pruned(b):
    weights = b.floats(UNITS, 2 * WIDTH + EXTRA)
    weights = b.constant(weights * (abs(weights) > 1), Sparse())
    return b.op("FULLY_CONNECTED", b.joined(), weights, b.floats(UNITS))


SPELLINGS = {
    "to_dense": lambda b: b.product(b.dense(), fused_activation_function=1),
    "default": lambda b: b.product(b.op("DIV", b.dense(default=-2.0), 4.0)),
    "shape_is_input": lambda b: b.product(b.dense(shape=b["shape"])),
    "cast": lambda b: b.product(b.op("CAST", b.dense(b["counts"], 0), out="float32")),
    "multi_hot": lambda b: b.product(
        b.op("CAST", b.dense(b.constant(np.int8(1)), np.int8(0)), out="float32")
    ),
    "column_factors": lambda b: b.product(b.op("MUL", b.floats(WIDTH), b.dense())),
    "row_factors": lambda b: b.product(b.op("MUL", b.dense(), _row_factors(b))),
    "reshape": lambda b: b.product(b.op("RESHAPE", b.dense(), [-1, 1, WIDTH])),
    "concat": lambda b: b.product(b.joined(), 2 * WIDTH + EXTRA),
    "8_bit": lambda b: b.product(b.dense(), is_8_bit=True, asymmetric_quantize_inputs=True),
    "8_bit_concat": lambda b: b.product(b.joined(), 2 * WIDTH + EXTRA, True),
    "pruned": _pruned,
    "one_hot": lambda b: b.product(b.one_hot(b["strays"]), keep_num_dims=True),
    "one_hot_sum": lambda b: b.product(b.op("SUM", b.one_hot(b["strays"]), [1]), is_8_bit=True),
    "one_hot_max": lambda b: b.product(b.op("REDUCE_MAX", b.one_hot(b["padded"]), [1])),
    "segments": lambda b: b.op("UNSORTED_SEGMENT_SUM", b.rows(b["ids"]), b["segments"], 9),
    "weighted": _weighted,
    "mean": lambda b: b.op("MEAN", b.rows(b["padded"]), [1], keep_dims=True),
}


@functools.cache
def built(name, target="llvm"):
    b = Features()
    content = b.build(SPELLINGS[name](b))
    shapes = {key: tensor.table.shapeSignature or [2] for key, tensor in b.inputs.items()}
    model = relay.compile(content, devices.target(target), shape_dict=shapes, cache=False)
    return content, model, list(b.inputs)


def assert_matches(name, arrays, target="llvm"):
    content, model, keys = built(name, target)
    inputs = [arrays[key] for key in keys]
    [[expected]] = litert.answers(content, read_model(content).signature(None), [inputs])
    np.testing.assert_allclose(model(*inputs)[0], expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_dense_tensor_is_built(name):
    rules = {row.rule for row in layers(built(name)[1].library)}
    assert "bag_rows" in rules and "dense_tensor" not in rules


@pytest.mark.parametrize("name", SPELLINGS)
@settings(max_examples=12, deadline=None)
@given(batch=st.integers(1, 9), count=st.integers(1, 200), is_sorted=st.booleans())
def test_any_request_gives_litert_s_answer(name, batch, count, is_sorted):
    assert_matches(name, request(count, batch, count, is_sorted))


@pytest.mark.parametrize("target", devices.GPU_NAMES)
@pytest.mark.parametrize("name", ["8_bit_concat", "row_factors", "segments", "mean"])
def test_on_a_gpu(name, target):
    for is_sorted in (False, True):
        assert_matches(name, request(1, 3, 12, is_sorted), target)


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_empty_request(name):
    _, model, keys = built(name)
    result = model(*map(request(0, 0, 0).get, keys))[0]
    assert result.shape[0] == (9 if name == "segments" else 0) and not result.any()


def test_rows_with_no_entries_get_the_bias():
    _, model, keys = built("shape_is_input")
    b = Features()
    b.floats(UNITS, WIDTH)
    np.testing.assert_array_equal(model(*map(request(0, 3, 0).get, keys))[0], [b.floats(UNITS)] * 3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *(("to_dense", "indices", bad) for bad in ([0, WIDTH], [0, -1], [4, 0], [-(2**31), 0])),
        ("8_bit_concat", "indices", [4, 0]),
        ("segments", "ids", WIDTH),
        ("segments", "segments", 9),
        ("weighted", "ids", -1),
        ("weighted", "runs", 7),
        ("mean", "padded", WIDTH),
    ],
)
def test_a_bad_index_raises_and_the_model_stays_usable(name, key, value):
    (_, model, keys), arrays = built(name), request(0, 4, 30)
    arrays[key][1] = value
    with pytest.raises(IndexError, match=r"ind|segment"):
        model(*map(arrays.get, keys))
    assert_matches(name, request(0, 4, 30))


def test_values_that_do_not_fit_the_indices_raise():
    (_, model, keys), arrays = built("to_dense"), request(0, 4, 30)
    with pytest.raises(IndexError, match="SPARSE_TO_DENSE"):
        model(*map((arrays | {"values": arrays["values"][1:]}).get, keys))


def test_an_absent_weight_is_never_multiplied():
    arrays = request(0, 4, 30)
    arrays["values"][-1] = arrays["extra"][3, 0] = np.nan
    _, model, keys = built("pruned")
    is_spoilt = np.isnan(model(*map(arrays.get, keys))[0])
    assert is_spoilt.any() and not is_spoilt.all(axis=1).any()


def test_no_segments_at_all():
    b = Features()
    rows = b.rows(b.input([1], "int32"))
    content = b.build(b.op("UNSORTED_SEGMENT_SUM", rows, b.input([1], "int32"), 0))
    assert relay.compile(content, cache=False)([3], [-1])[0].shape == (0, UNITS)


def test_a_masked_sum_and_a_count_of_ids():
    b = Features()
    ids, mask = b.input([5, LENGTH], "int32"), b.input([5, LENGTH, 1])
    table = b.floats(WIDTH, UNITS)
    masked = b.op("SUM", b.op("MUL", b.op("GATHER", table, ids), mask), [1])
    model = relay.compile(b.build(masked, b.op("SUM", b.one_hot(ids), [1])), cache=False)
    arrays = request(0, 5, 0)
    sums, counts = model(arrays["padded"], arrays["mask"]).values()
    np.testing.assert_allclose(sums, (table[arrays["padded"]] * arrays["mask"]).sum(1), atol=1e-5)
    np.testing.assert_array_equal(counts, np.eye(WIDTH)[arrays["padded"]].sum(1))
    assert {row.rule for row in layers(model.library)} == {"bag_rows", "dense_tensor"}


@pytest.mark.parametrize(
    ("reason", "spelling"),
    [
        ("it is an output", lambda b: b.dense()),
        ("read by tanh", lambda b: b.product(b.op("TANH", b.op("MUL", b.dense(), 2.0)))),
        ("not a finite constant", lambda b: b.product(b.dense(default=np.float32("inf")))),
        ("quantises it", lambda b: b.product(b.dense(default=1.0), is_8_bit=True)),
    ],
)
def test_inspect_says_why_a_dense_tensor_is_built(reason, spelling):
    b = Features()
    content = b.build(spelling(b))
    shapes = {key: tensor.table.shapeSignature for key, tensor in b.inputs.items()}
    rows = layers(relay.compile(content, shape_dict=shapes, cache=False).library)
    [row] = [row for row in rows if row.method == "built dense"]
    assert "SPARSE_TO_DENSE" in row.operator and reason in row.reason
