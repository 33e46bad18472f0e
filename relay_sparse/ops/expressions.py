"""Relay's expression helpers. Everything that they make is a Relax value."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any as AnyValue

import numpy as np
import tvm
from tvm import relax, tirx

from ..kernels.scalars import INDEX, static_shape
from .registry import as_tensor, typed

Tuple = relax.Tuple

_NARROWED = {"int64": "int32", "float64": "float32"}
_extent_numbers = itertools.count()


def Any() -> tirx.Var:
    """An extent that is known only at run time."""
    return tirx.Var(f"any{next(_extent_numbers)}", INDEX)


class TensorType(relax.TensorType):
    """A tensor's shape and dtype; `None` in `shape` stands for `Any()`."""

    def __init__(self, shape: Sequence[AnyValue], dtype: str = "float32") -> None:
        extents = [Any() if extent is None else extent for extent in shape]
        super().__init__([e if isinstance(e, relax.Expr) else int(e) for e in extents], str(dtype))

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        shape = static_shape(self.shape.values)
        if shape is None:
            raise TypeError(f"{self} has an extent that is known only at run time")
        return shape


def var(
    name_hint: str,
    type_annotation: tvm.ir.Type | str | None = None,
    shape: Sequence[AnyValue] | None = None,
    dtype: str = "float32",
) -> relax.Var:
    """A named input. With neither a type nor a shape, it is a scalar."""
    if type_annotation is not None and shape is not None:
        raise ValueError("give either type_annotation or shape, not both")
    if isinstance(type_annotation, tvm.ir.Type):
        return relax.Var(name_hint, type_annotation)
    return relax.Var(
        name_hint, TensorType(() if shape is None else shape, type_annotation or dtype)
    )


def const(value: AnyValue, dtype: str | None = None) -> relax.Expr:
    """A constant. Without `dtype`, 64-bit values become 32-bit, as in Relay."""
    if isinstance(value, tvm.runtime.Tensor):
        return as_tensor(value, dtype)
    array = np.asarray(value)
    narrowed = array.astype(dtype or _NARROWED.get(array.dtype.name, array.dtype.name))
    if dtype is None and array.dtype.kind == "i" and not np.array_equal(narrowed, array):
        raise OverflowError('the constant does not fit int32; pass dtype="int64"')
    return as_tensor(narrowed)


def Function(
    params: Sequence[relax.Var],
    body: AnyValue,
    ret_type: tvm.ir.Type | None = None,
    attrs: dict[str, AnyValue] | None = None,
) -> relax.Function:
    """A function of `params`. A subexpression that is used twice is computed once."""
    builder = relax.BlockBuilder()
    with builder.function("main", list(params), attrs=attrs):
        with builder.dataflow():
            result = builder.emit_output(Tuple(body) if isinstance(body, list | tuple) else body)
        builder.emit_func_output(result)
    function = builder.get()["main"]
    if (
        ret_type is not None
        and relax.analysis.type_base_check(ret_type, function.ret_ty)
        == relax.analysis.BaseCheckResult.FAIL_L0
    ):
        raise TypeError(f"the body has type {function.ret_ty}, not {ret_type}")
    return function


def as_module(source: tvm.IRModule | relax.Expr) -> tvm.IRModule:
    """A module whose `main` is `source`, or computes it from its free variables."""
    if isinstance(source, tvm.IRModule):
        return source
    if not isinstance(source, relax.Function):
        source = Function(relax.analysis.free_vars(source), source)
    return tvm.IRModule({"main": source.with_attr("global_symbol", "main")})


def _binary(operator: Callable[[relax.Expr, relax.Expr], relax.Expr]) -> Callable[..., relax.Expr]:
    def apply(lhs: AnyValue, rhs: AnyValue) -> relax.Expr:
        tensors = [typed(side) for side in (lhs, rhs) if isinstance(side, relax.Expr)]
        dtype = str(tensors[0].ty.dtype) if tensors else None
        return typed(operator(as_tensor(lhs, dtype), as_tensor(rhs, dtype)))

    apply.__name__ = apply.__qualname__ = operator.__name__
    apply.__doc__ = f"Elementwise {operator.__name__}, with NumPy's broadcasting."
    return apply


add = _binary(relax.op.add)
subtract = _binary(relax.op.subtract)
multiply = _binary(relax.op.multiply)
divide = _binary(relax.op.divide)
