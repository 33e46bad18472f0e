import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from models.builder import ModelBuilder
from relay_sparse.driver.bundle import write_bundle
from relay_sparse.driver.compile import BuildOptions
from relay_sparse.tools.cli import main
from tests import streaming_samples as samples
from tests.streaming_samples import TABLE

QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def moved(folder):
    return folder.rename(folder.with_name("moved here"))


def make(folder):
    flags = "CFLAGS=-std=c99 -Wall -Wextra -Werror -pedantic"
    subprocess.run(["make", "-s", "-C", folder, flags], check=True)


def example(folder, array, emulator=()):
    array.tofile(folder / "input.bin")
    command = [*emulator, folder / "example", folder / "input.bin"]
    environment = {"PATH": os.environ["PATH"], "TVM_NUM_THREADS": "2"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def printed_values(done):
    assert (done.returncode, done.stderr) == (0, "")
    return [float(word) for word in done.stdout.partition(":")[2].split() if word != "..."]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "model.tflite").write_bytes(samples.accumulator())
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(folder / "model.tflite"), "--bundle", str(folder / "out")])
    return moved(folder / "out")


def test_the_example_runs_and_reports_a_code_and_a_message(bundle):
    size = sum(path.stat().st_size for path in bundle.rglob("*.*"))
    assert size < 7e6 + 3 * len(samples.accumulator())
    make(bundle)
    assert_allclose(printed_values(example(bundle, np.int32(5))), TABLE[5], 1e-6)
    failed = example(bundle, np.int32(4096))
    assert (failed.returncode, failed.stderr[:15]) == (1, "error 1: GATHER")


def test_the_loader_needs_only_numpy(bundle, tmp_path):
    for name in ("numpy", "numpy.libs"):
        (tmp_path / name).symlink_to(os.path.join(np.__path__[0], "..", name))
    code = """
import model
loaded = model.load()
loaded.signatures["learn"](index=1)
print(*loaded(2)["y"])
"""
    command = [sys.executable, "-S", "-c", code]
    printed = subprocess.check_output(command, cwd=bundle, env={"PYTHONPATH": str(tmp_path)})
    assert_allclose(np.float32(printed.split()), TABLE[1] + TABLE[2], 1e-6)


@pytest.mark.parametrize("is_cross", [False, pytest.param(True, marks=pytest.mark.aarch64)])
def test_threads_and_open_sizes(tmp_path, is_cross):
    random, b = np.random.default_rng(0), ModelBuilder()
    weights, x = (random.normal(size=(rows, 256)).astype("float32") for rows in (64, 900))
    product = b.op("FULLY_CONNECTED", b.input([None, 256]), weights, None)
    target = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon" if is_cross else "llvm"
    write_bundle(
        b.build(b.op("REDUCE_MAX", product, [0])),
        tmp_path / "out",
        BuildOptions(target, {0: [None, 256]}, threads=2),
        cross_compiler="aarch64-linux-gnu-gcc" if is_cross else None,
    )
    make(folder := moved(tmp_path / "out"))
    found = printed_values(example(folder, x, QEMU if is_cross else ()))
    assert_allclose(found, (x @ weights.T).max(0)[:8], 1e-5)


def test_a_bundle_that_could_not_run_is_refused(bundle, tmp_path):
    with pytest.raises(ValueError, match="runs on a CPU"):
        write_bundle(samples.accumulator(), tmp_path, BuildOptions("cuda -arch=sm_90"))
    shutil.copy(bundle / "libtvm_ffi.so", tmp_path)
    with pytest.raises(FileNotFoundError, match="libtvm_runtime"):
        write_bundle(samples.accumulator(), tmp_path / "out", BuildOptions(), runtime=tmp_path)
    assert not list((tmp_path / "out").iterdir())
