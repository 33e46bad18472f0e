"""Compares a compiled model with LiteRT."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...driver.build import BuiltLibrary
from ...driver.compile import BuildOptions, compile, is_library, model_bytes, require_runnable
from ...frontends.reader import read_model
from ...runtime.array_files import files_in, match_inputs
from ...runtime.model import CompiledModel
from .. import isolation
from . import litert, samples
from .compare import DEFAULT_TOLERANCE
from .divergence import first_divergence
from .editing import Entry
from .litert import Arrays, LiteRTRefusesError
from .report import BLANK, ModelResult, Report
from .signatures import check_every_signature
from .stepwise import Build
from .verdict import Judge, is_magnified

_CALLS = 3


def assert_matches_litert(
    model: Any, inputs: Any = None, target: Any = "llvm", **options: Any
) -> None:
    """Raise AssertionError, with the report as its message, unless `check` passes."""
    __tracebackhide__ = True
    report = check(model, inputs, target, **options)
    if not report.passed:
        raise AssertionError(str(report))


def check(
    model: Any,
    inputs: Any = None,
    target: Any = "llvm",
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
    isolate: bool | None = None,
    timeout: float | None = 600,
    on_result: Callable[[ModelResult], None] = lambda result: None,
    **options: Any,
) -> Report:
    """Build a model, or every .tflite file under a folder, and compare its outputs with LiteRT's.

    `inputs` is an array, a sequence or mapping of arrays, or an .npz or .npy file. Without it, the
    inputs of NAME.tflite come from NAME.npz if that exists, and otherwise from `seed`. A few more
    inputs are derived from those.

    Without `signature`, all are checked: each alone, then all in turn if they assign variables.
    `inputs` and shapes are for the first.

    With `isolate`, the default for a folder, each model gets a process of its own and `timeout`
    seconds. The other options are those of `compile`.
    """
    litert.require()
    chosen = BuildOptions(target, **options)
    require_runnable(target)
    if not tolerance >= 0:
        raise ValueError(f"the tolerance must be zero or more, got {tolerance}")
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    if not is_folder and is_library(model):
        raise ValueError(f"{model} is already compiled; checking needs the .tflite file")
    results = []
    for source in files_in(Path(model), [".tflite"], "**/*") if is_folder else [model]:
        is_path = isinstance(source, str | os.PathLike)
        name = os.fspath(source) if is_path else "model"
        source = Path(source) if is_path else model_bytes(source)
        arguments = (name, source, inputs, chosen, tolerance, seed)
        start = time.perf_counter()
        if is_folder if isolate is None else isolate:
            try:
                result = isolation.call(_check_one, *arguments, timeout=timeout)
            except isolation.CrashError as crash:
                result = ModelResult(name, "error", error=str(crash))
        else:
            result = _check_one(*arguments)
        results.append(replace(result, seconds=time.perf_counter() - start))
        on_result(results[-1])
    return Report(tuple(results))


def _check_one(
    name: str, source: Path | bytes, inputs: Any, options: BuildOptions, tolerance: float, seed: int
) -> ModelResult:
    if inputs is None and isinstance(source, Path) and source.with_suffix(".npz").is_file():
        inputs = source.with_suffix(".npz")

    def check_alone(chosen: BuildOptions, takes_inputs: bool) -> ModelResult:
        given = inputs if takes_inputs else None
        return _caught(lambda: check_content(model_bytes(source), given, chosen, tolerance, seed))

    def check_all() -> ModelResult:
        entries = read_model(content := model_bytes(source)).signatures
        if options.signature is not None or len(entries) == 1:
            return check_alone(options, True)
        return check_every_signature(content, entries, options, check_alone, tolerance, seed)

    return replace(_caught(check_all), model=name)


def _caught(check: Callable[[], ModelResult]) -> ModelResult:
    try:
        return check()
    except Exception as error:
        return ModelResult("", "error", error=f"{type(error).__name__}: {error}")


def check_content(
    content: bytes,
    inputs: Any,
    options: BuildOptions,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
) -> ModelResult:
    """`check` for one model, except that a failure to build or run it is raised."""
    entry = Entry(content, read_model(content).signature(options.signature))
    specs = samples.input_specs(entry.signature)
    given = None if inputs is None else match_inputs(inputs, specs)
    if options.shape_dict is None:
        options = replace(options, shape_dict=dict(enumerate(spec.shape for spec in specs)))
    model = compile(content, cache=False, **vars(options))
    if given is None:
        calls = _usable(
            model, entry, [], samples.random_samples(model.inputs, entry.signature, seed)
        )
    else:
        model(*given)
        calls = _usable(model, entry, [given], samples.variations(given, model.inputs, seed))
    judge, notes = Judge(entry, calls, builder(options), tolerance), []
    if samples.prove_nothing(judge.expected, judge.tensors):
        others = samples.last_resorts(calls[0], model.inputs, seed)
        calls = _usable(model, entry, calls, others, wanted=None)
        judge = Judge(entry, calls, builder(options), tolerance)
        notes.append(f"{BLANK} on the first inputs, so random ones of other ranges were added")
    result = judge_model(model, judge, every_operator=True)
    if result.status == "passed" and samples.prove_nothing(judge.expected, judge.tensors):
        error = f"{BLANK} on all {len(calls)} inputs tried, which proves nothing; give real inputs"
        return replace(result, status="error", error=error)
    return replace(result, notes=(*notes, *result.notes))


def builder(options: BuildOptions) -> Build:
    """Builds the judge's edited copies of a model as the model itself was built."""

    def build(entry: Entry, shapes: Sequence[tuple[int, ...]]) -> CompiledModel:
        chosen = replace(
            options,
            shape_dict=dict(enumerate(shapes)),
            dtype_dict=None,
            signature=entry.signature.key,
        )
        return compile(entry.content, cache=False, **vars(chosen))

    return build


