"""Checks every library of this bundle, then times it beside PyTorch and cuSPARSE if installed."""

import argparse
import fnmatch
import gzip
import importlib
import importlib.util
import json
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import tvm

import relay_sparse as relay
from relay_sparse.runtime.cuda import load_cuda_runtime

from . import cubins, timing
from .workloads import WORKLOADS

OURS = "relay-sparse"
# The first run captures the CUDA graphs, and the others replay them.
_RUNS = 3
_COPY_BYTES = 1 << 29


def assert_close(actual, expected, allowed, relative=0.0):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    if np.array_equal(actual, expected):
        return
    if allowed == 0:
        np.testing.assert_array_equal(actual, expected)
    wide = np.result_type(expected, np.float64)
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), relative, allowed)


def load(path):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(gzip.decompress(path.read_bytes()))
        return relay.load_module(file.name)


def run(executor, inputs):
    for slot, array in enumerate(inputs):
        executor.set_input(slot, array)
    return [tensor.numpy() for tensor in executor.run()]


def check_file(executor, item, path):
    """A model's recorded calls, in order, as its state may carry from one to the next."""
    with np.load(path) as arrays:
        for number, allowances in enumerate(item["allowed"]):
            inputs = [arrays[f"{number}/in{i}"] for i in range(len(executor.slots))]
            outputs = run(executor, inputs)
            for i, (actual, allowed) in enumerate(zip(outputs, allowances, strict=True)):
                assert_close(actual, arrays[f"{number}/out{i}"], allowed, item["relative"])


def check_workload(executor, workload, with_peers):
    """Returns the peers' calls."""
    inputs = workload.inputs()
    expected = np.asarray(workload.answer(*inputs))
    is_rounded = workload.name.startswith(("sum", "csrmm", "sparse_dense"))
    allowed = 1e-5 * np.abs(expected).max() if is_rounded else 0
    bound = len(inputs) - len(executor.slots)
    if hasattr(workload, "with_bad_index") and not bound:
        np.testing.assert_raises(IndexError, run, executor, workload.with_bad_index(*inputs))
    assert_close(run(executor, inputs[bound:])[0], expected, allowed)
    for _ in range(_RUNS - 1):
        assert_close(executor.run()[0].numpy(), expected, allowed)
    peers = {}
    for name in ("torch", "cupy") if with_peers else ():
        if hasattr(workload, name) and importlib.util.find_spec(name):
            package = importlib.import_module(name)
            place = {"device": "cuda"} if name == "torch" else {}
            arrays = [package.asarray(array, **place) for array in inputs]
            peers |= getattr(workload, name)(package, *arrays)
    for name, call in peers.items():
        if "," not in name:  # A peer with a remark treats duplicates in its own way.
            result = call()
            result = result.get() if hasattr(result, "get") else result.cpu().numpy()
            assert_close(result.astype(expected.dtype), expected, 10 * allowed)
    return peers


def copy_bandwidth(device):
    """Bytes read and written per second by a copy within the device."""
    size = _COPY_BYTES if device != tvm.cpu() else _COPY_BYTES // 16
    source = tvm.runtime.tensor(np.frombuffer(np.random.default_rng(0).bytes(size), "u1"), device)
    target = tvm.runtime.empty(source.shape, "uint8", device)
    seconds = timing.median_seconds({"copy": lambda: source.copyto(target)}, device.sync)
    return 2 * size / seconds["copy"]


def measure(executor, peers, workload, bandwidth, profile):
    seconds = timing.median_seconds({OURS: executor.run, **peers}, executor.device.sync)
    result = {"microseconds": {name: 1e6 * value for name, value in seconds.items()}}
    notes = [f"{1e6 * seconds[OURS]:.1f} us"]
    if workload is not None:
        notes.append(f"{workload.bytes_moved / seconds[OURS] / bandwidth:.0%} of copy")
    algorithms = sorted((name for name in peers if name.startswith("cuSPARSE")), key=seconds.get)
    for name in peers:
        if name not in algorithms[1:]:
            notes.append(f"{seconds[name] / seconds[OURS]:.2f}x {name}")
    if profile:
        result["kernels"] = timing.kernel_microseconds(executor.run, executor.device.sync)
    return result | {"summary": "; ".join(notes)}


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs for the names")
    parser.add_argument("--check-only", action="store_true", help="as under compute-sanitizer")
    parser.add_argument("--profile", action="store_true", help="add each launch to the JSON")
    parser.add_argument("--json", type=Path, help="write all the figures here")
    options = parser.parse_args()
    contents = json.loads((folder / "contents.json").read_text())
    items = {
        name: item
        for name, item in contents["items"].items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)
    }
    if not items:
        parser.error("nothing in this bundle matches")
    load_cuda_runtime()
    device = tvm.device(contents["device_type"])
    if not device.exist:
        parser.error("this bundle is for a CUDA GPU, and this machine has none, or no driver")
    on_gpu = device != tvm.cpu()
    cubins.load_from(folder / "cubins")
    warnings.simplefilter("ignore", UserWarning)  # PyTorch calls its CSR tensors a beta.

    results = {"device": str(device.device_name) if on_gpu else "CPU", "items": {}}
    if not options.check_only:
        results["copy_bytes_per_second"] = bandwidth = copy_bandwidth(device)
        print(f"{results['device']}: a copy moves {bandwidth / 1e9:.0f} GB/s", flush=True)
    failures = 0
    for name, item in items.items():
        try:
            executor = load(folder / "items" / f"{name}.so.gz").instantiate(device)
            workload, peers, result = WORKLOADS.get(item.get("workload")), {}, {}
            if workload is None:
                check_file(executor, item, folder / "items" / f"{name}.npz")
            else:
                peers = check_workload(executor, workload, on_gpu and not options.check_only)
            if item["timed"] and not options.check_only:
                result = measure(executor, peers, workload, bandwidth, options.profile)
                print(f"pass  {name}  {result['summary']}", flush=True)
        except Exception as error:
            failures += 1
            result = {"error": traceback.format_exc()}
            print(f"FAIL  {name}  {' '.join(repr(error).split())[:300]}", flush=True)
        results["items"][name] = result
    print(f"{len(items) - failures} pass, {failures} FAIL")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return int(failures > 0)
