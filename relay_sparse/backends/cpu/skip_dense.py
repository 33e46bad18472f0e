"""Let a product or a sum of a sparse_to_dense result work on the entries alone."""

import numpy as np
import tvm
from tvm import relax

from ...ir.graph import Graph, Replacement, Var, dtype_name, extents_of, rewrite
from ...ir.origins import Origins
from ...kernels.scalars import estimate, is_float, static
from ...ops.reduce import normalize_axes
from ...ops.shapes import expect_shape
from ...ops.sparse_to_dense import checked_arguments
from . import entries
from .machine import Machine

_ASSUMED_ENTRIES = 256  # where their number is known only at run time


def skip_dense(mod: tvm.IRModule, origins: Origins, machine: Machine) -> tvm.IRModule:
    def plan(graph: Graph) -> dict[Var, Replacement]:
        replacements = {}
        for var in graph.values:
            rule = _RULES.get(graph.op_name(var))
            scatter = (
                graph.call(graph.values[var].args[0], "sparse.sparse_to_dense") if rule else None
            )
            if (
                rule
                and scatter is not None
                and _is_mostly_default(scatter, machine)
                and (new := rule(graph, var, scatter))
            ):
                replacements[var] = new
                origins.choose(
                    var,
                    "entries",
                    "entries",
                    "its input comes from sparse_to_dense and is mostly the default",
                )
        return replacements

    return rewrite(mod, plan)


def _is_mostly_default(scatter: relax.Call, machine: Machine) -> bool:
    shape, indices = extents_of(scatter), extents_of(scatter.args[0])
    if shape is None or indices is None:
        return False
    count = static(indices[0]) if indices else 1
    return estimate(*shape) >= machine.costs.sparse_entry * (
        _ASSUMED_ENTRIES if count is None else count
    )


def _product(graph: Graph, var: Var, scatter: relax.Call) -> Replacement | None:
    weights, default = graph.values[var].args[1], graph.constant(scatter.args[3])
    extents, dtype = extents_of(weights), dtype_name(scatter)
    if extents is None or len(extents) != 2 or {dtype_name(var), dtype_name(weights)} != {dtype}:
        return None
    # The default's share is taken off again under each entry, which needs a finite one.
    if (
        default is None
        or not np.isfinite(default)
        or (is_float(dtype) and dtype not in ("float32", "float64"))
    ):
        return None

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        indices, shape, values, _ = checked_arguments(builder, scatter)
        matrix = expect_shape(builder, weights, [shape.values[-1], extents[1]])
        return builder.emit_te(
            entries.entries_product, indices, shape, values, default.item(), matrix
        )[0]

    return replacement


def _sum(graph: Graph, var: Var, scatter: relax.Call) -> Replacement | None:
    attrs = graph.values[var].attrs
    if graph.op_name(var) == "sparse.sum":
        axes = list(attrs.axes)
    else:
        axes = (
            normalize_axes(attrs.axis, scatter.ty.ndim)
            if attrs.axis is None or len(attrs.axis)
            else []
        )
    if not axes or dtype_name(scatter) == "bool":
        return None
    return lambda builder: builder.emit_te(
        entries.entries_sum, *checked_arguments(builder, scatter), axes, bool(attrs.keepdims)
    )[0]


_RULES = {"matmul": _product, "sparse.sum": _sum, "sum": _sum}
