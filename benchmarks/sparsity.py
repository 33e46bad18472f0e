"""Generated models at each share of zeros, and a plot of speed against sparsity."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from models import generate
from relay_sparse.runtime.array_files import random_inputs

from . import runtimes
from .timing import OURS, Settings, Table

ZEROS = (0.5, 0.7, 0.8, 0.9, 0.95)
MODELS = {
    f"{name}, batch {batch}": partial(make, batch=batch)
    for name, make in (
        ("MobileNetV2", generate.mobilenet_v2),
        ("feed-forward", generate.feed_forward),
    )
    for batch in (1, 8)
}
# No kernel or threshold is tuned on these sizes.
HELD_OUT = {
    "MobileNetV2 at 160, batch 1": partial(generate.mobilenet_v2, batch=1, size=160),
    "MobileNetV2 at 288, batch 3": partial(generate.mobilenet_v2, batch=3, size=288),
    "feed-forward of 50 tokens, batch 1": partial(generate.feed_forward, batch=1, tokens=50),
    "feed-forward of 384 tokens, batch 1": partial(generate.feed_forward, batch=1, tokens=384),
}


@cache
def _generated(make: Callable[[float], bytes], zeros: float) -> bytes:
    return make(zeros)


def main(settings: Settings) -> None:
    curves: dict[str, dict[float, float]] = {}
    for title, models, shares in (("Generated", MODELS, ZEROS), ("Held out", HELD_OUT, [0.9])):
        table = Table(title)
        for name, make in models.items():
            for zeros in shares:
                if not settings.includes(case := f"{name}, {zeros:.0%} zeros"):
                    continue
                content = _generated(make, zeros)
                library = runtimes.build(content, settings.threads)
                inputs = random_inputs(library.manifest.inputs)
                times = settings.race(
                    runtimes.contestants(content, library, inputs, settings.threads)
                )
                table.add(case, runtimes.against_litert(times))
                if name in MODELS:
                    curves.setdefault(name, {})[zeros] = times[runtimes.LITERT] / times[OURS]
    if settings.plot and settings.threads == 1:
        _plot(curves, settings.plot)


def _plot(curves: dict[str, dict[float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([100 * zeros for zeros in curve], list(curve.values()), marker="o", label=name)
    axes.axhline(1, color="grey", linestyle="--", label="LiteRT")
    axes.set(
        xlabel="Zero weights (%)", ylabel="Speed relative to LiteRT, one thread", ylim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110, metadata={"Software": None})
