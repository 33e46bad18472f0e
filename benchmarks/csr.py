"""`A @ X` from NumPy to NumPy, beside MKL and SciPy."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import relay_sparse as relay

from .timing import OURS, Ratio, Settings, Table, duration

ZEROS = (0.7, 0.9, 0.95)
FAMILIES = {
    "A @ X": [
        (128, 128, 64),
        (256, 512, 196),
        (1024, 1024, 32),
        (3072, 768, 128),
        (4096, 4096, 256),
    ],
    "A @ x": [(256, 256), (1024, 1024), (768, 3072), (8192, 8192)],
}


def main(settings: Settings) -> None:
    # The `mkl` wheel puts its library where the loader does not look.
    os.environ["MKL_RT"] = str(next(Path(sys.prefix, "lib").glob("libmkl_rt.so*")))
    import sparse_dot_mkl

    sparse_dot_mkl.mkl_set_num_threads(settings.threads)
    random = np.random.default_rng(0)
    for family, shapes in FAMILIES.items():
        table = Table(family)
        for rows, depth, *columns in shapes:
            for zeros in ZEROS:
                name = f"{'x'.join(map(str, (rows, depth, *columns)))}, {zeros:.0%} zeros"
                if not settings.includes(name):
                    continue
                weights = random.standard_normal((rows, depth), "float32")
                matrix = scipy.sparse.csr_array(weights * (random.random(weights.shape) >= zeros))
                x = random.standard_normal((depth, *columns), "float32")
                runners = {
                    OURS: partial(relay.sparse.array(matrix).dot, x, settings.threads),
                    "MKL": partial(sparse_dot_mkl.dot_product_mkl, matrix, x),
                    "SciPy": partial(matrix.dot, x),
                }
                for runner in runners.values():
                    np.testing.assert_allclose(runner(), matrix @ x, atol=1e-3)
                times = settings.race(runners)
                fastest = Ratio(min(times["MKL"], times["SciPy"]) / times[OURS])
                cells = {runtime: duration(seconds) for runtime, seconds in times.items()}
                table.add(name, cells | {"vs the faster": fastest})
        table.close()
