"""The passes from a Relax module to executable code, in order."""

import os
from collections.abc import Callable
from pathlib import Path

import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.target import Target

from ..backends.backend import Pass
from ..backends.cpu import steps as cpu
from ..backends.gpu import steps as gpu
from ..backends.targets import TargetLike, resolve_target
from ..ir.origins import KernelReport, LayerChoice, Origins
from ..kernels.lowering import is_gpu, scheduling_after_fusion
from ..runtime.manifest import Manifest
from ..runtime.threads import on_one_thread, resolve_threads
from .bags import rewrite_bags
from .cancel_transposes import cancel_transposes
from .expand_compounds import expand_compounds
from .fold_constants import fold_constants
from .name_activations import name_activations
from .native import NativeEntries
from .order_bindings import order_bindings
from .resize_last import resize_last

__all__ = ["KernelReport", "LayerChoice", "compile_module", "pipeline"]

_OPAQUE_PATTERN = 8


def pipeline(
    target: TargetLike = "llvm",
    threads: int | None = None,
    report: list[KernelReport] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
) -> tvm.transform.Pass:
    """The pass for `relax_pipeline=`. Bind the weights first, so that it can pack them.

    `threads` is how many CPU threads to plan for; the code runs on any number. `report` receives
    one entry per kernel call, and `dump_dir` the module after each step.
    """
    return _pipeline(resolve_target(target), threads, report, dump_dir)


def _pipeline(
    target: Target,
    threads: int | None,
    report: list[KernelReport] | None,
    dump_dir: str | os.PathLike[str] | None = None,
    native: NativeEntries | None = None,
) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        with target, scheduling_after_fusion():
            for number, (name, step) in enumerate(_steps(target, threads, report, native).items()):
                mod = step(mod)
                if dump_dir is not None:
                    Path(dump_dir).mkdir(parents=True, exist_ok=True)
                    Path(dump_dir, f"{number:02}_{name}.py").write_text(mod.script())
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name="relay_sparse.pipeline")


def compile_module(
    mod: tvm.IRModule,
    target: TargetLike = "llvm",
    threads: int | None = None,
    report: list[KernelReport] | None = None,
    manifest: Manifest | None = None,
) -> tvm.runtime.Executable:
    """For a CPU, the entries that `manifest` describes become native functions too."""
    resolved = resolve_target(target)
    with resolved:
        if manifest and not is_gpu(resolved):
            native = NativeEntries(manifest, resolved)
            return native.build(_pipeline(resolved, threads, report, native=native)(mod))
        build = gpu.build if is_gpu(resolved) else relax.build
        return build(mod, resolved, relax_pipeline=pipeline(resolved, threads, report))


def _steps(
    target: Target,
    threads: int | None,
    report: list[KernelReport] | None,
    native: NativeEntries | None = None,
) -> dict[str, Pass]:
    origins = Origins()
    backend = (gpu if is_gpu(target) else cpu).backend(target, resolve_threads(threads), origins)

    def write_report(mod: tvm.IRModule) -> tvm.IRModule:
        if report is not None:
            report.extend(origins.kernels(mod))
        return mod

    return {
        "to_dataflow": _sequence(
            transform.DecomposeOpsForInference(), transform.ConvertToDataflow(1)
        ),
        "remember_source": origins.remember_source,
        "bags": lambda mod: rewrite_bags(mod, origins),
        "expand_compounds": lambda mod: expand_compounds(mod, backend.keeps),
        "fold_constants": lambda mod: fold_constants(mod, _evaluate),
        "name_activations": name_activations,
        "cancel_transposes": cancel_transposes,
        "resize_last": lambda mod: resize_last(mod, origins),
        **backend.layer_steps,
        "before_legalizing": origins.before_legalizing,
        "legalize": _sequence(
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            transform.LegalizeOps(),
            transform.AnnotateTIROpPattern(),
            _each_kernel(_unfusable_if_it_takes_scalars),
        ),
        "before_grouping": origins.before_grouping,
        "group": transform.FuseOps(fuse_opt_level=2),
        "after_grouping": origins.after_grouping,
        "order": order_bindings,
        "fuse": _sequence(transform.FuseTIR(), transform.RewriteDataflowReshape()),
        "report": write_report,
        "drop_unused": transform.DeadCodeElimination(),
        "schedule": _each_kernel(backend.schedule),
        "allocate": _sequence(*stock.dataflow_lower_passes(target)[1:]),
        **({"native_entries": native.translate} if native else {}),
        "plan_memory": _sequence(*backend.finalize),
        **({"share_weights": native.share_weights} if native else {}),
    }


def _unfusable_if_it_takes_scalars(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """FuseTIR fails on the scalar parameters that an extent such as `n * 8` brings."""
    takes_scalars = not all(map(tirx.is_buffer_var, function.params))
    return function.with_attr("op_pattern", _OPAQUE_PATTERN) if takes_scalars else function


def _sequence(*passes: tvm.transform.Pass) -> Pass:
    return tvm.transform.Sequential(list(passes))


def _each_kernel(schedule: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> Pass:
    return tirx.transform.prim_func_pass(
        lambda function, _mod, _context: schedule(function), opt_level=0, name="schedule"
    )


def _evaluate(mod: tvm.IRModule) -> list[tvm.runtime.Tensor]:
    """Run a module of constants here, whatever the target of the build that needs them."""
    host = resolve_target("llvm")
    steps = _steps(host, 1, None)
    del steps["fold_constants"]
    with host:
        for step in steps.values():
            mod = step(mod)
        executable = relax.build(mod, host, relax_pipeline=None)
    # TVM's own pool would pin the caller, and leave a forked child waiting for its workers.
    with on_one_thread():
        return list(relax.VirtualMachine(executable, tvm.cpu(), memory_cfg="naive")["main"]())
