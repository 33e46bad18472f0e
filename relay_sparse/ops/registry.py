"""The one place that talks to TVM's operator registry, and helpers for type relations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tvm
from tvm import relax, tirx

from ..kernels.scalars import INDEX, Expr, folded
from ..kernels.tvm_private import set_type

# infer(call) gives the result's type; lower(builder, call) gives the call to a kernel.
Infer = Callable[[relax.Call], tvm.ir.Type]
Lower = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]

PREFIX = "relax.relay_sparse."


class Operator:
    """A registered Relax operator. Calling it makes a typed call, or raises on a bad argument."""

    # Fits a portable kernel to the current target. `backends.standalone` sets it.
    fit_to_target: ClassVar[Callable[[tirx.PrimFunc], tirx.PrimFunc]] = lambda kernel: kernel

    def __init__(self, name: str, infer: Infer, lower: Lower) -> None:
        self.name = PREFIX + name
        self._lower = lower
        attributes = {
            "FInferType": lambda call, _context: self._result_type(call),
            "FLegalize": self._legalize,
            "FPurity": True,
            "RequiresArgumentShapes": False,
        }
        for key, value in attributes.items():
            tvm.ir.register_op_attr(self.name, key, value)
        self.op = tvm.ir.Op.get(self.name)
        self._infer = infer

    def __call__(self, *args: relax.Expr, attrs: tvm.ir.Attrs | None = None) -> relax.Call:
        operands = [typed(arg) for arg in args]
        result = self._result_type(relax.Call(self.op, operands, attrs))
        return relax.Call(self.op, operands, attrs, ret_ty=result)

    def _result_type(self, call: relax.Call) -> tvm.ir.Type:
        result = self._infer(call)
        return _rank_only(result) if any(map(_lacks_extents, call.args)) else result

    def _legalize(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        lowered = self._lower(builder, self._with_extents(builder, call))
        if isinstance(lowered, relax.Call) and lowered.op.name == "relax.call_tir":
            name = lowered.args[0]
            builder.update_func(name, Operator.fit_to_target(builder.get()[name]))
        return lowered

    def _with_extents(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Call:
        if not any(map(_lacks_extents, call.args)):
            return call
        return self(*(with_extents(builder, arg) for arg in call.args), attrs=call.attrs)


class Compound(Operator):
    """An operator that is defined by other operators, which `define(builder, call)` emits.

    It keeps its name until a backend has seen it. If no rule takes it whole, it becomes its
    definition, and the parts get kernels of their own.
    """

    by_op: ClassVar[dict[tvm.ir.Op, "Compound"]] = {}

    def __init__(self, name: str, infer: Infer, define: Lower) -> None:
        super().__init__(name, infer, define)
        self.by_op[self.op] = self

    def expand(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return self._lower(builder, self._with_extents(builder, call))

    def _legalize(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return self.expand(builder, call)


@dataclass(frozen=True)
class Operand:
    """What a type relation needs of a tensor: extents are ints or symbolic expressions."""

    shape: Sequence[Expr]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)


def operand(value: relax.Expr, name: str) -> Operand:
    """The shape and dtype of the argument called `name`."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType):
        raise TypeError(f"{name} must be a tensor, not {kind}")
    if kind.ndim < 0 or kind.dtype is None:
        raise TypeError(f"{name} needs a known rank and dtype")
    extents = fresh_extents(kind.ndim) if _lacks_extents(value) else kind.shape.values
    return Operand([folded(extent) for extent in extents], str(kind.dtype))


def fresh_extents(rank: int) -> list[Expr]:
    return [tirx.Var("extent", INDEX) for _ in range(rank)]


def with_extents(builder: relax.BlockBuilder, value: relax.Expr) -> relax.Expr:
    """`value`, with a symbolic name for each extent that only run time knows."""
    if not _lacks_extents(value):
        return value
    return builder.match_cast(value, tensor_type(fresh_extents(value.ty.ndim), value.ty.dtype))


def _lacks_extents(value: relax.Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and not isinstance(
        value.ty.shape, relax.ShapeExpr
    )


def _rank_only(kind: tvm.ir.Type) -> tvm.ir.Type:
    if isinstance(kind, tvm.ir.TupleType):
        return tvm.ir.TupleType([_rank_only(field) for field in kind.fields])
    return relax.TensorType(ndim=kind.ndim, dtype=kind.dtype)


def tensor_type(shape: Sequence[Expr], dtype: str) -> relax.TensorType:
    return relax.TensorType(list(shape), dtype)


def typed(value: relax.Expr) -> relax.Expr:
    """`value` with its type filled in; a bare `relax.op` call has none until it is emitted."""
    if not value.ty.is_missing():
        return value
    builder = relax.BlockBuilder()
    with builder.testing_scope([]):
        inferred = builder.normalize(value).ty
    if isinstance(value, relax.Call):
        return relax.Call(value.op, value.args, value.attrs, value.ty_args, ret_ty=inferred)
    set_type(value, inferred)
    return value


def as_tensor(value: Any, dtype: str | None = None) -> relax.Expr:
    """A Relax value as it is; a number, list or array as a constant."""
    if isinstance(value, relax.Expr):
        return typed(value)
    if isinstance(value, tvm.runtime.Tensor):
        value = value.numpy()
    array = np.asarray(value, dtype=dtype)
    return relax.const(array, str(array.dtype))


def constant_array(value: relax.Expr) -> np.ndarray | None:
    """A view of a constant tensor's elements, or None for any other value."""
    if isinstance(value, tvm.ir.GenericConst) and isinstance(value.value, tvm.runtime.Tensor):
        return np.from_dlpack(value.value)
    return None
