"""What the interfaces cost: the command's start, one call, and memory over many runs.

python -m benchmarks.interfaces [MODEL]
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
from relay_sparse.tools.bench import alternate, resident_bytes

RUNS = 100_000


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


def command_start(model: Path) -> str:
    with tempfile.TemporaryDirectory() as cache:
        python = partial(
            subprocess.run,
            env=os.environ | {"RELAY_SPARSE_CACHE_DIR": cache},
            capture_output=True,
            check=True,
        )
        # The warm-up call fills the cache.
        ours, bare = medians(
            {
                "run": lambda: python([sys.executable, "-m", "relay_sparse", "run", model]),
                "import": lambda: python([sys.executable, "-c", "import tvm"]),
            },
            seconds=5,
        )
    return (
        f"Cached `relay-sparse run {model.name}`: {ours:.2f} s, {ours / bare:.2f}x `import tvm` "
        f"({bare:.2f} s)"
    )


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


def memory_growth() -> str:
    model = relay.compile(Path(__file__).parent.parent / "models/demo.tflite", cache=False)
    inputs = np.arange(16, dtype="int32"), np.ones(16, "float32")
    sizes = []
    for count in (1000, RUNS):
        for _ in range(count):
            model(*inputs)
        sizes.append(resident_bytes())
    return f"Memory growth over {RUNS:,} runs of the demo model: {sizes[1] - sizes[0]:,} bytes"


def main(model: Path | None = None) -> None:
    model = model or path_of("pose_detection")
    print(command_start(model))
    print(tiny_call())
    print(memory_growth())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:2]))
