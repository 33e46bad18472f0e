"""Shapes that are known only at run time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from ..kernels.builder import Array, Kernel, extern
from ..kernels.scalars import Expr, as_index, provably_equal, static
from .registry import as_tensor, constant_array, fresh_extents, operand, tensor_type

# Far above any memory, and far enough below 2^63 that a byte count cannot wrap.
MAX_ELEMENTS = 1 << 48


def shape_argument(shape: Any, name: str) -> tuple[relax.Expr, int]:
    """A list of extents as a ShapeExpr, or a tensor of extents as it is; and the rank."""
    if isinstance(shape, relax.ShapeExpr):
        return shape, len(shape.values)
    if isinstance(shape, relax.Expr) and not tvm.ir.is_prim_expr(shape):
        tensor = as_tensor(shape)
        extents = operand(tensor, name)
        if extents.dtype not in ("int32", "int64"):
            raise TypeError(f"{name} must be int32 or int64, not {extents.dtype}")
        rank = static(extents.shape[0]) if extents.ndim == 1 else None
        if rank is None:
            raise ValueError(f"{name} must be a vector of fixed length, not {list(extents.shape)}")
        if (shape := constant_array(tensor)) is None:
            return tensor, rank
    listed = [shape] if np.isscalar(shape) or tvm.ir.is_prim_expr(shape) else list(shape)
    return relax.ShapeExpr([as_index(extent) for extent in listed]), len(listed)


def read_shape(builder: relax.BlockBuilder, tensor: relax.Expr, name: str) -> list[Expr]:
    """Symbolic extents for a vector's values. An impossible shape raises ValueError when run."""

    def validate(k: Kernel, extents: Array, out: Array) -> None:
        elements = k.cell(tirx.const(1, "float32"))
        with k.loop(out.size) as axis:
            with k.checked(extents[axis] >= 0, f"{name} has a negative extent", "ValueError"):
                elements.value = elements.value * tirx.max(extents[axis], 1).astype("float32")
            out[axis] = as_index(extents[axis])
        with k.when(elements.value > float(MAX_ELEMENTS)):
            k.fail(f"{name} asks for more than 2^48 elements", "ValueError")

    def check_shape(extents: te.Tensor) -> te.Tensor:
        return extern("check_shape", [extents], [(extents.shape, "int64")], validate)[0]

    names = fresh_extents(int(operand(tensor, name).shape[0]))
    shape = builder.emit(relax.op.tensor_to_shape(builder.emit_te(check_shape, tensor)))
    builder.match_cast(shape, relax.ShapeType(names))
    return names


def expect_shape(
    builder: relax.BlockBuilder, tensor: relax.Expr, shape: Sequence[Expr]
) -> relax.Expr:
    """`tensor` as one of `shape`, compared at run time where the build cannot tell."""
    if all(map(provably_equal, tensor.ty.shape.values, shape)):
        return tensor
    return builder.match_cast(tensor, tensor_type(shape, tensor.ty.dtype))
