"""The verbs that report on a model: `inspect`, `check`, `bench` and `profile`.

Each imports what it needs when it is called, so that `run` starts quickly.
"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...driver.compile import build_model, is_library, require_runnable
from ...runtime import array_files
from ...runtime.files import write_text
from ...runtime.manifest import describe
from . import display, options

if TYPE_CHECKING:
    from ...frontends import SignatureSummary


def inspect(
    model: options.ModelOrLibrary,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs and operators, and the kernel chosen for each layer."""
    if is_library(model):
        _inspect_library(model, json)
        return
    from .. import inspection

    chosen = options.build_options(target, input_shapes, signature, threads)
    with display.stages() as on_stage:
        found = inspection.inspect(model, chosen, on_stage)
    if json:
        display.as_json(asdict(found))
        return
    for entry in found.summary.signatures:
        _show_signature(entry)
    counts = ", ".join(f"{count} {opcode}" for opcode, count in found.summary.opcodes.items())
    display.line(f"Operators: {counts or 'none'}")
    display.line(f"Unsupported: {', '.join(found.summary.unsupported) or 'none'}")
    if found.refusal:
        display.line(f"Cannot be built: {found.refusal}")
        return
    display.line(f"Kernel calls: {found.kernel_calls}")
    if found.layers:
        display.line()
        display.table(
            ["Layer", "Output", "Density>", "Kernel", "Why"],
            (
                [
                    layer.operator,
                    layer.tensor,
                    "" if layer.density is None else f"{layer.density:.0%}",
                    layer.method,
                    layer.reason,
                ]
                for layer in found.layers
            ),
        )


def _show_signature(entry: "SignatureSummary") -> None:
    rows = []
    for role, tensors in (("input", entry.inputs), ("output", entry.outputs)):
        for tensor in tensors:
            kind = describe(tensor.dtype, tensor.shape)
            if None in tensor.shape_signature:
                kind += f", open as {describe('', tensor.shape_signature)}"
            if tensor.scale is not None:
                kind += f", scale {tensor.scale:.6g}, zero point {tensor.zero_point}"
            rows.append([role, tensor.name, tensor.alias or "", kind])
    if entry.key is not None:
        display.line(f"Signature: {entry.key}")
    display.table(["", "Tensor", "Signature name", "Type"], rows)
    display.line()


def _inspect_library(path: Path, json: bool) -> None:
    from ...runtime.library import load_module

    manifest = load_module(path, check_cpu=False).manifest
    if json:
        display.as_json(asdict(manifest))
        return
    for entry in manifest.entries:
        if manifest.others:
            display.line(f"Signature: {entry.signature}")
        roles = {"input": entry.inputs + entry.weights, "output": entry.outputs}
        display.table(
            ["", "Tensor", "Signature name", "Type"],
            ([role, s.name, s.alias or "", s.describe()] for role in roles for s in roles[role]),
        )
        display.line()
    for key, reason in manifest.refused:
        display.line(f"Signature {key} was not built: {reason}")
    features = " ".join(manifest.cpu_features)
    display.line(f"Built for: {manifest.target} on {manifest.architecture} {features}".rstrip())


def check(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A .tflite file, or a folder of them.")
    ],
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs", "-i", help="An .npz or .npy file. Without it, MODEL's own .npz, or random."
        ),
    ] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML to this file.")] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The error allowed, as a share of the largest value.")
    ] = 1e-4,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds allowed per model.")] = 600,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Compare outputs with LiteRT's, and name the first tensor that differs."""
    from ..conformance import checking

    chosen = options.build_options(target, input_shapes, signature, threads)
    options.refuse_overwrite(junit, model, inputs)
    given = array_files.read_arrays(inputs) if inputs else None
    display.note("Checking...")
    report = checking.check(
        model,
        given,
        **vars(chosen),
        tolerance=tolerance,
        seed=seed,
        isolate=True,
        timeout=timeout,
        on_result=lambda result: None if json else print(result, flush=True),
    )
    if junit:
        write_text(junit, report.junit_xml())
    if json:
        display.as_json(report.to_dict())
    else:
        display.line(report.summary())
    if not report.passed:
        raise typer.Exit(1)


def bench(
    model: options.ModelOrLibrary,
    inputs: options.Inputs = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each runtime.")] = 1.0,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    json: options.Json = False,
) -> None:
    """Measure latency and memory, beside LiteRT if it is installed."""
    from .. import bench as measure

    chosen = options.build_options(target, input_shapes, signature, threads)
    given = array_files.read_arrays(inputs) if inputs else None
    with display.stages() as on_stage:
        result = measure.bench(
            model, chosen, given, seconds=seconds, seed=seed, cache=cache, on_stage=on_stage
        )
    if json:
        display.as_json(asdict(result))
        return
    display.table(
        ["", "Median (ms)>", "10% (ms)>", "90% (ms)>", "Runs>", "Memory (MB)>"],
        (
            [
                name,
                *(f"{time:.4g}" for time in (row.median_ms, row.p10_ms, row.p90_ms)),
                row.runs,
                f"{row.memory_bytes / 1e6:.1f}",
            ]
            for name, row in result.measurements.items()
        ),
    )
    display.line()
    ratio = f"{result.speedup:.2f}x LiteRT's speed. " if result.speedup else ""
    display.line(f"{ratio}NumPy to NumPy, threads: {result.threads}.")
    if result.note:
        display.line(result.note)


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    csv: Annotated[Path | None, typer.Option(help="Also write CSV to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace here.")] = None,
    sort: Annotated[bool, typer.Option(help="Slowest first, or in the order run.")] = True,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Time each kernel, labelled with the operators that it computes."""
    from .. import debug_executor

    chosen = options.build_options(target, input_shapes, signature, threads)
    for path in (csv, trace):
        options.refuse_overwrite(path, model, inputs)
    given = array_files.read_arrays(inputs) if inputs else None
    require_runnable(target)
    with display.stages() as on_stage:
        module = debug_executor.create(None, build_model(model, chosen, on_stage), None)
        for slot, array in enumerate(array_files.inputs_for(module.module.slots, given, seed)):
            module.set_input(slot, array)
        on_stage("Timing")
        report = module.profile()
    if csv:
        write_text(csv, report.csv())
    if trace:
        write_text(trace, report.chrome_trace())
    if json:
        print(report.json())
    else:
        display.show(report.rich_table(sort=sort, aggregate=sort))
