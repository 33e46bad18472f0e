"""Compute at build time whatever depends on constants alone.

TVM's FoldConstant compiles each operator by itself; this pass needs one build, and none at all for
the rearrangements that weights usually go through.
"""

import math
from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax

from ..ir.graph import Dataflow, Replacement, Var, operands, rewrite, shape_of
from ..kernels.scalars import substitute
from ..ops.registry import constant_array

# A fill or a broadcast may be cheaper to run than to store.
_GROWTH_LIMIT = 1 << 22


def _rearranged(name: str, call: relax.Call, source: np.ndarray) -> np.ndarray | None:
    if name == "permute_dims":
        axes = call.attrs.axes
        return source.transpose(None if axes is None else [int(axis) for axis in axes])
    if (
        name in ("reshape", "expand_dims", "squeeze", "flatten")
        and (shape := shape_of(call)) is not None
    ):
        return source.reshape(shape)
    return None


def fold_constants(
    mod: tvm.IRModule, evaluate: Callable[[tvm.IRModule], list[tvm.runtime.Tensor]]
) -> tvm.IRModule:
    """`evaluate` runs a module's `main`, which takes nothing and returns a tuple, on this CPU."""
    return rewrite(mod, lambda graph: _plan(graph, evaluate))


def _plan(
    graph: Dataflow, evaluate: Callable[[tvm.IRModule], list[tvm.runtime.Tensor]]
) -> dict[Var, Replacement]:
    known: dict[Var, relax.Expr] = {}
    pending: dict[Var, relax.Expr] = {}
    for var, value in graph.values.items():
        if not all(used in known or used in pending for used in operands(value)):
            continue
        value = _bound(value, known)
        name = graph.op_name(var)
        if constant_array(value) is not None:
            known[var] = value
        elif (
            name
            and value.args
            and (source := constant_array(value.args[0])) is not None
            and (array := _rearranged(name, value, source)) is not None
        ):
            known[var] = relax.const(array.copy(), str(array.dtype))
        elif _is_foldable(name, var, value):
            pending[var] = value

    wanted = [
        v
        for v in pending
        if graph.escapes(v) or any(user not in pending for user in graph.users(v))
    ]
    if wanted:
        builder = relax.BlockBuilder()
        with builder.function("main", []):
            with builder.dataflow():
                for var, value in pending.items():
                    builder.emit_normalized(relax.VarBinding(var, value))
                results = builder.emit_output(relax.Tuple(wanted))
            builder.emit_func_output(results)
        known.update(zip(wanted, map(relax.const, evaluate(builder.get())), strict=True))

    def replacement(value: relax.Expr) -> Replacement:
        return lambda _: value

    changed = {user for var in known for user in graph.users(var) if user in graph.values}
    bound = {var: _bound(graph.values[var], known) for var in changed}
    return {var: replacement(value) for var, value in (bound | known).items()}


def _bound(value: relax.Expr, known: dict[Var, relax.Expr]) -> relax.Expr:
    return substitute(value, known) if any(used in known for used in operands(value)) else value


def _is_foldable(name: str, var: Var, value: relax.Expr) -> bool:
    shape = shape_of(var)
    if not name or name.startswith("call_") or shape is None or not value.op.get_attr("FLegalize"):
        return False
    tensors = [
        arg
        for field in value.args
        for arg in (field.fields if isinstance(field, relax.Tuple) else [field])
    ]
    read = sum(math.prod(shape_of(tensor) or ()) for tensor in tensors)
    return math.prod(shape) <= max(read, _GROWTH_LIMIT)
