"""What the interfaces cost: the start, one call, a bundle's size, and memory over many runs.

python -m benchmarks.interfaces [MODEL [STREAMING_MODEL]]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import relay_sparse as relay
from models.builder import ModelBuilder
from models.fetch import path_of
from relay_sparse.driver.bundle import write_bundle
from relay_sparse.driver.compile import BuildOptions
from relay_sparse.runtime.array_files import random_inputs
from relay_sparse.tools.bench import alternate, resident_bytes

RUNS = 1_000_000
# Each goes from the start of a process to the first answer, and prints its peak memory in kB.
_FIRST_ANSWERS = {
    "ours": """
import relay_sparse
model = relay_sparse.compile(sys.argv[1])
model(*(np.zeros(spec.shape, spec.dtype) for spec in model.inputs))
""",
    "LiteRT": """
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(sys.argv[1], num_threads=1)
model.allocate_tensors()
for each in model.get_input_details():
    model.set_tensor(each["index"], np.zeros(each["shape"], each["dtype"]))
model.invoke()
[model.get_tensor(each["index"]) for each in model.get_output_details()]
""",
}
_PEAK_MEMORY = 'print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])'


def tiny_model() -> bytes:
    """One 8x4 layer, so that a call is nearly all overhead."""
    b = ModelBuilder()
    x = b.input([1, 8])
    weights = np.random.default_rng(0).standard_normal((4, 8)).astype("float32")
    y = b.op("FULLY_CONNECTED", x, weights, None, out=b.tensor([1, 4]))
    b.signature("serve", {"x": x}, {"y": y})
    return b.build(y)


def medians(runners: Mapping[str, Callable[[], object]], seconds: float) -> list[float]:
    return [statistics.median(times) for times in alternate(runners, (), seconds).values()]


def start(model: Path) -> str:
    commands = {
        name: ["-c", f"import sys, numpy as np{code}{_PEAK_MEMORY}", model]
        for name, code in _FIRST_ANSWERS.items()
    }
    commands["run"] = ["-m", "relay_sparse", "run", model]
    commands["help"] = ["-m", "relay_sparse", "--help"]
    with tempfile.TemporaryDirectory() as cache:
        python = partial(
            subprocess.check_output,
            env=os.environ | {"RELAY_SPARSE_CACHE_DIR": cache, "TVM_NUM_THREADS": "1"},
            stderr=subprocess.DEVNULL,
        )
        runners = {name: partial(python, [sys.executable, *x]) for name, x in commands.items()}
        runners["ours"]()  # This fills the cache.
        our_peak, their_peak = (int(runners[name]()) / 1024 for name in _FIRST_ANSWERS)
        ours, theirs, command, usage = medians(runners, seconds=3)
    return (
        f"Cached {model.name} to its first answer: {ours:.3f} s and {our_peak:.0f} MB, "
        f"{ours / theirs:.2f}x and {our_peak / their_peak:.2f}x LiteRT's {theirs:.3f} s and "
        f"{their_peak:.0f} MB. `relay-sparse run`: {command:.2f} s; `--help`: {usage:.2f} s"
    )


def bundle_size(model: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        size = sum(path.stat().st_size for path in write_bundle(model, folder, BuildOptions()))
    budget = 7e6 + 3 * model.stat().st_size
    return f"Its bundle: {size / 1e6:.1f} MB; 7 MB plus three times the file is {budget / 1e6:.1f}"


def tiny_call() -> str:
    content, x = tiny_model(), np.ones((1, 8), "float32")
    model = relay.compile(content, cache=False)
    runner = Interpreter(model_content=content).get_signature_runner()
    np.testing.assert_allclose(model(x=x)["y"], runner(x=x)["y"], rtol=1e-4)
    by_position, by_name, litert = medians(
        {"position": lambda: model(x), "name": lambda: model(x=x), "LiteRT": lambda: runner(x=x)},
        seconds=1,
    )
    return (
        f"A tiny model, NumPy to NumPy: {by_position * 1e6:.2f} us by position, "
        f"{by_name * 1e6:.2f} us by name; LiteRT's signature runner: {litert * 1e6:.2f} us"
    )


def memory_growth(path: Path) -> str:
    model = relay.compile(path, threads=1)
    inputs = random_inputs(model.inputs)
    sizes = []
    for count in (1000, RUNS):
        for _ in range(count):
            model(*inputs)
        sizes.append(resident_bytes())
    return f"Memory growth over {RUNS:,} runs of {path.name}: {sizes[1] - sizes[0]:,} bytes"


def main(model: Path | None = None, streaming: Path | None = None) -> None:
    model, streaming = model or path_of("pose_detection"), streaming or path_of("mww_alexa")
    for path in (model, streaming):
        if not path.is_file():
            sys.exit(f"{path} is missing: run `make models`")
    print(start(model))
    print(bundle_size(model))
    print(tiny_call())
    print(memory_growth(streaming))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
