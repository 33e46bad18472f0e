"""Results go to standard output, and progress and problems to standard error."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from ...runtime import text
from ...runtime.manifest import TensorSpec, describe

_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
_SHOWN_VALUES = 4


def errors() -> Console:
    return Console(stderr=True, **_PLAIN)


def line(message: object = "") -> None:
    print(text.printable(message))


def note(message: object) -> None:
    errors().print(text.printable(" ".join(str(message).split())), soft_wrap=True)


def show(content: Table) -> None:
    """Fit a terminal. For a pipe or a file, keep each row on one line."""
    console = Console(**_PLAIN)
    if console.is_terminal:
        console.print(content)
    else:
        print(text.render(content))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show(text.table(headers, rows))


def as_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return "; ".join([str(error), *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows each slow step: as a spinner, or in a log as a line."""
    console = errors()
    if not console.is_terminal:
        yield lambda stage: note(f"{stage}...")
        return
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None, visible=False)
        yield lambda stage: progress.update(task, description=stage, visible=True, refresh=True)


def summarise(spec: TensorSpec, name: str, array: np.ndarray) -> dict[str, Any]:
    """The statistics cover the finite values, and the magnitudes of complex ones."""
    numbers = np.abs(array) if array.dtype.kind == "c" else array
    finite = numbers[np.isfinite(numbers)]
    return {
        "name": name,
        "alias": spec.alias,
        "dtype": str(array.dtype),
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "mean": float(np.sum(finite / finite.size, dtype=np.float64)) if finite.size else None,
        "not_finite": array.size - finite.size,
    }


def outputs_table(specs: Sequence[TensorSpec], outputs: dict[str, np.ndarray]) -> None:
    rows = []
    for spec, (name, array) in zip(specs, outputs.items(), strict=True):
        summary = summarise(spec, name, array)
        label = name if spec.alias in (None, name) else f"{spec.alias} ({name})"
        values = " ".join(_number(value.item()) for value in array.flat[:_SHOWN_VALUES])
        values += " ..." * (array.size > _SHOWN_VALUES)
        if summary["not_finite"]:
            values += f" ({summary['not_finite']} not finite)"
        statistics = [_number(summary[key]) for key in ("min", "max", "mean")]
        rows.append([label, describe(array.dtype, array.shape), *statistics, values])
    table(["Output", "Type", "Min>", "Max>", "Mean>", "Values"], rows)


def _number(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)