def judge_model(model: CompiledModel, judge: Judge, every_operator: bool = False) -> ModelResult:
    """Run the judge's calls from the initial state. After a mismatch, look for where it starts."""
    model.reset_state()
    actual = [list(model(*arrays).values()) for arrays in judge.calls]
    result = judge.verdict(actual, model.output_names.keys, every_operator)
    is_explained = result.status == "passed" or result.divergence or is_magnified([result.outputs])
    if is_explained or not isinstance(model.library, BuiltLibrary):
        return result
    try:
        call, rounding = judge.failed_call, judge.rounding
        values = (
            judge.chained(call) if rounding.operators else judge.values(rounding.computed)[call]
        )
        found = first_divergence(model.library, judge.calls[: call + 1], values, judge.tolerance)
        return replace(result, divergence=found)
    except Exception as error:
        return replace(result, error=f"the first divergence could not be found: {error}")


def _usable(
    model: CompiledModel,
    entry: Entry,
    calls: Sequence[Arrays],
    candidates: Iterable[Arrays],
    wanted: int | None = _CALLS,
) -> list[Arrays]:
    """`calls`, and then the made-up inputs that the model takes."""
    calls, refusals = list(calls), list[Exception]()
    for arrays in itertools.takewhile(lambda _: len(calls) != wanted, candidates):
        # LiteRT forgets its state when an input is resized.
        is_resized = calls and [x.shape for x in arrays] != [x.shape for x in calls[0]]
        if is_resized and model.library.manifest.states:
            continue
        try:
            _try(model, entry, arrays)
            calls.append(arrays)
        except (IndexError, LiteRTRefusesError) as error:
            refusals.append(error)
    if not calls:
        raise refusals[0]
    return calls


def _try(model: CompiledModel, entry: Entry, arrays: Arrays) -> None:
    """Ours runs first: it refuses a bad index, which LiteRT would use to write out of bounds."""
    try:
        model(*arrays)
    except (ValueError, RuntimeError):
        entry.answers([arrays])  # Refusing a shape is a fault only if LiteRT takes it.
        raise
    entry.answers([arrays])
