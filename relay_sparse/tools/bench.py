"""Latency and memory of a model, from NumPy to NumPy, beside LiteRT's."""

import mmap
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..driver.compile import BuildOptions, compile, export, is_library, require_runnable
from ..frontends.reader import read_model
from ..runtime.array_files import inputs_for
from ..runtime.files import PathLike
from ..runtime.model import CompiledModel
from ..runtime.noise import without_lines
from . import isolation
from .conformance import checking, litert
from .conformance.editing import Entry
from .conformance.litert import Arrays
from .conformance.samples import prove_nothing
from .conformance.verdict import Judge

OURS, LITERT = "relay-sparse", "LiteRT"
_ROUNDS = 5
# Idle workers spin for a while, and would take a core from the next contestant.
_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Measurement:
    """`memory_bytes` is what loading and running the model adds to a fresh process's RAM."""

    median_ms: float
    p10_ms: float
    p90_ms: float
    runs: int
    memory_bytes: int


@dataclass(frozen=True)
class Benchmark:
    """`note` says why LiteRT is missing from `measurements`, or how its outputs differ."""

    threads: int
    measurements: dict[str, Measurement]
    speedup: float | None
    note: str | None


def bench(
    model: PathLike,
    options: BuildOptions,
    inputs: Any = None,
    *,
    seconds: float = 1.0,
    seed: int = 0,
    cache: bool = True,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Benchmark:
    """Time each runtime for about `seconds`. `model` is a .tflite file or an exported library."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(model)
        if is_library(model):
            ours = compile(model, **vars(options))
        else:
            require_runnable(options.target)
            library = Path(folder, "model.so")
            export(model, library, options, cache=cache, on_stage=on_stage)
            ours = compile(library)
        arrays = inputs_for(ours.inputs, inputs, seed)
        ours(*arrays)  # Before LiteRT, which would follow a bad index.
        runners: dict[str, Callable[..., Any]] = {OURS: ours}
        note: str | None
        if library == Path(model):
            note = "LiteRT is left out: it needs the .tflite file"
        elif not litert.is_installed():
            note = "LiteRT is left out: pip install ai-edge-litert"
        else:
            try:
                peer = _load_litert(arrays, model, options.signature, ours.threads)
                with without_lines(litert.LOG_MARKER):
                    peer(*arrays)
                on_stage("Checking")
                note = disagreement(ours, Path(model).read_bytes(), options, arrays)
                runners[LITERT] = peer
            except (RuntimeError, ValueError) as error:
                note = f"LiteRT cannot run the model: {error}"
        on_stage("Timing")
        times = alternate(runners, arrays, seconds, threaded=ours.threads > 1)
        on_stage("Measuring memory")
        memory = {OURS: library_memory(library, arrays, ours.threads)}
        if LITERT in runners:
            memory[LITERT] = litert_memory(model, options.signature, arrays, ours.threads)
    measurements = {}
    for name, samples in times.items():
        median, low, high = (float(value) * 1e3 for value in np.percentile(samples, [50, 10, 90]))
        measurements[name] = Measurement(median, low, high, len(samples), memory[name])
    speedup = None
    if LITERT in measurements:
        speedup = measurements[LITERT].median_ms / measurements[OURS].median_ms
    return Benchmark(ours.threads, measurements, speedup, note)


def alternate(
    runners: Mapping[str, Callable[..., Any]],
    arguments: Sequence[Any],
    seconds: float,
    threaded: bool = False,
) -> dict[str, list[float]]:
    """Seconds per call, taken in alternating blocks so that a change in load hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, runner in runners.items():
            time.sleep(_PAUSE_SECONDS * threaded)
            runner(*arguments)
            end = deadline = time.perf_counter()
            deadline += seconds / _ROUNDS
            while end <= deadline:
                start = time.perf_counter()
                runner(*arguments)
                end = time.perf_counter()
                times[name].append(end - start)
    return times


def library_memory(path: PathLike, arrays: Sequence[np.ndarray], threads: int) -> int:
    """The bytes that loading and running an exported library adds to a fresh process."""
    return isolation.call(_memory, arrays, _load_library, path, threads)


def litert_memory(
    path: PathLike, signature: str | None, arrays: Sequence[np.ndarray], threads: int
) -> int:
    return isolation.call(_memory, arrays, _load_litert, path, signature, threads)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def disagreement(
    model: CompiledModel, content: bytes, options: BuildOptions, arrays: Arrays
) -> str | None:
    """How `model` breaks the rule of `check` on these inputs, if it does."""
    entry = Entry(content, read_model(content).signature(options.signature))
    judge = Judge(entry, [arrays], checking.builder(options))
    # Blank outputs prove nothing, so then the operators have to.
    result = checking.judge_model(model, judge, prove_nothing(judge.expected, judge.tensors))
    return f"differs from LiteRT: {'; '.join(result.problems())}" if result.problems() else None


def _load_library(_arrays: Any, path: PathLike, threads: int) -> Callable[..., Any]:
    return compile(path, threads=threads)


def _load_litert(
    arrays: Sequence[np.ndarray], path: PathLike, signature: str | None, threads: int
) -> Callable[..., Any]:
    content = Path(path).read_bytes()
    entry = read_model(content).signature(signature)
    return litert.Interpreter(content, entry, [array.shape for array in arrays], "xnnpack", threads)


def _memory(arrays: list[np.ndarray], load: Callable[..., Any], *settings: Any) -> int:
    if load is _load_litert:
        import ai_edge_litert.interpreter  # noqa: F401  As with TVM, its own code is not counted.
    before = resident_bytes()
    runner = load(arrays, *settings)
    for _ in range(3):
        runner(*arrays)
    return resident_bytes() - before
