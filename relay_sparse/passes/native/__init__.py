"""Compiles each entry of a CPU library to one native function, beside the VM's own.

The two share the kernels and the weights. The VM serves the stock runtime, RPC and debugging, and
the hand-written functions that use more of Relax than is translated here.
"""

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ...backends.targets import architecture
from ...runtime.manifest import Manifest
from . import direct_calls, interface
from .code import Functions
from .program import NotNativeError
from .translate import EntryProgram, Shared

_ARCHITECTURES = ("x86_64", "aarch64", "riscv64")  # 64-bit and little-endian.
_TIR_PIPELINE = "relay_sparse.native"
# Our kernels size their own scratch memory, and LLVM moves their conditions and rewrites their
# indices. These passes would only take a third of a build.
_IDLE_PASSES = (
    "s_tir.CompactBufferAllocation",
    "s_tir.HoistIfThenElse",
    "s_tir.RenormalizeSplitPattern",
)


class NativeEntries:
    """Two steps of the Relax pipeline, and then the build of what that gives."""

    def __init__(self, manifest: Manifest, target: Target) -> None:
        self._manifest, self._target = manifest, target
        self._functions = Functions()
        self._shared: Shared | None = None

    def translate(self, mod: tvm.IRModule) -> tvm.IRModule:
        """Read the module once tensors are allocated explicitly, and before they are planned."""
        if architecture(self._target) not in _ARCHITECTURES:
            return mod
        functions = self._functions
        reserve = functions.private(interface.reserve, size="float64")
        shared = Shared(mod, reserve, functions.private(interface.handle_signals))
        try:
            entries = [EntryProgram(shared, each) for each in self._manifest.entries]
        except NotNativeError:
            return mod
        names = [functions.add(f"entry.{i}", x.function()) for i, x in enumerate(entries)]
        interface.add_interface(functions, shared, self._manifest, names)
        self._shared = shared
        return mod

    def share_weights(self, mod: tvm.IRModule) -> tvm.IRModule:
        return self._shared.weights.share_with_vm(mod) if self._shared else mod

    def build(self, mod: tvm.IRModule) -> tvm.runtime.Executable:
        """The caller holds the build lock, since TVM takes a pipeline only by its name."""
        if self._shared is None:
            return relax.build(mod, self._target, relax_pipeline=None)
        kernels, exposed = self._shared.kernels, self._shared.exposed
        lower, finish_host, finish_device = tirx.get_tir_pipeline("default")

        def lower_and_add(kernels_only: tvm.IRModule) -> tvm.IRModule:
            with _without_idle_passes():
                lowered, added = (
                    dict(lower(kernels_only).functions.items()),
                    self._functions.defined,
                )
            for name, function in lowered.items():
                if kernel := kernels.get(name.name_hint):
                    lowered[name], added[kernel.name] = direct_calls.split(
                        function, kernel.name, checks=kernel.name in exposed
                    )
            lowered |= {name: f.with_attr("target", self._target) for name, f in added.items()}
            return tvm.IRModule(lowered, attrs=kernels_only.attrs)

        if not any(isinstance(function, tirx.PrimFunc) for function in mod.functions.values()):
            # Relax builds no native code for a module without kernels.
            mod["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(
                "global_symbol", "nothing"
            )
        tirx.register_tir_pipeline(
            _TIR_PIPELINE, lambda: (lower_and_add, finish_host, finish_device)
        )
        try:
            return relax.build(mod, self._target, relax_pipeline=None, tir_pipeline=_TIR_PIPELINE)
        finally:
            tirx.register_tir_pipeline(_TIR_PIPELINE, None)


def _without_idle_passes() -> tvm.transform.PassContext:
    context = tvm.transform.PassContext.current()
    disabled = [*context.disabled_pass, *_IDLE_PASSES]
    return tvm.transform.PassContext(
        context.opt_level, list(context.required_pass), disabled, config=dict(context.config)
    )
