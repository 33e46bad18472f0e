import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tflite import TensorType

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse import graph_executor
from tests.conformance.scenarios import make

STRING, INT64 = TensorType.STRING, TensorType.INT64


@pytest.fixture(scope="module")
def content():
    """Words in; out come those with two more, reversed, and which of them equal the first."""
    b = ModelBuilder()
    words = b.input([None], "string", name="words")
    joined = b.op("REVERSE_V2", b.op("CONCATENATION", words, [b"x", b"the end"], axis=0), [0])
    return b.build(joined, b.op("EQUAL", words, b.op("GATHER", words, 0), out="bool"))


@pytest.fixture(scope="module")
def model(content):
    return relay.compile(content, shape_dict={0: [None]}, cache=False)


@settings(max_examples=60)
@given(st.lists(st.binary(max_size=9) | st.sampled_from([b"", b"\0", b"\1", b"\1\0"]), min_size=1))
def test_any_bytes_pass_through(model, words):
    joined, same = model(np.array(words, object)).values()
    assert joined.dtype == object and joined.tolist() == [b"the end", b"x", *words[::-1]]
    assert same.tolist() == [word == words[0] for word in words]


@pytest.mark.parametrize(
    "words",
    [
        ["é", "b"],
        np.array(["é", "b"]),
        np.array(["é", "b"], "T"),
        np.array(["é", b"b"], object),
        np.array(["é".encode(), b"a", b"b"])[::2],
    ],
)
def test_every_kind_of_array_is_taken(model, words):
    assert model(words)[0].tolist()[2:] == [b"b", "é".encode()]


@pytest.mark.parametrize(
    ("words", "error"), [([1, 2], TypeError), (np.ones(2), TypeError), ([["a"]], ValueError)]
)
def test_anything_else_is_refused(model, words, error):
    with pytest.raises(error, match=r"'words' must be string\["):
        model(words)


def test_the_graph_executor_and_an_export(content, tmp_path):
    mod, params = relay.frontend.from_tflite(content, shape_dict={0: [2]})
    relay.build(mod, params=params).export_library(tmp_path / "model.so")
    module = graph_executor.GraphModule(
        relay.load_module(tmp_path / "model.so")["default"](tvm.cpu())
    )
    for words in ([b"a", b"b"], [b"a far longer one", b""]):
        module.set_input("words", words)
        module.run()
        assert module.get_output(0).numpy().tolist()[2:] == words[::-1]


def test_check_compares_strings_and_a_table_is_no_state():
    case = make("hash_tables")
    relay.testing.assert_matches_litert(case.build(), case.arrays)
    assert not case.compile().library.manifest.states


@pytest.mark.parametrize("keys", [[], [b"a"]])
def test_a_tiny_table(keys):
    b = ModelBuilder()
    table = b.op("HASHTABLE", out="resource", key_dtype=STRING, value_dtype=INT64)
    b.op("HASHTABLE_IMPORT", table, np.array(keys, object), np.full(len(keys), 5), out=[])
    found = b.op("HASHTABLE_FIND", table, b.input([2], "string"), np.array(-1), out="int64")
    model = relay.compile(b.build(found), cache=False)
    assert model(["a", ""])[0].tolist() == [5 if keys else -1, -1]


def test_strings_grow_in_a_loop():
    b = ModelBuilder()
    test, step = b.subgraph(), b.subgraph()
    size = test.op("SHAPE", test.input([None], "string"), out="int32")
    test.output(test.op("LESS", size, [3], out="bool"))
    step.output(step.op("CONCATENATION", step.input([None], "string"), [b"one more"], axis=0))
    options = {"cond_subgraph_index": test.index, "body_subgraph_index": step.index}
    model = relay.compile(b.build(b.op("WHILE", b.input([1], "string"), **options)), cache=False)
    assert model(["a"])[0].tolist() == [b"a", b"one more", b"one more"]


def test_what_cannot_be_done_is_refused():
    b = ModelBuilder()
    with pytest.raises(relay.UnsupportedOperatorError, match="string tensors"):
        relay.frontend.from_tflite(b.build(b.op("NEG", b.input([2], "string"))))
    b = ModelBuilder()
    keys, table = b.input([2], "int64"), b.op("HASHTABLE", out="resource")
    b.op("HASHTABLE_IMPORT", table, keys, [b"a", b"b"], out=[])
    with pytest.raises(relay.UnsupportedOperatorError, match="filled at run time"):
        relay.frontend.from_tflite(b.build(keys))


@pytest.mark.parametrize(("word", "value"), [(0, 3), (1, -4), (2, 99), (3, 2**31 - 1)])
def test_a_damaged_string_buffer_is_refused(word, value):
    b = ModelBuilder()
    words = b.constant([b"ab", b"cd"])
    buffer = b.model.buffers[words.table.buffer]
    buffer.data = buffer.data.copy()
    buffer.data.view("int32")[word] = value
    with pytest.raises(relay.InvalidModelError, match="strings"):
        relay.frontend.from_tflite(b.build(b.op("GATHER", words, b.input([1], "int32"))))


def test_bytes_arrays_of_one_layout_are_each_encoded(model):
    for words in ([b"abc", b"abc"], [b"a", b""], [b"", b"b\0c"], [b"one", b"two", b"one"]):
        for _ in range(2):
            assert model(np.array(words, "S3"))[0].tolist()[2:] == words[::-1]
        assert model(["text", "between"])[1].tolist() == [True, False]
        assert model(np.array(words[::-1], "S3"))[0].tolist()[2:] == words
        assert model(np.array(words, "S3"))[0].tolist()[2:] == words[::-1]
