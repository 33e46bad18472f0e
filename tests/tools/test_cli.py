import csv
import importlib.machinery
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose

import relay_sparse as relay
from relay_sparse.tools import cli
from relay_sparse.tools.cli.options import parse_shapes
from tests import streaming_samples
from tests import tflite_samples as samples
from tests.tflite_samples import X


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("layers", "scatter", "two_signatures", "unsupported"):
        Path(f"{name}.tflite").write_bytes(getattr(samples, name)())
    np.save("x.npy", np.asfortranarray(X, "float64"))


@pytest.fixture
def command(capfd):
    def call(line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.main([*line.split(), *more])
        printed = capfd.readouterr()
        assert stop.value.code == status, printed
        return printed

    return call


def assert_holds_the_answer(path, x=X):
    assert_allclose(np.load(path)[samples.OUTPUT], samples.expected(x), atol=1e-5)


@pytest.mark.parametrize("verb", ["run", "compile", "inspect", "check", "bench", "profile"])
def test_help_lists_the_shared_options(command, verb):
    words = set(command(verb, "--help").out.split())
    assert {"--json", "--target", "--input-shapes", "--signature", "--threads"} <= words


def test_run(command):
    printed = command("run layers.tflite -i x.npy -o out.npz").out
    assert_holds_the_answer("out.npz")
    assert samples.OUTPUT in printed
    assert f"{samples.expected(X).min():.4g}" in printed


def test_run_with_random_inputs_follows_the_seed(command):
    def result(seed):
        line = "run two_signatures.tflite --signature second --threads 1 --json --seed"
        return json.loads(command(line, seed).out)

    assert result("1")["outputs"] == result("1")["outputs"] != result("2")["outputs"]
    assert (result("1")["outputs"][0]["name"], result("1")["threads"]) == ("second_y", 1)


def test_compile_then_run_and_inspect_the_library(command):
    command("compile layers.tflite --input-shapes", f"{samples.INPUT}:[?, 64]")
    assert importlib.machinery.PathFinder.find_spec("layers", [os.getcwd()]) is None
    np.savez("batch.npz", x=np.tile(X, (2, 1)))
    command("run layers.tvm.so -i batch.npz -o out.npz")
    assert_holds_the_answer("out.npz", np.tile(X, (2, 1)))
    assert "float32[?, 64]" in command("inspect layers.tvm.so").out
    assert "already compiled" in command("run layers.tvm.so --carry y=x", status=2).err
    assert "needs the .tflite" in command("profile layers.tvm.so", status=2).err


def test_run_over_a_folder(command):
    Path("in").mkdir()
    np.save("in/a.npy", X)
    np.save("in/b.npy", X[0])
    np.savez("in/c.npz", 2 * X)
    printed = command("run layers.tflite -i in -o out", status=1)
    assert "Ran 2 of 3" in printed.out
    assert "in/b.npy: input 'serving/x:0' must be float32[1, 64], got float32[64]" in printed.err
    assert_holds_the_answer("out/a.npz")
    assert_holds_the_answer("out/c.npz", 2 * X)


def test_a_cached_run_imports_neither_the_importer_nor_the_passes(command, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    command("run layers.tflite")
    line = [sys.executable, "-X", "importtime", "-m", "relay_sparse", "run", "layers.tflite"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(line, env=environment, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and "tvm" not in imported
    assert not imported & {"relay_sparse.frontends", "relay_sparse.passes", "scipy", "tflite"}
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())


def test_inspect(command):
    found = json.loads(command("inspect layers.tflite --json").out)
    assert found["summary"]["signatures"][0]["inputs"][0]["alias"] == "x"
    [layer] = found["layers"]
    assert layer["operator"] == "FULLY_CONNECTED#0"
    assert layer["density"] == pytest.approx(np.mean(samples.WEIGHTS != 0))
    printed = command("inspect layers.tflite").out
    assert all(text in printed for text in (samples.PRODUCT, layer["method"], layer["reason"]))
    assert "Unsupported: Mystery" in command("inspect unsupported.tflite").out


def test_check(command):
    assert "1 of 1 match" in command("check layers.tflite -i x.npy").out
    report = json.loads(command("check unsupported.tflite --json --junit r.xml", status=1).out)
    assert not report["passed"]
    assert "Mystery" in ElementTree.parse("r.xml").find("testsuite/testcase/error").text


def test_bench(command):
    result = json.loads(command("bench layers.tflite --seconds 0.01 --threads 1 --json").out)
    ours, litert = result["measurements"]["relay-sparse"], result["measurements"]["LiteRT"]
    assert result["speedup"] == pytest.approx(litert["median_ms"] / ours["median_ms"])
    assert 0 < ours["p10_ms"] <= ours["median_ms"] <= ours["p90_ms"]
    assert ours["memory_bytes"] > 0
    assert result["note"] is None


def test_profile(command):
    printed = command("profile layers.tflite --csv p.csv --trace t.json").out
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert any("FULLY_CONNECTED#0" in row["operators"] for row in rows)
    assert all(row["name"] in printed for row in rows)
    assert len(json.loads(Path("t.json").read_text())["traceEvents"]) == 2 * len(rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.tflite"], "absent.tflite: No such file"),
        (["run", "."], "Is a directory"),
        (["run", "x.npy"], "TFLite"),
        (["run", "unsupported.tflite"], "Mystery"),
        (["run", "layers.tflite", "-i", "absent.npz"], "absent.npz: No such file"),
        (["run", "layers.tflite", "-i", "layers.tflite"], "is not an .npz or .npy"),
        (["run", "layers.tflite", "-i", "four.npy"], "use --input-shapes"),
        (["run", "layers.tflite", "-o", "layers.tflite"], "would overwrite"),
        (["run", "layers.tflite", "--signature", "other"], "no signature 'other'"),
        (["run", "layers.tflite", "--target", "gpu"], "unknown target"),
        (["run", "layers.tflite", "--target", "llvm -mcpux=1"], "mcpux"),
        (["run", "layers.tflite", "--input-shapes", "x:1,2"], "must look like"),
        (["run", "layers.tflite", "--input-shapes", "z:[1]"], "'z'"),
        (["run", "layers.tflite", "--input-shapes", "x:[1,63]"], "FULLY_CONNECTED"),
        (["run", "scatter.tflite", "-i", "four.npy"], "index"),
        (["run", "layers.tflite", "--target", "llvm -mtriple=riscv64-linux-gnu"], "for riscv64"),
        (["compile", "layers.tflite", "--cross-compiler", "false"], "false could not link"),
        (["compile", "layers.tflite", "--target", "llvm -mtriple=riscv64-linux-gnu"], "cross"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, message):
    np.save("four.npy", [4, 4])
    printed = command("", *arguments, status=2)
    [line] = [line for line in printed.err.splitlines() if not line.endswith("...")]
    assert line.startswith("error: ")
    assert message in line
    assert printed.out == ""


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")
@pytest.mark.parametrize("verb", ["run", "check", "bench", "profile"])
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_90"])
def test_an_absent_gpu_is_reported_before_the_build(command, verb, target):
    printed = command(verb, "layers.tflite", "--target", target, status=2).err
    assert "GPU" in printed
    assert "Compiling" not in printed


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")
def test_a_gpu_library_can_be_built_but_not_run_here(command):
    command("compile scatter.tflite -o gpu.so --target", "cuda -arch=sm_90")
    assert "this machine has no such GPU" in command("run gpu.so", status=2).err


def test_shapes():
    assert parse_shapes("a/b:0:[1, ?] c d:[], #2:(-1,3,)") == {
        "a/b:0": [1, None],
        "c d": [],
        2: [None, 3],
    }
    for text in ("", "x", "x:[1] y", "x:[1.5]", "x:[1] x:[2]", "x:[a] y:[1]"):
        with pytest.raises(ValueError, match="--input-shapes"):
            parse_shapes(text)


def test_carry_goes_into_the_library(command):
    Path("cache.tflite").write_bytes(streaming_samples.cache())
    command("compile cache.tflite --carry updated=cache -o cache.so")
    model = relay.compile("cache.so")
    totals = [model(np.ones((1, 4), "float32"), [row, 0])["total"][0] for row in (0, 3)]
    assert totals == [1, 2]
