import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm.rpc
from numpy.testing import assert_array_equal

import relay_sparse as relay
from relay_sparse import graph_executor
from relay_sparse.runtime import host, manifest
from tests.runtime import samples
from tests.runtime.samples import W, X


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "scale model.so"
    samples.scale().export_library(path)
    return path


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    environment["TVM_NUM_THREADS"] = "1"
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_format_2(exported):
    """Files already shipped hold exactly this. Any change needs a new format number."""
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(exported), tvm.cpu())
    manifest = json.loads(vm["relay_sparse_manifest"]())
    assert vm["relay_sparse_format"]() == 2
    assert set(manifest.pop("cpu_features")) == host.host_features()
    assert manifest == {
        "inputs": [{"name": "x", "alias": None, "shape": [2, 3], "dtype": "float32"}],
        "states": [],
        "weights": [],
        "outputs": [
            {"name": "output_0", "alias": None, "shape": [2, 3], "dtype": "float32"},
            {"name": "output_1", "alias": None, "shape": [2], "dtype": "float32"},
        ],
        "static": True,
        "target": "llvm",
        "device_type": 1,
        "architecture": platform.machine(),
        "threads": None,
        "signature": None,
        "function": "main",
        "others": [],
        "refused": [],
    }
    state = json.loads(samples.delay_line().manifest.to_json())["states"][0]
    assert state.pop("key") == "0"
    assert state == {"name": "first", "alias": None, "shape": [2], "dtype": "float32", "initial": 1}


def test_a_fresh_process_runs_it_without_the_compiler_or_the_importer(exported):
    code = """
import json, sys
import relay_sparse
y = relay_sparse.compile(sys.argv[1])([[0, 1, 2], [3, 4, 5]])[0]
print(json.dumps([y.tolist(), list(sys.modules)]))
"""
    result, modules = python(code, exported, TVM_USE_RUNTIME_LIB="1")
    assert_array_equal(result, X * W)
    assert not {"relay_sparse.frontends", "relay_sparse.ops", "tvm.relax", "tflite"} & set(modules)


def test_the_stock_runtime_runs_it_and_raises_index_errors(tmp_path):
    samples.scatter().export_library(tmp_path / "scatter.so")
    code = """
import json, os, sys
import numpy as np, tvm
from tvm.runtime.vm import VirtualMachine
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
vm = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
def run(index):
    return vm["main"](*map(tvm.runtime.tensor, (np.int32([index]), np.float32([5]))))
try:
    run(8)
except IndexError:
    print(json.dumps([run(1).numpy().tolist(), "relay_sparse" in sys.modules]))
"""
    result = python(code, tmp_path / "scatter.so", TVM_USE_RUNTIME_LIB="1")
    assert result == [[0, 5, 0, 0, 0, 0, 0, 0], False]


@pytest.mark.parametrize("name", ["model.so", "model.tar"])
def test_over_rpc(tmp_path, name):
    exported = tmp_path / name
    samples.scale().export_library(exported)
    server = tvm.rpc.Server(host="127.0.0.1", port=19100, port_end=19199)
    try:
        session = tvm.rpc.connect("127.0.0.1", server.port)
        remote = relay.load_module(exported, remote=session)
        module = graph_executor.GraphModule(remote["default"](session.cpu()))
        for x in (X, X + 1):
            module.run(x=x)
            assert_array_equal(module.get_output(1).numpy(), (x * W).sum(1))
        assert len(module.benchmark(session.cpu(), repeat=2).results) == 2
        with pytest.raises(ValueError, match="device of its RPC session"):
            remote["default"](tvm.cpu())
    finally:
        server.terminate()


