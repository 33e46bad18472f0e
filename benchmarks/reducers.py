"""Reducers over the last axis, an outer axis, a short inner axis and a whole array."""

from functools import partial

import numpy as np

from models.builder import ModelBuilder

from . import runtimes
from .timing import OURS, Ratio, Settings, Table

ONE_AXIS = [
    ((32, 1000), 1),
    ((2048, 2048), 1),
    ((64, 512), 0),
    ((2048, 2048), 0),
    ((1, 33, 33, 21), 3),
    ((1, 257, 257, 21), 3),
    ((8, 196, 256), 1),
    ((30_000,), 0),
    ((4_000_000,), 0),
]
SEVERAL_AXES = [((1, 7, 7, 1280), (1, 2)), ((8, 56, 56, 64), (1, 2))]
FAMILIES = {
    "argmax and argmin": ({"ARG_MAX": np.argmax, "ARG_MIN": np.argmin}, ONE_AXIS),
    "sum, mean and max": (
        {"SUM": np.sum, "MEAN": np.mean, "REDUCE_MAX": np.max},
        ONE_AXIS + SEVERAL_AXES,
    ),
}


def _model(opcode: str, shape: tuple[int, ...], axes: int | tuple[int, ...]) -> bytes:
    b = ModelBuilder()
    x, kept = b.input(shape), np.delete(shape, axes).tolist()
    if opcode.startswith("ARG"):
        return b.build(b.op(opcode, x, axes, out=b.tensor(kept, "int32"), output_type=2))
    return b.build(b.op(opcode, x, np.int32(axes).reshape(-1), out=b.tensor(kept), keep_dims=False))


def main(settings: Settings) -> None:
    for family, (functions, cases) in FAMILIES.items():
        table = Table(family)
        for opcode, function in functions.items():
            for shape, axes in cases:
                name = f"{function.__name__} of {'x'.join(map(str, shape))} over {axes}"
                if not settings.includes(name):
                    continue
                content = _model(opcode, shape, axes)
                x = np.random.default_rng(0).standard_normal(shape, "float32")
                library = runtimes.build(content, settings.threads)
                runners = runtimes.contestants(content, library, [x], settings.threads)
                times = settings.race(runners | {"NumPy": partial(function, x, axes)})
                numpy = Ratio(times["NumPy"] / times[OURS])
                table.add(name, runtimes.against_litert(times) | {"vs NumPy": numpy})
        table.close()
