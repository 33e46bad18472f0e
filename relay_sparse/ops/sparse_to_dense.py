"""The `sparse_to_dense` operator."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm_ffi.dataclasses import py_class

from ..kernels import sparse_to_dense as compute
from ..kernels.scalars import estimate, provably_different, static
from .registry import (
    Operand,
    Operator,
    as_tensor,
    fresh_extents,
    operand,
    tensor_type,
    with_extents,
)
from .shapes import expect_shape, read_shape, shape_argument

_SHAPE = "sparse_to_dense: output_shape"
_ENTRY_COST = 16  # working on one entry takes as long as on this many elements of the dense result
_ASSUMED_ENTRIES = 256  # where their number is known only at run time


@py_class("relay_sparse.SparseToDenseAttrs")
class SparseToDenseAttrs(tvm.ir.Attrs):
    rank: int


def check_arguments(
    indices: Operand, shape: Sequence[Any], values: Operand, default: Operand
) -> None:
    """The type relation, shared with `topi.sparse_to_dense`."""

    def reject(kind: type[Exception], problem: str) -> None:
        raise kind(f"sparse_to_dense: {problem}")

    if indices.dtype not in ("int32", "int64"):
        reject(TypeError, f"sparse_indices must be int32 or int64, not {indices.dtype}")
    if indices.ndim > 2:
        reject(ValueError, f"sparse_indices must have rank 0, 1 or 2, not {indices.ndim}")
    if values.ndim > 1:
        reject(ValueError, f"sparse_values must have rank 0 or 1, not {values.ndim}")
    if default.ndim != 0:
        reject(ValueError, f"default_value must be a scalar, not of shape {list(default.shape)}")
    if default.dtype != values.dtype:
        reject(TypeError, f"default_value is {default.dtype} but sparse_values is {values.dtype}")
    entries = indices.shape[0] if indices.ndim else 1
    if values.ndim and provably_different(values.shape[0], entries):
        reject(
            ValueError,
            f"sparse_values has {values.shape[0]} entries but sparse_indices has {entries}",
        )
    coordinates = indices.shape[1] if indices.ndim == 2 else 1
    if provably_different(coordinates, len(shape)):
        reject(
            ValueError,
            f"sparse_indices has {coordinates} coordinates per entry "
            f"but output_shape has {len(shape)}",
        )
    if any((static(extent) or 0) < 0 for extent in shape):
        reject(ValueError, f"output_shape {list(shape)} has a negative extent")


def _infer(call: relax.Call) -> relax.TensorType:
    indices, shape, values, default = call.args
    elements = operand(values, "sparse_values")
    rank, is_listed = call.attrs.rank, isinstance(shape, relax.ShapeExpr)
    extents = list(shape.values) if is_listed else fresh_extents(rank)
    check_arguments(
        operand(indices, "sparse_indices"), extents, elements, operand(default, "default_value")
    )
    if is_listed:
        return tensor_type(extents, elements.dtype)
    return relax.TensorType(ndim=rank, dtype=elements.dtype)


def checked_arguments(builder: relax.BlockBuilder, call: relax.Call) -> list[relax.Expr]:
    """The call's arguments with every extent named, and compared at run time where need be."""
    indices, shape, values, default = (with_extents(builder, arg) for arg in call.args)
    if not isinstance(shape, relax.ShapeExpr):
        shape = relax.ShapeExpr(read_shape(builder, shape, _SHAPE))
    if indices.ty.ndim == 2:
        indices = expect_shape(builder, indices, [indices.ty.shape[0], call.attrs.rank])
    if values.ty.ndim:
        values = expect_shape(builder, values, [indices.ty.shape[0] if indices.ty.ndim else 1])
    return [indices, shape, values, default]


def is_mostly_default(call: relax.Call) -> bool:
    """Whether working on the entries alone is faster than building the result."""
    indices, shape = operand(call.args[0], "sparse_indices").shape, operand(call, "result").shape
    count = static(indices[0]) if indices else 1
    return estimate(*shape) >= _ENTRY_COST * (_ASSUMED_ENTRIES if count is None else count)


def _lower(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return builder.call_te(compute.sparse_to_dense, *checked_arguments(builder, call))


SPARSE_TO_DENSE = Operator("sparse_to_dense", _infer, _lower)


def sparse_to_dense(
    sparse_indices: Any, output_shape: Any, sparse_values: Any, default_value: Any = None
) -> relax.Expr:
    """A dense tensor of `default_value` with `sparse_values` at `sparse_indices`.

    Among duplicate indices the last wins; one out of range raises IndexError when it runs.
    `output_shape` is a list of extents, or an integer tensor that is read at run time.
    """
    values = as_tensor(sparse_values)
    dtype = operand(values, "sparse_values").dtype
    default = as_tensor(0 if default_value is None else default_value, dtype)
    shape, rank = shape_argument(output_shape, _SHAPE)
    attrs = SparseToDenseAttrs(rank=rank)
    return SPARSE_TO_DENSE(as_tensor(sparse_indices), shape, values, default, attrs=attrs)
