"""Writes a folder that checks and times the GPU kernels on another machine: `python run.py`."""

import argparse
import fnmatch
import functools
import gzip
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
import typing_extensions

import relay_sparse as relay
from models import fetch
from relay_sparse.backends.targets import resolve_target
from tests.gpu import samples

from . import answers
from .workloads import WORKLOADS

HERE = Path(__file__).parent
MOST_BYTES = 50_000_000
_MODELS = ["pose_detection", "face_detection_full_range_sparse", "face_detection_short_range"]
_CPU_MODELS = ["pose_detection", "face_detection_short_range", "hand_landmark_full"]
_PLANNED_THREADS = 16
_CASES = [*samples.HAZARDS, "rescaled_ties", "branches", "loops", "variables"]
_CUDA_RUNTIME = "lib64/libcudart.so.13"
_CONTENTS = "contents.json"


def copy_runtime(folder: Path, python: str | None) -> None:
    """TVM without its compiler, this package, and the script."""

    def copy(source: Path, *left_out: str) -> None:
        ignore = shutil.ignore_patterns("__pycache__", "3rdparty", "include", "src", *left_out)
        shutil.copytree(source, folder / "python" / source.name, ignore=ignore)

    copy(Path(tvm.__file__).parent, "libtvm_compiler.so", "relax", "web")
    copy(Path(relay.__file__).parent, "frontends", "kernels", "passes", "layers", "ir")
    copy(HERE)
    shutil.copy(typing_extensions.__file__, folder / "python")
    shutil.copy(HERE / "launcher.py", folder / "run.py")
    ffi = importlib.metadata.distribution("apache-tvm-ffi")
    if python is None:
        copy(Path(tvm_ffi.__file__).parent)
        copy(next(Path(ffi.locate_file("")).glob("apache_tvm_ffi-*.dist-info")))
        return
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    options += [f"--python-version={python}", f"--target={folder / 'python'}"]
    install = [sys.executable, "-m", "pip", "install", *options, f"{ffi.name}=={ffi.version}"]
    subprocess.run(install, check=True)


def export(library, folder: Path, name: str) -> None:
    path = folder / "items" / f"{name}.so"
    library.export_library(path)
    path.with_suffix(".so.gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=3))
    path.unlink()


def add_workload(workload, folder: Path, name: str, target) -> dict:
    variables = [
        relay.var(f"x{i}", shape=shape, dtype=dtype)
        for i, (shape, dtype) in enumerate(workload.input_types)
    ]
    function = relay.Function(variables, workload.expression(*variables))
    bound = getattr(workload, "bound", 0)
    params = {f"x{i}": array for i, array in enumerate(workload.inputs()[:bound])} if bound else {}
    export(relay.build(function, target, params=params), folder, name)
    return {"workload": workload.name, "timed": True}


def add_file(path: Path, folder: Path, name: str, target, threads: int | None = None) -> dict:
    is_case = path.with_suffix(".npz").is_file()
    calls = answers.of_case(path) if is_case else []
    shapes = {i: array.shape for call in calls for i, array in enumerate(call.inputs)}
    mod, params = relay.frontend.from_tflite(path, shape_dict=shapes or None)
    library = relay.build(mod, target, params=params, threads=threads)
    calls = calls or answers.of_model(path, library.manifest.inputs)
    return add_calls(library, calls, folder, name) | {
        "relative": answers.TOLERANCE * is_case,
        "timed": not is_case,
    }


def add_case(folder: Path, name: str, target) -> dict:
    case = samples.make(name)
    mod, params = relay.frontend.from_tflite(case.build(), case.open_shapes)
    library = relay.build(mod, target, params=params)
    item = add_calls(library, answers.of_scenario(case), folder, name)
    return item | {"relative": answers.TOLERANCE, "timed": False}


def add_cpu_model(path: Path, cpu: str, folder: Path, name: str, _target) -> dict:
    return add_file(path, folder, name, cpu, _PLANNED_THREADS) | {"on_cpu": True}


def add_open_sum(folder: Path, name: str, target) -> dict:
    x = relay.var("x", shape=(None,))
    export(relay.build(relay.Function([x], relay.add(x, x)), target), folder, name)
    return {"fills_memory": True, "timed": False}


def add_calls(library, calls: list[answers.Call], folder: Path, name: str) -> dict:
    export(library, folder, name)
    arrays = {
        f"{number}/{kind}{i}": array
        for number, call in enumerate(calls)
        for kind, group in (("in", call.inputs), ("out", call.outputs))
        for i, array in enumerate(group)
    }
    np.savez_compressed(folder / "items" / f"{name}.npz", **arrays)
    return {"allowed": [call.allowed for call in calls]}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more .tflite files, or folders")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-bundle"))
    parser.add_argument("--target", default="cuda -arch=sm_90")
    parser.add_argument("--cpu", default="llvm -mcpu=x86-64-v3", help="the CPU models' target")
    parser.add_argument("--python", help="the other machine's version, if it differs, as 3.12")
    parser.add_argument("--only", nargs="+", default=["*"], help="globs for the names to keep")
    options = parser.parse_args(arguments)
    for path in options.files:
        if not path.exists():
            parser.error(f"{path} does not exist")
    if any(options.output.glob("*")) and not (options.output / _CONTENTS).is_file():
        parser.error(f"{options.output} holds something other than a bundle")
    if "cuda" in options.target and not shutil.which("nvcc"):
        parser.error("a CUDA bundle needs nvcc, from the CUDA 13 toolkit, on the PATH")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    folder, target = options.output, resolve_target(options.target)
    files = [fetch.path_of(name) for name in _MODELS]
    for path in options.files:
        files += sorted(path.glob("*.tflite")) if path.is_dir() else [path]
    adders = {name: functools.partial(add_workload, each) for name, each in WORKLOADS.items()}
    adders |= {path.stem: functools.partial(add_file, path) for path in files}
    adders |= dict.fromkeys(_CASES, add_case)
    adders |= {"growing_inputs": add_open_sum} if target.kind.name == "cuda" else {}
    adders |= {
        f"cpu_{name}": functools.partial(add_cpu_model, fetch.path_of(name), options.cpu)
        for name in _CPU_MODELS
    }

    shutil.rmtree(folder, ignore_errors=True)
    (folder / "items").mkdir(parents=True)
    contents = {"device_type": target.get_target_device_type(), "items": {}}
    (folder / _CONTENTS).write_text(json.dumps(contents))
    copy_runtime(folder, options.python)
    if target.kind.name == "cuda":
        shutil.copy(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), _CUDA_RUNTIME), folder)
    for name, add in adders.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.only):
            print(name, flush=True)
            contents["items"][name] = add(folder, name, target)
    (folder / _CONTENTS).write_text(json.dumps(contents, indent=1))

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder}: {len(contents['items'])} libraries, {size / 1e6:.0f} MB")
    if size > MOST_BYTES:
        print(f"That is over {MOST_BYTES / 1e6:.0f} MB; name fewer models.", file=sys.stderr)
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
