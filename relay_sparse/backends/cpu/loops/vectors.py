"""Turn scalar expressions into vector ones."""

from collections.abc import Callable, Mapping, Sequence

import tvm
from tvm import tirx

from ....kernels.scalars import (
    Expr,
    dtype_of,
    find_all,
    lane_numbers,
    lanes_of,
    mentions,
    ramp,
    shuffle,
    splat,
    stride_along,
    substitute,
    vector_dtype,
)

_ALSO_LANEWISE = frozenset({"tirx.isnan", "tirx.reinterpret", "tirx.erf", "tirx.rsqrt"})
_MAY_TRAP = (tvm.ir.TensorLoad, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def along(value: Expr, axis: Expr, lanes: int) -> Expr:
    """The vector of `value` at `axis`, `axis + 1`, ..., `axis + lanes - 1`."""
    if lanes == 1:
        return value
    steps = splat(axis, lanes) + lane_numbers(lanes, dtype_of(axis))
    return splat(_Widener({axis: steps}, lanes, axis).visit(value), lanes)


def lanewise(function: Callable[..., Sequence[Expr]], *operands: Sequence[Expr]) -> list[Expr]:
    """Apply a function of lists of scalars to lists of vectors."""
    lanes = lanes_of(operands[0][0])
    if lanes == 1:
        return list(function(*operands))
    vectors: dict[Expr, Expr] = {}

    def stand_in(vector: Expr) -> Expr:
        scalar = tirx.Var("lane", dtype_of(vector).partition("x")[0])
        vectors[scalar] = vector
        return scalar

    results = function(*([stand_in(vector) for vector in fields] for fields in operands))
    return [splat(_Widener(vectors, lanes).visit(result), lanes) for result in results]


class _Widener:
    def __init__(self, vectors: Mapping[Expr, Expr], lanes: int, axis: Expr = None) -> None:
        self._vectors, self._lanes, self._axis = dict(vectors), lanes, axis

    def visit(self, node: Expr) -> Expr:
        if not mentions(node, self._vectors):
            return node
        if isinstance(node, tvm.ir.Var):
            return self._vectors[node]
        if isinstance(node, tvm.ir.TensorLoad):
            return self._load(node)
        if isinstance(node, tirx.Cast):
            return self._cast(node)
        if isinstance(node, tirx.Select):
            return tirx.Select(
                *map(self._full, (node.condition, node.true_value, node.false_value))
            )
        if isinstance(node, tirx.Let):
            return self.visit(substitute(node.body, {node.var: node.value}))
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            return type(node)(self._full(node.a))
        if isinstance(node, tvm.ir.Call):
            return self._call(node)
        if hasattr(node, "b"):
            return type(node)(self._full(node.a), self._full(node.b))
        return self._lane_by_lane(node)

    def _full(self, node: Expr) -> Expr:
        return splat(self.visit(node), self._lanes)

    def _stride(self, position: Expr) -> int | None:
        return None if self._axis is None else stride_along(position, self._axis)

    def _load(self, node: Expr) -> Expr:
        (position,) = node.indices
        stride = self._stride(position)
        if stride == 0:
            return node
        index = self._full(position) if stride is None else ramp(position, self._lanes, stride)
        return tirx.BufferLoad(node.source, [index])

    def _cast(self, node: Expr) -> Expr:
        dtype = dtype_of(node)
        if dtype == "int32" and dtype_of(node.value) == "int64" and self._stride(node.value) == 1:
            return splat(node, self._lanes) + lane_numbers(self._lanes)
        if dtype_of(node.value) == "bool":  # As a cast it would fail TVM's range analysis.
            return self.visit(tirx.Select(node.value, tirx.const(1, dtype), tirx.const(0, dtype)))
        return tirx.Cast(vector_dtype(dtype, self._lanes), self._full(node.value))

    def _call(self, node: Expr) -> Expr:
        if node.op.name == "prim.if_then_else":
            condition, *branches = node.args
            if not mentions(condition, self._vectors):
                return tirx.if_then_else(condition, *map(self._full, branches))
            if not any(find_all(branches, kind) for kind in _MAY_TRAP):
                return tirx.Select(*map(self._full, node.args))
        elif node.op.name in _ALSO_LANEWISE or node.op.get_attr("TVectorizable"):
            dtype = vector_dtype(dtype_of(node), self._lanes)
            return tirx.call_intrin(dtype, node.op, *map(self._full, node.args))
        return self._lane_by_lane(node)

    def _lane_by_lane(self, node: Expr) -> Expr:
        def at(lane: int) -> Expr:
            scalars = {name: shuffle([vector], [lane]) for name, vector in self._vectors.items()}
            if self._axis is not None:
                scalars[self._axis] = self._axis + lane
            return substitute(node, scalars)

        return shuffle([at(lane) for lane in range(self._lanes)], range(self._lanes))
