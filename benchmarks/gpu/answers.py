"""What a TFLite file in the bundle must compute: its inputs, outputs and tolerances."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from relay_sparse.driver.compile import BuildOptions
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import random_inputs
from relay_sparse.runtime.manifest import TensorSpec
from relay_sparse.tools.conformance.checking import builder
from relay_sparse.tools.conformance.editing import Entry
from relay_sparse.tools.conformance.verdict import Judge

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Call:
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    allowed: list[float]  # The largest absolute error of each output.


def of_case(path: Path) -> list[Call]:
    """From NAME.npz, whose arrays are `in0..` and `out0..`."""
    with np.load(path.with_suffix(".npz")) as file:
        inputs, outputs = (
            [file[f"{prefix}{i}"] for i in range(len(file)) if f"{prefix}{i}" in file]
            for prefix in ("in", "out")
        )
    return [Call(inputs, outputs, _allowances(outputs))]


def of_scenario(case) -> list[Call]:
    """Two calls of one of the tests' models, from LiteRT."""
    interpreter = case.interpreter()
    answers = [interpreter(*case.arrays) for _ in range(2)]
    return [Call(case.arrays, outputs, _allowances(outputs)) for outputs in answers]


def _allowances(outputs: list[np.ndarray]) -> list[float]:
    return [TOLERANCE * (output.dtype.kind in "fc") for output in outputs]


def of_model(path: Path, specs: list[TensorSpec]) -> list[Call]:
    """From LiteRT, on two seeded inputs. Ours may be as far off as its other kernels are."""
    content = path.read_bytes()
    signature = read_model(content).signatures[0]
    inputs = [random_inputs(specs, seed) for seed in (0, 1)]
    judge = Judge(Entry(content, signature), inputs, builder(BuildOptions()))
    calls = zip(inputs, map(list, judge.expected), judge.allowances(), strict=True)
    return [Call(*call) for call in calls]
