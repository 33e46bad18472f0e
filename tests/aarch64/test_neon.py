"""Cross-compiles every CPU kernel for NEON, and runs it under qemu-user."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tvm

from tests import networks
from tests.backends.cpu.test_attention import matmul, softmax
from tests.backends.cpu.test_quantized import on_a_grid, product

pytestmark = pytest.mark.aarch64
COMPILER = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def run_library(tmp_path_factory):
    """The command of a driver that is linked to the runtime in TVM's own AArch64 wheels."""
    folder = tmp_path_factory.mktemp("aarch64")
    pins = [
        f"{name}=={importlib.metadata.version(name)}" for name in ("apache-tvm", "apache-tvm-ffi")
    ]
    wheels = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64", *pins]
    subprocess.run([sys.executable, "-m", "pip", "download", "-d", folder, *wheels], check=True)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if "compiler" not in n])
    libraries = [folder / "tvm_ffi/lib/libtvm_ffi.so", folder / "tvm/lib/libtvm_runtime.so"]
    source, driver = Path(__file__).with_name("run_library.cc"), folder / "run_library"
    linking = ["-Wl,--no-as-needed", *libraries, *(f"-Wl,-rpath,{x.parent}" for x in libraries)]
    subprocess.run(
        [COMPILER, "-std=c++17", "-I", folder / "tvm_ffi/include", source, *linking, "-o", driver],
        check=True,
    )
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", driver]


@pytest.mark.parametrize("cpu", ["-mattr=+neon", "-mcpu=neoverse-n1"])
def test_every_kernel(run_library, tmp_path, cpu):
    net = networks.Network()
    outputs = networks.every_layer(net)
    rows, image = on_a_grid(net, (70, 256)), net.input((1, 9, 13, 70), "int8")
    outputs += [product(net, rows, 99, *form) for form in [(8,), (4,), (4, 8), (8, 1, 0.05)]]
    outputs += [net.quantized_conv(image, (-7, 40), 99, (3, 3), density=0.05)]
    outputs += [net.conv(net.input((1, 12, 12, 9)), 9, (3, 3))]
    outputs += [
        matmul(softmax(matmul(net.input((9, 20)), net.input((20, 30)))), net.input((30, 8)))
    ]
    library = net.build(outputs, f"llvm -mtriple=aarch64-linux-gnu {cpu}")
    code = library.executable.mod.imports[0].inspect_source("asm")
    assert "fmla\tv" in code
    assert ("sdot\tv" in code) == ("neoverse" in cpu)
    files = [str(tmp_path / name) for name in ("model.so", "inputs", "outputs")]
    library.export_library(files[0], cc=COMPILER)
    tvm.runtime.save_param_dict_to_file({str(i): x for i, x in enumerate(net.inputs)}, files[1])
    subprocess.run([*run_library, *files], check=True)
    results = tvm.runtime.load_param_dict_from_file(files[2])
    networks.assert_outputs([results[str(i)].numpy() for i in range(len(outputs))], outputs)
