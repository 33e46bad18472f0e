"""Runs one job of the catalogue: `python -m models.convert FOLDER JOB`."""

import argparse
import importlib
import tempfile
from pathlib import Path

from .catalogue import JOBS

parser = argparse.ArgumentParser(prog="python -m models.convert", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("job", choices=JOBS)
options = parser.parse_args()
module, function = options.job.split(".")
options.folder.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
    getattr(importlib.import_module(f".{module}", __package__), function)(
        Path(scratch), JOBS[options.job]
    )
    # Inputs first, so that an interrupted job leaves no model that seems complete.
    for path in [*Path(scratch).glob("*.npz"), *Path(scratch).glob("*.tflite")]:
        path.replace(options.folder / path.name)
