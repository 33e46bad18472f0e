"""`build`: from a Relax module and its weights to a library."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.runtime import Tensor
from tvm.target import Target

from ..backends.gpu.export import export_options
from ..backends.targets import TargetLike, resolve_target
from ..ops.expressions import as_module
from ..passes.pipeline import KernelReport, compile_module
from ..runtime.arrays import checked
from ..runtime.files import PathLike
from ..runtime.library import Library
from ..runtime.locks import BUILD_LOCK, new_executor_lock
from ..runtime.native import NativeCode
from ..runtime.threads import resolve_threads
from ..runtime.vm_files import built_code
from .linking import write_library
from .manifest_writer import library_manifest, make_manifest, model_description, with_manifest


class BuiltLibrary(Library):
    """What `build` returns: a library that can be exported, and that knows its source.

    `ir_mod` is the source with its weights bound, and `kernels` lists the kernel calls in order.
    """

    def __init__(
        self,
        ir_mod: tvm.IRModule,
        target: Target,
        threads: int | None = None,
        name: str = "default",
    ) -> None:
        manifest = library_manifest(ir_mod, target, threads)
        self.ir_mod = ir_mod
        self.target = target
        self.kernels: list[KernelReport] = []
        with BUILD_LOCK:
            self.executable = compile_module(
                with_manifest(ir_mod, manifest),
                target,
                threads=threads,
                report=self.kernels,
                manifest=manifest,
            )
        super().__init__(self.executable.mod, manifest, name)
        self._jit_lock, self._needs_jit = new_executor_lock(), target.kind.name == "llvm"

    @property
    def native(self) -> NativeCode | None:
        with self._jit_lock:
            if self._needs_jit:  # LLVM compiles the module now.
                self._native, self._needs_jit = built_code(self.runtime_module), False
        return self._native

    def export_library(
        self, file_name: PathLike, fcompile: Any = None, addons: Any = None, **options: Any
    ) -> None:
        """Write code, weights and names to one file. The options are those of TVM's method."""
        options = export_options(self.runtime_module, self.target) | options
        write_library(self.runtime_module, file_name, fcompile, addons, **options)

    # Relay's factory comes apart into a graph, a library and weights. Here all are one object.

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name == "debug_create":
            return lambda module_name, device: self[module_name](device)
        return self.get_graph_json if name == "get_graph_json" else super().__getitem__(name)

    def get_lib(self) -> "BuiltLibrary":
        return self

    def get_params(self) -> dict[str, Tensor]:
        """Empty: bound weights are packed into the library, and need no loading."""
        return {}

    def get_graph_json(self) -> str:
        """The inputs and the kernel calls, in order."""
        nodes = [{"op": "null", "name": spec.name} for spec in self.manifest.inputs]
        nodes += [{"op": "tvm_op", "name": kernel.name} for kernel in self.kernels]
        return json.dumps({"nodes": nodes})

    get_executor_config = get_graph_json
    lib = module = property(get_lib)
    params = property(get_params)
    graph_json = property(get_graph_json)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph_json, self.lib, self.params))


def build(
    ir_mod: Any,
    target: TargetLike | None = None,
    target_host: TargetLike | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    threads: int | None = None,
) -> BuiltLibrary:
    """Compile a module, function or expression.

    `params` become constants, which lets the compiler pack them and skip their zeros. `threads`
    is the number that the library runs on; by default, all the cores of the machine that runs it.
    """
    if threads is not None:
        resolve_threads(threads)
    resolved = resolve_target(target or Target.current() or "llvm")
    if target_host is not None and resolved.kind.name != "llvm":
        resolved = resolved.with_host(resolve_target(target_host))
    mod, bound = _bind(as_module(ir_mod), params or {}, resolved)
    library = BuiltLibrary(mod, resolved, threads, mod_name)
    library.bound_params = bound
    return library


def _bind(
    mod: tvm.IRModule, params: Mapping[str, Any], target: Target
) -> tuple[tvm.IRModule, dict[str, Tensor]]:
    """Bind the entries of `params` that `main` takes. As in Relay, the rest are ignored."""
    main = mod["main"]
    manifest = make_manifest(main, target, None)
    specs = (*manifest.inputs, *manifest.states, *manifest.weights)
    # Of an imported model, only the weights: its inputs and states are part of its description.
    first = len(specs) - len(manifest.weights) if model_description(main) else 0
    values = {}
    for parameter, spec in list(zip(main.params, specs, strict=True))[first:]:
        if parameter.name in params:
            value = checked(params[parameter.name], spec, parameter.name)
            # A copy, so that the library does not change with the caller's array.
            values[parameter] = tvm.runtime.tensor(value)
    if values:
        mod = mod.clone()
        mod["main"] = main.bind_params({key: relax.const(value) for key, value in values.items()})
    return mod, {parameter.name: value for parameter, value in values.items()}
