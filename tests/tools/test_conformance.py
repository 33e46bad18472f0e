import functools
from xml.etree import ElementTree

import numpy as np
import pytest
from tvm import relax

import relay_sparse as relay
from models import fetch
from models.builder import ModelBuilder
from relay_sparse import testing
from relay_sparse.driver import build as builder
from relay_sparse.frontend import OperatorConverter
from relay_sparse.frontends.table import CONVERTERS
from relay_sparse.runtime.native import Instance
from relay_sparse.runtime.runners import NativeRunner
from tests import streaming_samples
from tests import tflite_samples as samples


def converter(**replacements):
    table = {**OperatorConverter.converters, **replacements}
    return type("Faulty", (OperatorConverter,), {"converters": table})


def test_a_right_model_passes_with_inputs_of_an_open_shape():
    x = np.tile(samples.X, (3, 1)).astype("float64")
    [result] = testing.check(samples.layers(), {"x": x}).results
    assert result.status == "passed"
    [output] = result.outputs
    assert output.name == samples.OUTPUT
    assert output.allowed == pytest.approx(1e-4 * np.abs(samples.expected(x)).max())


def test_every_signature_is_checked_and_so_are_the_variables_that_they_share(monkeypatch):
    class WrongSquare(samples.WrongAbs):
        converters = CONVERTERS | {"SQUARE": samples.WrongAbs.converters["ABS"]}

    [result] = testing.check(samples.two_signatures(), op_converter=WrongSquare).results
    assert result.status == "mismatch"
    assert "signatures: first: passed, second: mismatch" in result.notes
    model = streaming_samples.accumulator()
    testing.assert_matches_litert(model)
    monkeypatch.setattr(
        NativeRunner,
        "sibling",
        lambda self, entry: NativeRunner(Instance(self._call.instance.code), entry, 1),
    )
    [result] = testing.check(model).results
    assert "signatures: look: passed, all in turn: mismatch" in result.notes


def test_the_signature_picks_the_subgraph_on_both_sides():
    options = {"inputs": [[-1.0, 3.0]], "op_converter": samples.WrongAbs}
    testing.assert_matches_litert(samples.two_signatures(), signature="second", **options)
    with pytest.raises(AssertionError, match=r"at \[0\] got -2.0, LiteRT has 1.0"):
        testing.assert_matches_litert(samples.two_signatures(), signature="first", **options)


def test_a_fault_planted_in_one_layer_is_found():
    report = testing.check(samples.layers(), op_converter=samples.WrongAbs)
    assert not report
    found = report.results[0].divergence
    assert (found.tensor_name, found.opcode, found.operator_index) == (samples.ABSOLUTE, "ABS", 1)
    assert found.fused is None
    assert "\x1b" not in str(report)
    suite = ElementTree.fromstring(report.junit_xml()).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("1", "1", "0")
    assert "<abs>&" in suite.find("testcase/failure").get("message")


