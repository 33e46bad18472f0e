"""Checks every library of this bundle, then times it beside PyTorch and cuSPARSE if installed."""

import argparse
import contextlib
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

from . import checks, timing
from .checks import assert_close, run
from .workloads import WORKLOADS

OURS = "relay-sparse"
# The first run captures the CUDA graphs, and the others replay them.
_RUNS = 3
_COPY_BYTES = 1 << 29


def load(path):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(gzip.decompress(path.read_bytes()))
        return relay.load_module(file.name)


def check_workload(executor, workload, with_peers):
    """Returns the peers' calls."""
    inputs = workload.inputs()
    expected = np.asarray(workload.answer(*inputs))
    is_rounded = workload.name.startswith(("sum", "csrmm", "sparse_dense"))
    allowed = 1e-5 * np.abs(expected).max() if is_rounded else 0
    bound = len(inputs) - len(executor.slots)
    for stream in (checks.new_stream(executor.device), contextlib.nullcontext()):
        with stream:
            if hasattr(workload, "with_bad_index") and not bound:
                bad = workload.with_bad_index(*inputs)
                np.testing.assert_raises(IndexError, run, executor, bad)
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


def measure_scaling(library, inputs):
    """A CPU model on 1, 2, 4... threads, and on every core."""
    cores, seconds = checks.CORES, {}
    for threads in sorted({cores, *(1 << n for n in range(cores.bit_length()))}):
        executor = library.instantiate(tvm.cpu(), threads)
        run(executor, inputs)
        seconds |= timing.median_seconds({threads: executor.run}, lambda: None)
    notes = [
        f"{n}: {1e3 * value:.2f} ms, {seconds[1] / value:.1f}x" for n, value in seconds.items()
    ]
    return {
        "microseconds_by_threads": {n: 1e6 * value for n, value in seconds.items()},
        "summary": "by threads, " + "; ".join(notes),
    }


def run_item(stem, item, device, bandwidth, options):
    """Check one library, and give its figures."""
    library, answers = load(Path(f"{stem}.so.gz")), Path(f"{stem}.npz")
    device = tvm.cpu() if item.get("on_cpu") else device
    executor = library.instantiate(device, checks.CORES)
    workload, peers = WORKLOADS.get(item.get("workload")), {}
    if workload is not None:
        peers = check_workload(executor, workload, device != tvm.cpu() and not options.check_only)
    elif item.get("fills_memory"):
        checks.growing_inputs(executor)
    else:
        checks.recorded_calls(executor, item, answers)
        checks.concurrent_calls(library, device, item, answers)
    if options.check_only or not item["timed"]:
        return {}
    if item.get("on_cpu"):
        slots = range(len(executor.slots))
        return measure_scaling(library, [executor.get_input(slot).numpy() for slot in slots])
    return measure(executor, peers, workload, bandwidth, options.profile)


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
        # The sanitizer counts an allocation that fails as an error.
        and not (options.check_only and item.get("fills_memory"))
    }
    if not items:
        parser.error("nothing in this bundle matches")
    load_cuda_runtime()
    device = tvm.device(contents["device_type"])
    if not device.exist:
        parser.error("this bundle is for a CUDA GPU, and this machine has none, or no driver")
    on_gpu = device != tvm.cpu()
    warnings.simplefilter("ignore", UserWarning)  # PyTorch calls its CSR tensors a beta.

    results = {"device": str(device.device_name) if on_gpu else "CPU", "items": {}}
    bandwidth = None
    if not options.check_only:
        results["copy_bytes_per_second"] = bandwidth = copy_bandwidth(device)
        print(f"{results['device']}: a copy moves {bandwidth / 1e9:.0f} GB/s", flush=True)
    failures = 0
    for name, item in items.items():
        try:
            result = run_item(folder / "items" / name, item, device, bandwidth, options)
            if "summary" in result:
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
