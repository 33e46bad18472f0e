"""Models as they are saved, and the ways to ask for them."""

import io
import zipfile

import numpy as np
import pytest
import tflite
import tvm
from ai_edge_litert import schema_py_generated as schema
from tvm.relax.frontend.tflite import from_tflite as tvm_from_tflite

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.frontends import table
from tests.conformance.scenarios import make

X = np.arange(6, dtype="float32").reshape(2, 3)


def _plus_constant():
    b = ModelBuilder()
    x = b.input([2, 3], name="x")
    return b, b.op("ADD", x, X + 10, fused_activation_function=0)


def _run(content, *inputs, **options):
    return list(relay.compile(content, cache=False, **options)(*inputs).values())


def test_each_signature_is_an_entry_point():
    b = ModelBuilder()
    for key, opcode in (("negate", "NEG"), ("square", "SQUARE")):
        graph = b if key == "negate" else b.subgraph()
        x = graph.input([2, 3])
        y = graph.op(opcode, x)
        graph.output(y)
        graph.signature(key, {"value": x}, {"result": y})
    content = b.build()
    np.testing.assert_array_equal(_run(content, X)[0], -X)
    model = relay.compile(content, cache=False, signature="square")
    np.testing.assert_array_equal(model(value=X)["result"], X * X)
    with pytest.raises(ValueError, match=r"no signature 'cube'.*\['negate', 'square'\]"):
        relay.frontend.from_tflite(content, signature="cube")


@pytest.mark.parametrize("batch", [5, None])
def test_a_new_batch_passes_through_a_reshape_written_for_the_old_one(batch):
    b = ModelBuilder()
    content = b.build(b.op("RESHAPE", b.input([1, 2, 3], name="x"), [1, 6]))
    x = np.arange(30, dtype="float32").reshape(5, 2, 3)
    (y,) = _run(content, x, shape_dict={"x": [batch, 2, 3]})
    np.testing.assert_array_equal(y, x.reshape(5, 6))


@pytest.mark.parametrize("name", ["", "same", 'größe/入力:0 "); \\ %s\n'])
def test_names_may_repeat_and_hold_anything(name):
    b = ModelBuilder()
    first, _unused, second = (b.input([2, 3], name=name) for _ in range(3))
    y = b.op("SUB", first, second, out=b.tensor(name=name), fused_activation_function=0)
    outputs = _run(b.build(y, first, y, b.constant(X)), X * 3, X * 7, X)
    np.testing.assert_array_equal(outputs, [X * 2, X * 3, X * 2, X])


def test_appended_metadata_is_ignored():
    b, y = _plus_constant()
    file = io.BytesIO(b.build(y))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    np.testing.assert_array_equal(_run(file.getvalue(), X)[0], 2 * X + 10)


def test_buffers_may_follow_the_flatbuffer():
    b, y = _plus_constant()
    data = b.model.buffers[1].data.tobytes()
    b.model.buffers[1] = schema.BufferT(offset=4096, size=len(data))
    content = b.build(y).ljust(4096, b"\0") + data
    np.testing.assert_array_equal(_run(content, X)[0], 2 * X + 10)
    with pytest.raises(relay.InvalidModelError, match="truncated"):
        relay.frontend.from_tflite(content[:-1])


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_opcode_field_is_enough(field):
    b = ModelBuilder()
    y = b.op("NEG", b.input([2, 3]))
    setattr(b.model.operatorCodes[0], field, 0)
    np.testing.assert_array_equal(_run(b.build(y), X)[0], -X)


def test_a_path_and_a_parsed_model_import_like_bytes(tmp_path):
    b, y = _plus_constant()
    content = b.build(y)
    (tmp_path / "m.tflite").write_bytes(content)
    expected, _ = relay.frontend.from_tflite(content)
    for source in (tmp_path / "m.tflite", tflite.Model.GetRootAs(content, 0)):
        mod, params = relay.frontend.from_tflite(source)
        tvm.ir.assert_structural_equal(mod, expected)
        np.testing.assert_array_equal([array.numpy() for array in params.values()], [X + 10])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape_dict": {"y": [2, 3]}}, r"names 'y', but the inputs are \['x'\]"),
        ({"shape_dict": {"x": [2, -3]}}, "the dimension -3"),
        ({"shape_dict": {"x": [2, 4]}}, "do not broadcast"),
        ({"dtype_dict": {"x": "int8"}}, "take it as float32"),
    ],
)
def test_wrong_settings_are_explained(options, message):
    b, y = _plus_constant()
    with pytest.raises(ValueError, match=message):
        relay.frontend.from_tflite(b.build(y), **options)


@pytest.mark.parametrize("name", ["scatters", "loops"])
def test_the_converter_plugs_into_tvms_own_importer(name):
    case = make(name)
    model = tflite.Model.GetRootAs(case.build(), 0)
    mod = tvm_from_tflite(model, op_converter=relay.frontend.OperatorConverter)
    vm = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    outputs = vm["main"](*map(tvm.runtime.tensor, case.arrays))
    case.assert_same([output.numpy() for output in outputs], case.interpreter()(*case.arrays))


def test_a_user_adds_a_custom_operator(monkeypatch):
    b = ModelBuilder()
    content = b.build(b.op("Scale", b.input([2, 3]), custom={"factor": 2.5}))
    monkeypatch.setitem(table.CONVERTERS, "Scale", None)  # Removes it afterwards.

    @relay.frontend.register_operator("Scale")
    def scale(node, data):
        return relay.multiply(data.expr, relay.const(node.custom_options["factor"]))

    np.testing.assert_array_equal(_run(content, X)[0], X * 2.5)


def test_a_subclass_changes_an_opcode_for_one_import():
    class Positive(relay.frontend.OperatorConverter):
        converters = {**table.CONVERTERS, "NEG": lambda node, data: data.expr}  # noqa: RUF012

    b = ModelBuilder()
    content = b.build(b.op("NEG", b.input([2, 3])))
    np.testing.assert_array_equal(_run(content, X, op_converter=Positive)[0], X)
    np.testing.assert_array_equal(_run(content, X)[0], -X)


def test_variables_start_again_after_a_reset():
    case = make("variables")
    model = case.assert_matches(runs=2)
    model.reset_state()
    case.assert_same(model(*case.arrays).values(), case.interpreter()(*case.arrays))


def test_a_long_loop_needs_no_deep_stack():
    case = make("loops")
    case.arrays[1][...] = -200_000  # Where the second loop starts to count.
    assert case.compile()(*case.arrays)[3] == 5


def test_an_index_out_of_range_raises_and_leaves_the_model_usable():
    b = ModelBuilder()
    x = b.input([2, 3])
    picks = (
        b.op("GATHER", x, b.input([1], "int32"), axis=1),
        b.op("GATHER_ND", x, b.input([2], "int32")),
    )
    model = relay.compile(b.build(*picks), cache=False)
    for column, place in (([3], [0, 0]), ([-1], [0, 0]), ([0], [2, 0]), ([0], [0, -1])):
        with pytest.raises(IndexError, match="out of range"):
            model(X, column, place)
    assert model(X, [2], [1, 1])[1] == X[1, 1]
