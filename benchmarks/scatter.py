"""sparse_to_dense alone, and as a multi-hot input to a dense layer."""

import math

import numpy as np

from models.builder import ModelBuilder

from . import runtimes
from .timing import OURS, Ratio, Settings, Table

CASES = [
    (1_000, (64, 1024)),
    (1_000, (10_000,)),
    (10_000, (256, 1024)),
    (10_000, (16, 64, 64)),
    (100_000, (1_000_000,)),
    (100_000, (2048, 1024)),
    (1_000_000, (2048, 2048)),
    (1_000_000, (256, 256, 256)),
]
FEATURES, SET_PER_ROW, BATCH, UNITS = 100_000, 50, 32, 128


def _scatter_model(count: int, shape: tuple[int, ...]) -> tuple[ModelBuilder, object]:
    b = ModelBuilder()
    indices, values = b.input([count, len(shape)], "int32"), b.input([count])
    return b, b.op("SPARSE_TO_DENSE", indices, shape, values, 0.0, out=b.tensor(shape))


def _entries(positions: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """In row-major order, as TensorFlow's sparse tensors are."""
    indices = np.stack(np.unravel_index(np.sort(positions), shape), axis=1).astype("int32")
    return [indices, np.random.default_rng(1).random(len(positions), "float32")]


def _scatter(settings: Settings, count: int, shape: tuple[int, ...]) -> dict[str, object]:
    b, dense = _scatter_model(count, shape)
    content = b.build(dense)
    inputs = _entries(np.random.default_rng(0).choice(math.prod(shape), count, False), shape)
    indices, values = inputs

    def fill_and_assign() -> None:
        np.full(shape, 0, "float32")[tuple(indices.T)] = values

    library = runtimes.build(content, settings.threads)
    runners = runtimes.contestants(content, library, inputs, settings.threads)
    times = settings.race(runners | {"NumPy": fill_and_assign})
    return runtimes.against_litert(times) | {"vs NumPy": Ratio(times["NumPy"] / times[OURS])}


def _multi_hot(settings: Settings) -> dict[str, object]:
    random, shape = np.random.default_rng(0), (BATCH, FEATURES)
    b, dense = _scatter_model(BATCH * SET_PER_ROW, shape)
    weights = random.standard_normal((UNITS, FEATURES), "float32")
    bias = random.standard_normal(UNITS, "float32")
    content = b.build(b.op("FULLY_CONNECTED", dense, weights, bias, out=b.tensor([BATCH, UNITS])))
    rows = [row * FEATURES + random.choice(FEATURES, SET_PER_ROW, False) for row in range(BATCH)]
    inputs = _entries(np.concatenate(rows), shape)
    library = runtimes.build(content, settings.threads)
    runners = runtimes.contestants(content, library, inputs, settings.threads)
    return runtimes.against_litert(settings.race(runners))


def main(settings: Settings) -> None:
    table = Table("sparse_to_dense")
    for count, shape in CASES:
        if settings.includes(name := f"{count:,} into {'x'.join(map(str, shape))}"):
            table.add(name, _scatter(settings, count, shape))
    table.close()
    if settings.includes(name := f"{SET_PER_ROW} of {FEATURES:,}, batch {BATCH}, {UNITS} units"):
        Table("Multi-hot").add(name, _multi_hot(settings))
