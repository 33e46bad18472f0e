"""What the rewrites share: a view of a block's bindings, and a way to replace some of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..kernels.scalars import Expr, folded, static_shape
from ..kernels.tvm_private import dataflow_block
from ..ops.registry import PREFIX, constant_array

Var = Any
# Emits what it needs and returns the binding's new value, or None to drop the binding.
Replacement = Callable[[relax.BlockBuilder], relax.Expr | None]
RESHAPES = ("reshape", "expand_dims", "squeeze")


class Dataflow:
    """The bindings of one dataflow block, by variable."""

    def __init__(self, block: relax.BindingBlock) -> None:
        self.values: dict[Var, relax.Expr] = {}
        self._users: dict[Var, list[Var]] = defaultdict(list)
        self._positions: dict[Var, int] = {}
        for binding in block.bindings:
            self._positions[binding.var] = len(self._positions)
            if isinstance(binding, relax.VarBinding):
                self.values[binding.var] = binding.value
            for used in operands(binding.value):
                self._users[used].append(binding.var)

    def position(self, var: Var) -> int:
        """Where in the block `var` is bound; -1 if before it."""
        return self._positions.get(var, -1)

    def users(self, var: Var) -> list[Var]:
        return self._users.get(var, [])

    @staticmethod
    def escapes(var: Var) -> bool:
        """Whether code after the block may read `var`."""
        return not isinstance(var, relax.DataflowVar)

    def sole_user(self, var: Var) -> Var | None:
        users = self.users(var)
        return users[0] if len(users) == 1 and not self.escapes(var) else None

    def op_name(self, var: Var) -> str:
        """The operator that makes `var`, such as "nn.conv2d" or, for ours, "sparse.sum"."""
        value = self.values.get(var)
        if not (isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)):
            return ""
        return str(value.op.name).replace(PREFIX, "sparse.").removeprefix("relax.")

    def call(self, var: Var, *names: str) -> relax.Call | None:
        return self.values[var] if self.op_name(var) in names else None

    def unreshaped(self, var: Var) -> Var:
        """The earliest variable that holds the same elements in the same order."""
        while self.op_name(var) in RESHAPES and isinstance(self.values[var].args[0], relax.Var):
            var = self.values[var].args[0]
        return var

    def constant(self, value: relax.Expr) -> np.ndarray | None:
        return constant_array(self.values.get(value, value))


def operands(value: relax.Expr) -> list[Var]:
    """The variables that `value` reads, each once."""
    return list(relax.analysis.free_vars(value))


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def extents_of(value: relax.Expr) -> list[Expr] | None:
    """The shape of a tensor, as integers and symbolic expressions."""
    kind = value.ty
    if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
        return [folded(extent) for extent in kind.shape.values]
    return None


def shape_of(value: relax.Expr) -> tuple[int, ...] | None:
    """The shape of a tensor, if it is known at build time."""
    extents = extents_of(value)
    return None if extents is None else static_shape(extents)


def rewrite(
    mod: tvm.IRModule, plan: Callable[[Dataflow], Mapping[Var, Replacement]]
) -> tvm.IRModule:
    """Apply `plan` to every dataflow block. A replaced binding keeps its variable."""
    builder = relax.BlockBuilder(mod)
    for name, function in mod.functions_items():
        if not isinstance(function, relax.Function):
            continue
        builder.begin_scope(function.params)
        blocks = [_rewritten(builder, block, plan) for block in function.body.blocks]
        builder.end_scope()
        body = builder.normalize(relax.SeqExpr(blocks, function.body.body))
        updated = relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )
        builder.update_func(name, relax.analysis.remove_all_unused(updated))
    return builder.get()


def _rewritten(
    builder: relax.BlockBuilder,
    block: relax.BindingBlock,
    plan: Callable[[Dataflow], Mapping[Var, Replacement]],
) -> relax.BindingBlock:
    replacements = plan(Dataflow(block)) if isinstance(block, relax.DataflowBlock) else {}
    if not replacements:
        return block

    def emit() -> None:
        for binding in block.bindings:
            if binding.var not in replacements:
                builder.emit_normalized(binding)
            elif (value := replacements[binding.var](builder)) is not None:
                builder.emit_normalized(relax.VarBinding(binding.var, builder.normalize(value)))

    return dataflow_block(builder, emit)


def dtype_name(value: relax.Expr) -> str:
    """The dtype of a tensor; empty for any other value."""
    return str(value.ty.dtype) if isinstance(value.ty, relax.TensorType) else ""
