"""The method that every suite shares, and its tables."""

import fnmatch
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from relay_sparse.tools.bench import alternate

Runner = Callable[[], object]
OURS = "ours"


@dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float
    only: str = "*"
    models: Path | None = None
    plot: Path | None = None
    folders: tuple[Path, ...] = ()  # Where the families' models are looked for.
    jobs: int = 1
    openvino: bool = True
    memory: bool = False
    json: Path | None = None

    def includes(self, case: str) -> bool:
        return fnmatch.fnmatch(case, self.only)

    def race(self, runners: Mapping[str, Runner]) -> dict[str, float]:
        """Median seconds per call, taken in alternating blocks."""
        times = alternate(runners, (), self.seconds, threaded=self.threads > 1)
        return {name: statistics.median(samples) for name, samples in times.items()}


class Ratio(float):
    """A peer's time over ours."""

    def __str__(self) -> str:
        return f"{self:.2f}x"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.3g} ms"


class Table:
    """Prints each row as it is measured; `close` adds the ratios' geometric means and minima."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._rows: list[Mapping[str, object]] = []

    def add(self, case: str, cells: Mapping[str, object]) -> None:
        if not self._rows:
            print()
            _print_row(self._title, *cells)
            _print_row(*["---"] * (len(cells) + 1))
        self._rows.append(cells)
        _print_row(case, *cells.values())

    def close(self) -> None:
        if len(self._rows) < 2:
            return
        columns = [
            [cell for row in self._rows if isinstance(cell := row[name], Ratio)]
            for name in self._rows[0]
        ]
        for label, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
            _print_row(f"**{label}**", *(Ratio(summary(c)) if c else "" for c in columns))


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
