"""The verbs that produce something: `run` and `compile`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ...driver.compile import compile, export
from ...runtime import array_files
from ...runtime.model import CompiledModel
from . import display, options


def run(
    model: options.ModelOrLibrary,
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs", "-i", help="An .npz or .npy file, or a folder of them. Without it, random."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npz file, or a folder for a folder of inputs."),
    ] = None,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    carry: options.Carry = None,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    json: options.Json = False,
) -> None:
    """Run a model and summarise its outputs."""
    chosen = options.build_options(target, input_shapes, signature, threads, carry)
    options.refuse_overwrite(output, model, inputs)
    # Inputs are looked at first, so that a mistake in them does not cost a build.
    files = array_files.files_in(inputs, array_files.SUFFIXES) if inputs and inputs.is_dir() else []
    given = array_files.read_arrays(inputs) if inputs and not files else None
    with display.stages() as on_stage:
        compiled = compile(model, **vars(chosen), cache=cache, on_stage=on_stage)
    if files:
        _run_folder(compiled, files, output, json)
        return
    arrays = array_files.inputs_for(compiled.inputs, given, seed)
    start = time.perf_counter()
    try:
        outputs = compiled(*arrays)
    except (IndexError, ValueError) as error:
        if given is None:
            error.add_note("the inputs were random, so pass real ones with -i")
        elif not all(s.accepts(a.shape) for s, a in zip(compiled.inputs, arrays, strict=True)):
            error.add_note("to build for another shape, use --input-shapes")
        raise
    milliseconds = (time.perf_counter() - start) * 1e3
    if output:
        array_files.write_arrays(output, outputs)
    if json:
        summaries = list(map(display.summarise, compiled.outputs, outputs, outputs.values()))
        display.as_json(
            {"threads": compiled.threads, "first_run_ms": milliseconds, "outputs": summaries}
        )
        return
    display.outputs_table(compiled.outputs, outputs)
    display.line()
    device = "cpu:0" if compiled.library.native else compiled.device  # That imports TVM.
    display.line(
        f"Ran on {inputs or f'random inputs (seed {seed})'} in {milliseconds:.3g} ms "
        f"(first run, {device}, threads: {compiled.threads})."
    )
    if output:
        display.line(f"Wrote {output}.")


def _run_folder(model: CompiledModel, files: list[Path], output: Path | None, json: bool) -> None:
    from rich.progress import track

    from ...runtime.batch import run_files

    console = display.errors()
    jobs = track(
        run_files(model, files, output),
        "Running",
        total=len(files),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    failures = {str(job.source): display.explain(job.error) for job in jobs if job.error}
    if json:
        display.as_json({"files": len(files), "failures": failures})
    else:
        for source, problem in failures.items():
            display.note(
                f"error: {problem}" if source in problem else f"error: {source}: {problem}"
            )
        saved = f"outputs are in {output}" if output else "pass -o FOLDER to keep the outputs"
        display.line(f"Ran {len(files) - len(failures)} of {len(files)} files; {saved}.")
    if failures:
        raise typer.Exit(1)


def compile_to_file(
    model: options.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .so or .tar file. Without it, NAME.tvm.so, here."),
    ] = None,
    bundle: Annotated[
        Path | None,
        typer.Option(help="Write a folder that runs from C or NumPy, without this package."),
    ] = None,
    runtime: Annotated[
        Path | None,
        typer.Option(help="For a bundle, a folder with the target's TVM runtime libraries."),
    ] = None,
    target: options.Target = "llvm",
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    carry: options.Carry = None,
    cross_compiler: Annotated[
        str | None, typer.Option(help="The C compiler that links for another architecture.")
    ] = None,
    cache: options.Cache = True,
    json: options.Json = False,
) -> None:
    """Compile a model to one file, with its weights and names, or to a bundle."""
    from ...driver.bundle import write_bundle

    chosen = options.build_options(target, input_shapes, signature, threads, carry)
    if output and bundle:
        raise ValueError("--bundle names the output, so leave out --output")
    if runtime and not bundle:
        raise ValueError("--runtime is for a --bundle")
    # Python would take a plain NAME.so for an extension module, in place of a NAME.py beside it.
    output = bundle or output or Path(f"{model.stem}.tvm.so")
    options.refuse_overwrite(output, model)
    with display.stages() as on_stage:
        how: dict[str, Any] = {"cross_compiler": cross_compiler, "cache": cache}
        if bundle:
            written = write_bundle(model, bundle, chosen, runtime=runtime, on_stage=on_stage, **how)
        else:
            export(model, output, chosen, on_stage=on_stage, **how)
            written = [output]
    size = sum(path.stat().st_size for path in written)
    if json:
        display.as_json({"output": str(output), "bytes": size})
    else:
        display.line(f"Wrote {output} ({size / 1e6:.2f} MB).")
