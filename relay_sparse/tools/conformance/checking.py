"""Compares a compiled model with LiteRT."""

import operator
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...driver.compile import BuildOptions, build_model, is_library, model_bytes, require_runnable
from ...frontends.model import Signature
from ...frontends.reader import read_model
from ...runtime.array_files import files_in, match_inputs, random_inputs
from ...runtime.manifest import TensorSpec
from .. import isolation
from . import litert
from .compare import Comparison, compare
from .divergence import first_divergence
from .report import ModelResult, Report

DEFAULT_TOLERANCE = 1e-4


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
    inputs of NAME.tflite come from NAME.npz if that exists, and otherwise from `seed`.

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
    try:
        return _compare_model(name, model_bytes(source), inputs, options, tolerance, seed)
    except Exception as error:
        return ModelResult(name, "error", error=f"{type(error).__name__}: {error}")


def _compare_model(
    name: str, content: bytes, inputs: Any, options: BuildOptions, tolerance: float, seed: int
) -> ModelResult:
    signature = read_model(content).signature(options.signature)
    arrays = None if inputs is None else match_inputs(inputs, _input_specs(signature))
    if arrays is not None and options.shape_dict is None:
        options = replace(options, shape_dict=_open_shapes(signature, arrays))
    library = build_model(content, options)
    executor = library.instantiate()
    arrays = random_inputs(executor.slots, seed) if arrays is None else arrays
    for slot, array in enumerate(arrays):
        executor.set_input(slot, array)
    # Ours runs first: it refuses a bad index, which LiteRT would use to write out of bounds.
    actual = [output.numpy() for output in executor.run()]

    def compared(expected: list[np.ndarray], others: list[list[np.ndarray]]) -> list[Comparison]:
        comparisons = []
        for position, key in enumerate(executor.output_names.keys):
            tensor = signature.subgraph.tensors[signature.subgraph.outputs[position]]
            # How far apart two class numbers or indices are says nothing about rounding.
            is_real = tensor.quantization or expected[position].dtype.kind in "fc"
            spread = [outputs[position] for outputs in others] if is_real else []
            comparisons.append(
                compare(key, actual[position], expected[position], tolerance, spread)
            )
        return comparisons

    answers = _answers(content, signature, arrays)
    kernels, expected = next(answers)
    outputs = compared(expected, [])
    if not all(output.matches for output in outputs):
        outputs = compared(expected, [other for _, other in answers])
    if all(output.matches for output in outputs):
        return ModelResult(name, "passed", tuple(outputs))
    result = ModelResult(name, "mismatch", tuple(outputs))
    try:
        shapes = [array.shape for array in arrays]
        oracle = litert.Interpreter(content, signature, shapes, kernels, keep_all_tensors=True)
        oracle(*arrays)
        return replace(result, divergence=first_divergence(library, executor, oracle, tolerance))
    except Exception as error:
        return replace(result, error=f"the first divergence could not be found: {error}")


def _answers(
    content: bytes, signature: Signature, arrays: Sequence[np.ndarray]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """The outputs of each set of LiteRT's kernels that can run the model."""
    failures = []
    for kernels in litert.KERNEL_SETS:
        try:
            # The reference kernels abort the process on some valid models.
            call = isolation.call if kernels == "reference" else operator.call
            yield kernels, call(_answer, content, signature.key, arrays, kernels)
        except (RuntimeError, ValueError) as error:
            failures.append(error)
    if len(failures) == len(litert.KERNEL_SETS):
        raise RuntimeError(f"LiteRT cannot run the model: {failures[0]}")


def _answer(
    content: bytes, key: str | None, arrays: Sequence[np.ndarray], kernels: str
) -> list[np.ndarray]:
    signature, shapes = read_model(content).signature(key), [array.shape for array in arrays]
    return litert.Interpreter(content, signature, shapes, kernels)(*arrays)


def _input_specs(signature: Signature) -> list[TensorSpec]:
    tensors = [signature.subgraph.tensors[index] for index in signature.subgraph.inputs]
    return [
        TensorSpec(
            tensor.name, signature.inputs.get(tensor.index), tensor.shape_signature, tensor.dtype
        )
        for tensor in tensors
    ]


def _open_shapes(signature: Signature, arrays: Sequence[np.ndarray]) -> dict[int, tuple[int, ...]]:
    """The arrays' shapes, where they differ from the stored ones only in open dimensions."""
    return {
        position: array.shape
        for position, (spec, array) in enumerate(zip(_input_specs(signature), arrays, strict=True))
        if spec.accepts(array.shape)
    }