def test_a_replaced_file_loads_as_the_new_model(tmp_path, capfd):
    path = tmp_path / "model.so"
    samples.scale().export_library(path)
    old = relay.compile(path)
    samples.doubler().export_library(path)
    assert_array_equal(relay.compile(path)(W)[0], 2 * W)
    assert_array_equal(old(X)[0], X * W)
    assert capfd.readouterr().err == ""


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def fail_halfway(path, objects):
        Path(path).write_text("half")
        raise OSError("disk full")

    path = tmp_path / "model.so"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"):
        samples.scale().export_library(path, fail_halfway)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_missing_cpu_features_are_named(exported, monkeypatch):
    lacking = max(host.host_features())
    others = host.host_features() - {lacking}
    monkeypatch.setattr(host, "host_features", lambda: others)
    with pytest.raises(relay.InvalidModelError, match=f"this machine lacks: {lacking};"):
        relay.load_module(exported)
    with pytest.raises(relay.InvalidModelError, match="this machine lacks"):
        relay.load_module(exported, check_cpu=False)["default"](tvm.cpu())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a shared library"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], "damaged"),
        (lambda data: data[:-4096] + bytes(4096), "damaged"),
        (lambda data: data[:4096] + bytes(4096) + data[8192:], "damaged"),
    ],
)
def test_damaged_files(exported, tmp_path, damage, message):
    (tmp_path / "bad.so").write_bytes(damage(exported.read_bytes()))
    with pytest.raises(relay.InvalidModelError, match=message):
        relay.load_module(tmp_path / "bad.so")


def test_no_damage_goes_unnoticed_even_at_the_checksum(exported, tmp_path):
    data, random = exported.read_bytes(), np.random.default_rng(0)
    places = [*range(64), *range(len(data) - 64, len(data)), *random.integers(len(data), size=50)]
    damaged = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
    damaged += [data[:-count] for count in [*range(1, 64), *range(64, 3000, 8)]]
    damaged += [data[:-count] + bytes(count) for count in (16, 32, 48, 49, 3000)] + [data + b"0"]
    for content in damaged:
        (tmp_path / "bad.so").write_bytes(content)
        with pytest.raises(relay.InvalidModelError):
            relay.load_module(tmp_path / "bad.so")


def test_a_stripped_file_still_opens(exported, tmp_path):
    subprocess.run(["strip", exported, "-o", tmp_path / "stripped.so"], check=True)
    assert_array_equal(relay.compile(tmp_path / "stripped.so")(X)[0], X * W)


def test_a_file_for_another_architecture_is_named(exported, monkeypatch):
    built_for = platform.machine()
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(relay.InvalidModelError, match=f"built for {built_for} and this machine"):
        relay.load_module(exported)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="links code for x86-64")
@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ("-mcpu=bdver2", "fma4"),
        ("-mattr=+xop", "xop"),
        ("-mattr=+egpr", "egpr"),
        ("-mattr=+avx10.2", "avx10.2"),
        ("-mattr=+amx-fp8", "amx-fp8"),
    ],
)
def test_each_extension_that_llvm_may_use_is_checked(tmp_path, options, feature):
    if not host.missing_features([feature]):
        pytest.skip(f"this CPU has {feature}")
    relay.build(samples.scale_function(), f"llvm {options}").export_library(tmp_path / "other.so")
    with pytest.raises(relay.InvalidModelError, match=f"lacks: .*{feature}"):
        relay.load_module(tmp_path / "other.so")


def test_an_unknown_extension_is_missing_and_an_old_bulldozer_file_is_recognised():
    assert host.missing_features(["avx2048", *host.host_features()]) == ["avx2048"]
    bulldozer = ("avx", "bmi", "f16c", "fma", "lzcnt", "popcnt", "sse4a")
    assert "fma4" in host.with_unrecorded_features(bulldozer)
    assert "fma4" not in host.with_unrecorded_features((*bulldozer, "avx2", "movbe"))


def test_a_library_of_plain_tvm_or_of_a_later_format(tmp_path, monkeypatch):
    plain = tvm.compile(tvm.IRModule({"main": samples.scale_function()}), "llvm")
    plain.export_library(str(tmp_path / "plain.so"))
    with pytest.raises(relay.InvalidModelError, match="not exported by relay-sparse"):
        relay.load_module(tmp_path / "plain.so")

    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT", 3)
        relay.build(relay.const(np.float32(1))).export_library(tmp_path / "later.so")
    with pytest.raises(relay.InvalidModelError, match="has format 3"):
        relay.load_module(tmp_path / "later.so")


def test_a_library_describes_itself_in_instructions_that_every_x86_has():
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=diamondrapids"
    code = relay.build(samples.scale_function(), target).runtime_module.imports[0]
    body = code.inspect_source("asm").split("\nrelay_sparse_describe:")[1].split("retq")[0]
    lines = [line.split() for line in body.splitlines() if re.match(r"\t[a-z]", line)]
    assert {words[0] for words in lines} <= {"leaq", "movq", "xorl", "movabsq", "addq"}
    assert not re.search(r"%r(1[6-9]|[23]\d)|mm", str(lines))
