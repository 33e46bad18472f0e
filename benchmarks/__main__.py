"""Times relay-sparse beside its peers and prints Markdown tables."""

import argparse
import importlib
import os
import sys
from pathlib import Path

SUITES = ("scatter", "reducers", "csr", "sparsity", "language", "idle", "interfaces", "importing")
_UNTHREADED = ("interfaces", "importing")


def main() -> int:
    # These two would hold NumPy to a slower BLAS kernel than it picks for itself.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    from models.fetch import DOWNLOADS

    from . import families
    from .catalogue import FAMILIES
    from .timing import Settings

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=list(FAMILIES),
        help=f"families ({', '.join(FAMILIES)}), folders of .tflite files, or other suites "
        f"({', '.join(SUITES)}); every family by default",
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runtime and case")
    parser.add_argument("--only", default="*", help="a glob for the names of cases")
    parser.add_argument(
        "--models",
        type=Path,
        action="append",
        default=[],
        help="a folder to look for models in, before models/downloads; may be repeated",
    )
    parser.add_argument("--jobs", type=int, default=2, help="how many models to build at once")
    parser.add_argument("--no-openvino", action="store_true", help="leave that peer out")
    parser.add_argument("--memory", action="store_true", help="also measure each model's memory")
    parser.add_argument("--json", type=Path, help="write the families: a line per thread count")
    parser.add_argument("--plot", type=Path, help="where to draw speed against sparsity")
    options = parser.parse_args()
    chosen = [name for name in options.names if name not in SUITES]
    for name in chosen:
        if name not in FAMILIES and not any(Path(name).glob("*.tflite")):
            parser.error(f"{name!r} is no family, suite, or folder with .tflite files")
    if options.json:
        options.json.write_text("")

    def settings(title: str, threads: int) -> Settings:
        print(f"\n### {title}, {threads} thread{'s' * (threads > 1)}", flush=True)
        return Settings(
            threads,
            options.seconds,
            options.only,
            models=next(iter(options.models), None),
            plot=options.plot,
            folders=(*options.models, DOWNLOADS),
            jobs=options.jobs,
            openvino=not options.no_openvino,
            memory=options.memory,
            json=options.json,
        )

    are_right = [families.main(chosen, settings("Models", n)) for n in options.threads if chosen]
    for name in (name for name in options.names if name in SUITES):
        suite = importlib.import_module(f".{name}", __package__)
        if name in _UNTHREADED:
            print(f"\n### {name}\n")
            suite.main()
            continue
        for threads in options.threads:
            suite.main(settings(name, threads))
    return int(not all(are_right))


if __name__ == "__main__":
    sys.exit(main())
