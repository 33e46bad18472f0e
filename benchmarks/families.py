"""Whole models from NumPy to NumPy, beside default LiteRT and OpenVINO, by family.

Models are built and checked several at a time, and then timed one at a time. Both happen in worker
processes, so that a crash costs only its own row.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import relay_sparse as relay
from relay_sparse.driver.compile import BuildOptions, export
from relay_sparse.frontends.converter import check_supported
from relay_sparse.frontends.reader import read_model
from relay_sparse.frontends.table import CONVERTERS
from relay_sparse.tools import bench
from relay_sparse.tools.conformance import litert, samples
from relay_sparse.tools.conformance.editing import Entry
from relay_sparse.tools.conformance.verdict import is_near
from tests.workers import surviving

from . import runtimes
from .catalogue import Case, cases_of
from .runtimes import LITERT, OPENVINO
from .timing import OURS, Ratio, Settings, Table, duration, progress

_SECONDS_PER_MODEL = 900


@dataclass(frozen=True)
class Row:
    """A row with a `problem` counts in no mean."""

    family: str
    model: str
    problem: str | None = None
    is_wrong: bool = False  # Whether the problem is our answer, or a crash.
    build_seconds: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    memory_bytes: dict[str, int] = field(default_factory=dict)
    openvino_note: str = ""

    def ratio(self, peer: str) -> Ratio | None:
        return Ratio(self.seconds[peer] / self.seconds[OURS]) if peer in self.seconds else None


@dataclass(frozen=True)
class Job:
    case: Case
    library: Path
    settings: Settings
    rows: tuple[Row, ...] = ()

    def entry(self) -> Entry:
        content = self.case.path.read_bytes()
        return Entry(content, read_model(content).signature(self.case.signature))

    def failed(self, problem: str, is_wrong: bool = False) -> "Job":
        return replace(self, rows=(Row(self.case.family, self.case.name, problem, is_wrong),))


def build(job: Job) -> Job:
    """Export the library, and check it on the inputs of each row."""
    case = job.case
    if case.path is None:
        return job.failed("missing: run `make models`")
    try:
        entry = job.entry()
        specs = samples.input_specs(entry.signature)
        # Before the inputs are made, since those of such a model may be strings.
        check_supported(read_model(entry.content), entry.signature.subgraph, CONVERTERS)
        inputs = case.inputs(entry.signature)
        shapes = [x.shape for x in (specs if case.is_open else inputs[case.name])]
        options = BuildOptions(
            shape_dict=dict(enumerate(shapes)),
            signature=case.signature,
            threads=job.settings.threads,
        )
        start = time.perf_counter()
        export(entry.content, job.library, options, cache=False)
        seconds, model, rows = time.perf_counter() - start, relay.compile(job.library), []
        for label, arrays in inputs.items():
            model(*arrays)  # Before LiteRT, which would follow a bad index.
            problem = bench.disagreement(model, entry.content, options, arrays)
            rows.append(Row(case.family, label, problem, problem is not None, seconds))
    except (relay.UnsupportedOperatorError, litert.LiteRTRefusesError) as error:
        return job.failed(str(error))
    except Exception as error:
        return job.failed(f"{type(error).__name__}: {error}", is_wrong=True)
    return replace(job, rows=tuple(rows))


def measure(job: Job) -> Job:
    entry, settings, rows = job.entry(), job.settings, []
    model = relay.compile(job.library)
    for row, arrays in zip(job.rows, job.case.inputs(entry.signature).values(), strict=True):
        shapes = [array.shape for array in arrays]
        peer = litert.Interpreter(entry.content, entry.signature, shapes, threads=settings.threads)
        runners, expected = {OURS: model, LITERT: peer}, peer(*arrays)
        if settings.openvino:
            other = runtimes.openvino(job.case.path, entry.signature, arrays, settings.threads)
            if other and is_near(entry, other(*arrays), expected):
                runners[OPENVINO] = other
            elif other:
                row = replace(row, openvino_note="other answers")
        seconds = settings.race({name: partial(run, *arrays) for name, run in runners.items()})
        if settings.memory:
            ours = bench.library_memory(job.library, arrays, settings.threads)
            theirs = bench.litert_memory(
                job.case.path, job.case.signature, arrays, settings.threads
            )
            row = replace(row, memory_bytes={OURS: ours, LITERT: theirs})
        rows.append(replace(row, seconds=seconds))
    return replace(job, rows=tuple(rows))


def run(cases: Sequence[Case], settings: Settings) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(case, Path(folder, f"{n}.so"), settings) for n, case in enumerate(cases)]
        done = {}
        for step, workers in ((build, settings.jobs), (measure, 1)):
            for job, result in surviving(step, jobs, _SECONDS_PER_MODEL, workers):
                done[job.library] = result or job.failed(f"crashed in `{step.__name__}`", True)
                progress(f"{step.__name__}: {job.case.name}")
            jobs = [job for job in done.values() if job.rows[0].build_seconds is not None]
    return [row for job in done.values() for row in job.rows]


def summary(rows: Sequence[Row]) -> dict[str, object]:
    counted = [row for row in rows if not row.problem]
    found: dict[str, object] = {"measured": len(counted), "of": len(rows)}
    for peer in (LITERT, OPENVINO):
        if ratios := {row.model: ratio for row in counted if (ratio := row.ratio(peer))}:
            worst = min(ratios, key=ratios.__getitem__)
            mean = Ratio(statistics.geometric_mean(ratios.values()))
            found[peer] = {"geometric_mean": mean, "worst": ratios[worst], "worst_model": worst}
    found["build_seconds"] = sum(row.build_seconds or 0 for row in counted) / max(len(counted), 1)
    return found


def _cells(row: Row, settings: Settings) -> dict[str, object]:
    cells = {
        OURS: duration(row.seconds[OURS]) if row.seconds else "",
        LITERT: duration(row.seconds[LITERT]) if row.seconds else "",
        f"vs {LITERT}": row.ratio(LITERT) or "",
        f"vs {OPENVINO}": row.ratio(OPENVINO) or row.openvino_note,
        "build": f"{row.build_seconds:.1f} s" if row.build_seconds else "",
    }
    if settings.memory:
        cells["MB, ours / LiteRT"] = " / ".join(f"{n / 1e6:.1f}" for n in row.memory_bytes.values())
    return cells | {"problem": " ".join((row.problem or "").split())}


def main(families: Sequence[str], settings: Settings) -> bool:
    """Whether all of our answers were right."""
    cases = [case for family in families for case in cases_of(family, settings.folders)]
    grouped: dict[str, list[Row]] = {}
    for row in run([case for case in cases if settings.includes(case.name)], settings):
        grouped.setdefault(row.family, []).append(row)
    summaries = {title: summary(rows) for title, rows in grouped.items()}
    for title, rows in grouped.items():
        table = Table(title)
        for row in rows:
            table.add(row.model, _cells(row, settings))
    table = Table("Family")
    for title, found in summaries.items():
        ours, other = found.get(LITERT, {}), found.get(OPENVINO, {})
        cells = {
            "measured": f"{found['measured']} of {found['of']}",
            f"vs {LITERT}, geometric mean": ours.get("geometric_mean", ""),
            "worst": f"{ours['worst']} ({ours['worst_model']})" if ours else "",
            f"vs {OPENVINO}, geometric mean": other.get("geometric_mean", ""),
            "mean build": f"{found['build_seconds']:.1f} s" if ours else "",
        }
        table.add(title, cells)
    if settings.json:
        report = {
            title: summaries[title] | {"models": list(map(asdict, rows))}
            for title, rows in grouped.items()
        }
        with settings.json.open("a") as file:
            print(json.dumps({"threads": settings.threads, "families": report}), file=file)
    return not any(row.is_wrong for rows in grouped.values() for row in rows)
