"""How the CPU time and memory of an import grow with the model.

python -m benchmarks.importing
"""

import re
import tempfile
import time
from pathlib import Path

import numpy as np

import relay_sparse as relay
from models.builder import ModelBuilder, Sparse
from relay_sparse.tools import isolation

WIDTH = 1024
LAYER_MEGABYTES = 4 * WIDTH * WIDTH / 1e6


def large_model(megabytes: int, layout: Sparse | None = None) -> bytes:
    """Fully connected layers. Sparse ones keep a tenth of their weights behind a DENSIFY."""
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input([1, WIDTH])
    for _ in range(round(megabytes / LAYER_MEGABYTES)):
        values = rng.random((WIDTH, WIDTH), "float32")
        if layout is None:
            weights = b.constant(values)
        else:
            weights = b.op("DENSIFY", b.constant(values * (values < 0.1), layout))
        x = b.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=False)
    return b.build(x)


def long_model(operators: int) -> bytes:
    """A chain of small layers, slices, lookups and sums."""
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x, ids = b.input([4, 8]), b.input([4], "int32")
    for _ in range(operators // 5):
        y = b.op("FULLY_CONNECTED", x, rng.random((16, 8), "float32"), None, keep_num_dims=False)
        y = b.op("SLICE", b.op("GATHER", b.op("TANH", y), ids, axis=0), [0, 4], [4, 8])
        x = b.op("ADD", x, y, fused_activation_function=0)
    return b.build(x)


def _peak_megabytes() -> float:
    """getrusage would also count the peak of the process that started this one."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def cost(path: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of peak memory in MB."""
    relay.frontend.from_tflite(long_model(5))
    before, start = _peak_megabytes(), time.process_time()
    relay.frontend.from_tflite(path)
    return time.process_time() - start, _peak_megabytes() - before


def main() -> None:
    # Under `python -m`, a fresh process can find this function only by the module's real name.
    from benchmarks.importing import cost

    series = {
        "MB of dense weights": (large_model, [125, 250, 500]),
        "MB of decoded sparse weights": (lambda size: large_model(size, Sparse()), [125, 250, 500]),
        "operators": (long_model, [2_500, 5_000, 10_000]),
    }
    print("| Model | CPU seconds | Added peak memory, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        for unit, (make, sizes) in series.items():
            for size in sizes:
                path.write_bytes(make(size))
                seconds, megabytes = isolation.call(cost, path)
                print(f"| {size:,} {unit} | {seconds:.2f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
