from xml.etree import ElementTree

import numpy as np
import pytest
from tvm import relax

from relay_sparse import testing
from relay_sparse.driver import build as builder
from tests import tflite_samples as samples


def test_a_right_model_passes_with_inputs_of_an_open_shape():
    x = np.tile(samples.X, (3, 1)).astype("float64")
    [result] = testing.check(samples.layers(), {"x": x}).results
    assert result.status == "passed"
    [output] = result.outputs
    assert output.name == samples.OUTPUT
    assert output.allowed == pytest.approx(1e-4 * np.abs(samples.expected(x)).max())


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