def test_a_fault_that_only_fusion_shows_is_found(monkeypatch):
    compile_module = builder.compile_module

    @relax.expr_functor.mutator
    class Sabotage(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return relax.op.sin(call.args[0]) if call.op.name == "relax.abs" else call

    def faulty(mod, *arguments, **options):
        if len(getattr(mod["main"].ret_ty, "fields", ())) < 3:
            mod["main"] = Sabotage().visit_expr(mod["main"])
        return compile_module(mod, *arguments, **options)

    monkeypatch.setattr(builder, "compile_module", faulty)
    found = testing.check(samples.layers()).results[0].divergence
    assert found.opcode == "NEG"
    assert "ABS#1 NEG#2" in found.fused


def test_a_folder_carries_on_after_a_crash_and_uses_each_models_inputs(tmp_path):
    (tmp_path / "a.tflite").write_bytes(samples.layers())
    (tmp_path / "._a.tflite").write_bytes(b"left by macOS")
    (tmp_path / "deeper").mkdir()
    (tmp_path / "deeper/b.tflite").write_bytes(samples.scatter())
    np.savez(tmp_path / "deeper/b.npz", [0, 4])
    crashed, bad_index = testing.check(tmp_path, op_converter=samples.FatalAbs).results
    assert (crashed.status, crashed.error) == ("error", "the process crashed (Killed)")
    assert bad_index.error.startswith("IndexError")


def test_nothing_to_check_is_not_a_pass(tmp_path):
    with pytest.raises(ValueError, match=r"has no \.tflite files"):
        testing.check(tmp_path)
    with pytest.raises(FileNotFoundError):
        testing.check(tmp_path / "absent.tflite")
    with pytest.raises(AssertionError, match="Mystery"):
        testing.assert_matches_litert(samples.unsupported())


def test_open_dimensions_are_built_open():
    def wrong_if_open(node, x):
        return relax.op.abs(x.expr) if isinstance(x.shape[0], int) else relax.op.negative(x.expr)

    options = {"inputs": [samples.X], "op_converter": converter(ABS=wrong_if_open)}
    assert testing.check(samples.layers(), shape_dict={0: [1, 64]}, **options)
    assert not testing.check(samples.layers(), **options)


def test_blank_outputs_prove_nothing():
    def rectified(offset):
        b = ModelBuilder()
        return b.build(b.op("RELU", b.op("ADD", b.input([8]), np.float32([offset]))))

    [blank] = testing.check(rectified(-1e6)).results
    assert blank.status == "error"
    assert "proves nothing" in blank.error
    [shy] = testing.check(rectified(-2)).results
    assert shy.status == "passed"
    assert "other ranges" in str(shy)
    zero = converter(RELU=lambda node, x: relax.op.subtract(x.expr, x.expr))
    assert testing.check(rectified(-2), op_converter=zero).results[0].status == "mismatch"


def dynamic_range(layers, gain=1.0, width=96):
    """Products that quantise their float inputs, each followed by SIN."""
    rng, b = np.random.default_rng(0), ModelBuilder()
    x = b.input([256, width])
    for _ in range(layers):
        values = rng.integers(-127, 128, (width, width)).astype("int8")
        weights = b.constant(values, scale=gain / 73 / np.sqrt(width))
        options = {"out": b.tensor([256, width]), "asymmetric_quantize_inputs": True}
        x = b.op("FULLY_CONNECTED", x, weights, None, **options)
        x = b.op("SIN", x, out=b.tensor([256, width]))
    return b.build(x)


def scaled(opcode, factor):
    """A converter for `opcode` whose float result is multiplied by `factor`."""
    right = OperatorConverter.converters[opcode]

    @functools.wraps(right)
    def wrong(node, *operands):
        return relay.multiply(node.graph.expr(right(node, *operands)), relay.const(factor))

    return converter(**{opcode: wrong})


def test_flipped_steps_do_not_condemn_a_right_dynamic_range_model():
    [result] = testing.check(dynamic_range(4), op_converter=scaled("SIN", 1 + 5e-7)).results
    assert result.status == "passed", result
    assert "rounding flips" in str(result)


@pytest.mark.parametrize("opcode", ["FULLY_CONNECTED", "SIN"])
def test_flipped_steps_do_not_excuse_a_slightly_wrong_operator(opcode):
    [result] = testing.check(dynamic_range(4), op_converter=scaled(opcode, 1.0005)).results
    assert (result.status, result.divergence.opcode) == ("mismatch", opcode)


def test_noise_never_raises_the_allowance_past_its_ceiling():
    chaotic = dynamic_range(8, gain=4)
    [result] = testing.check(chaotic, op_converter=scaled("SIN", 1 + 5e-7)).results
    assert result.status == "mismatch"
    assert result.outputs[0].allowed <= 0.1
    assert "magnifies rounding" in str(result)


def test_a_fault_of_the_fused_dynamic_range_model_is_found():
    right, wrong = (scaled("SIN", factor).converters["SIN"] for factor in (1.0, 1.05))

    def only_when_whole(node, x):
        return (wrong if len(node.graph.model.subgraphs[0].inputs) == 1 else right)(node, x)

    assert not testing.check(dynamic_range(2), op_converter=converter(SIN=only_when_whole))


def integer_model():
    """Requantises twice, by factors at which all of LiteRT's kernels agree."""
    b = ModelBuilder()
    x = b.input([400], "int8", scale=0.125)
    fine = b.op("QUANTIZE", x, out=b.tensor([400], "int8", scale=0.0625))
    return b.build(b.op("QUANTIZE", fine, out=b.tensor([400], "int8", scale=0.0625, zero_point=3)))


def requantizer(operator, change):
    def convert(node, x):
        right = node.graph.expr(OperatorConverter.converters["QUANTIZE"](node, x))
        step = relax.const(change(node).astype("int8"))
        return relax.op.bitwise_xor(right, step) if node.operator.index == operator else right

    return converter(QUANTIZE=convert)


def test_an_integer_operator_may_flip_only_a_few_values_by_one_step():
    def status(change):
        wrong = requantizer(0, lambda node: change)
        return testing.check(integer_model(), op_converter=wrong).results[0].status

    places = np.arange(400)
    assert status(places == 0) == "passed"
    assert status(2 * (places == 0)) == "mismatch"
    assert status(places % 10 == 0) == "mismatch"


def test_fusing_integer_operators_may_not_change_one_step():
    def change(node):
        return (np.arange(400) == 0) & (len(node.graph.model.subgraphs[0].inputs) == 1)

    assert not testing.check(integer_model(), op_converter=requantizer(1, change))


def test_a_real_pruned_model():
    path = fetch.DOWNLOADS / "face_detection_full_range_sparse.tflite"
    if not path.is_file():
        pytest.skip("`make models` has not been run")
    testing.assert_matches_litert(path)
