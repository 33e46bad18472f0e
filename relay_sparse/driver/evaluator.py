"""`create_executor`: evaluate an expression without keeping a library."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.runtime import Device, Tensor

from ..backends.targets import TargetLike
from ..ops.expressions import as_module
from ..runtime.model import order_arguments
from ..runtime.trace import traced
from .build import build

_KINDS = ("graph", "aot", "debug", "vm")


class Evaluator:
    """All kinds run the same code and allow dynamic shapes.

    "graph" and "aot" return CPU tensors, and the others tensors on the device. "debug" instruments
    the VM: it waits for each kernel, and a failure says which kernel it came from.
    """

    def __init__(
        self,
        kind: str,
        mod: tvm.IRModule | None,
        device: Device | None,
        build_options: dict[str, Any],
    ) -> None:
        self.kind = kind
        self.mod = mod
        self.device = device
        self._build_options = build_options

    def evaluate(self, expr: Any = None, binds: Mapping[relax.Var, Any] | None = None) -> Any:
        """A callable for None (the module's `main`), a function or a global; else the value."""
        if expr is None and self.mod is None:
            raise ValueError("give evaluate() an expression, or create_executor() a module")
        is_function = expr is None or isinstance(expr, relax.Function | tvm.ir.GlobalVar)
        mod = self._module_for(expr)
        if binds:
            values = {
                variable: value if isinstance(value, relax.Expr) else relax.const(value)
                for variable, value in binds.items()
            }
            mod["main"] = mod["main"].bind_params(values)
        call = self._callable(mod)
        return call if is_function else call()

    def _module_for(self, expr: Any) -> tvm.IRModule:
        if self.mod is None:
            return as_module(expr).clone()
        mod = as_module(self.mod).clone() if expr is None else self.mod.clone()
        if expr is not None:
            function = mod[expr] if isinstance(expr, tvm.ir.GlobalVar) else expr
            mod["main"] = as_module(function)["main"].with_attr("global_symbol", "main")
        return mod

    def _callable(self, mod: tvm.IRModule) -> Callable[..., Any]:
        library = build(mod, **self._build_options)
        instantiate = library.instantiate_vm if self.kind == "debug" else library.instantiate
        executor: Any = instantiate(self.device)
        result_type = library.ir_mod["main"].ret_ty
        home = tvm.cpu() if self.kind in ("graph", "aot") else executor.device

        def call(*arrays: Any, **named: Any) -> Any:
            with executor.lock:
                for slot, array in enumerate(order_arguments(executor.input_names, arrays, named)):
                    executor.set_input(slot, array)
                with traced(executor) if self.kind == "debug" else contextlib.nullcontext():
                    copies = [output.copyto(home) for output in executor.run()]
            if executor.manifest.states:
                return copies[0] if len(copies) == 1 else copies
            return _nest(result_type, iter(copies))

        return call


def _nest(ty: tvm.ir.Type, tensors: Iterator[Tensor]) -> Any:
    if isinstance(ty, relax.TupleType):
        return [_nest(field, tensors) for field in ty.fields]
    return next(tensors)


def create_executor(
    kind: str = "debug",
    mod: tvm.IRModule | None = None,
    device: Device | None = None,
    target: TargetLike = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
) -> Evaluator:
    if kind not in _KINDS:
        raise RuntimeError(f"unknown executor kind {kind!r}; expected one of {_KINDS}")
    return Evaluator(kind, mod, device, {"target": target, "params": params, "threads": threads})
