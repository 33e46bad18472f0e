import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import relay_sparse as relay
from tests import streaming_samples


def test_every_public_name_resolves():
    assert [name for name in relay.__all__ if not hasattr(relay, name)] == []


def test_a_saved_function_loads_after_a_bare_import():
    indices = relay.var("indices", shape=(2,), dtype="int32")
    function = relay.Function([indices], relay.sum(relay.sparse_to_dense(indices, [5], 1.0)))
    code = "import pickle, sys, relay_sparse; print(pickle.load(sys.stdin.buffer).script(), end='')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(function),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode() == function.script()


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.parametrize("first", ["kernels.scalars", "backends.targets", "runtime.cuda"])
def test_operators_are_registered_whichever_module_first_imports_tvm(first):
    code = f"import sys, relay_sparse.{first}; print('relay_sparse.ops.reduce' in sys.modules)"
    assert python(code) == ["True"]


def test_a_cached_model_starts_without_tvm_and_reads_its_weights_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_SPARSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("RELAY_SPARSE_CACHE_MB", raising=False)
    (tmp_path / "model.tflite").write_bytes(streaming_samples.accumulator())
    relay.compile(tmp_path / "model.tflite")
    code = """
import ctypes, sys, relay_sparse
model = relay_sparse.compile(sys.argv[1])
weights = ctypes.c_int64.from_address(model._stateful._call.instance.handle).value
for line in open("/proc/self/maps"):
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    if start <= weights < end:
        print(line.split()[-1], model(7)[0][0], *sys.modules)
"""
    file, value, *modules = python(code, tmp_path / "model.tflite")
    assert [file] == list(map(str, tmp_path.glob("*.so")))
    assert np.float32(value) == streaming_samples.TABLE[7, 0]
    assert not {"tvm", "tvm_ffi", "scipy", "ml_dtypes", "tflite"} & set(modules)


def test_help_imports_no_compiler():
    code = """
import atexit, sys
from relay_sparse.tools.cli import main
atexit.register(lambda: print(*sys.modules))
main(["--help"])
"""
    words = set(python(code))
    assert "Usage:" in words
    assert not {"tvm", "tvm_ffi", "scipy"} & words
