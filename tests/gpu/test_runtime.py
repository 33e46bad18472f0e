"""Streams, graphs, memory and exports, in a process whose CUDA driver is a stand-in."""

import shutil
import subprocess
import sys

import pytest

import relay_sparse as relay
from tests.gpu.stand_in import support
from tests.gpu.support import CUDA


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_on_the_stand_in_driver(tmp_path):
    environment = support.environment(tmp_path)
    if shutil.which("nvcc"):
        x = relay.var("x", shape=(8,))
        environment["EXPORTED"] = str(tmp_path / "model.so")
        library = relay.build(relay.Function([x], relay.add(x, x)), CUDA)
        library.export_library(environment["EXPORTED"])
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", support.HERE / "cases.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
