"""Times relay-sparse beside its peers and prints Markdown tables."""

import argparse
import importlib
import os
from pathlib import Path

SUITES = ("scatter", "reducers", "csr", "networks", "sparsity", "interfaces", "importing")
_UNTHREADED = ("interfaces", "importing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runtime and case")
    parser.add_argument("--only", default="*", help="a glob for the names of cases")
    parser.add_argument("--models", type=Path, help="a folder of .tflite files to time")
    parser.add_argument("--plot", type=Path, help="where to draw speed against sparsity")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite called {unknown.pop()!r}")
    # These two would hold NumPy to a slower BLAS kernel than it picks for itself.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    from .timing import Settings

    for name in options.suites or SUITES:
        suite = importlib.import_module(f".{name}", __package__)
        if name in _UNTHREADED:
            print(f"\n### {name}\n")
            suite.main()
            continue
        for threads in options.threads:
            print(f"\n### {name}, {threads} thread{'s' * (threads > 1)}")
            suite.main(
                Settings(threads, options.seconds, options.only, options.models, options.plot)
            )


if __name__ == "__main__":
    main()
