"""Let a sum of a sparse_to_dense result work on the entries alone."""

import tvm
from tvm import relax

from ...ir.graph import Dataflow, Replacement, Var, dtype_name, extents_of, rewrite
from ...ir.origins import Origins
from ...ops.reduce import normalize_axes
from ...ops.sparse_to_dense import checked_arguments, is_mostly_default
from . import entries

_REASON = "its input comes from sparse_to_dense and is mostly the default"


def skip_dense(mod: tvm.IRModule, origins: Origins) -> tvm.IRModule:
    def plan(graph: Dataflow) -> dict[Var, Replacement]:
        replacements = {}
        for var in graph.values:
            total = graph.call(var, "sparse.sum", "sum")
            scatter = None if total is None else graph.call(total.args[0], "sparse.sparse_to_dense")
            if scatter is None or extents_of(scatter) is None or not is_mostly_default(scatter):
                continue
            if new := _sum(graph, var, scatter):
                replacements[var] = new
                origins.choose(var, "entries", "entries", _REASON)
        for dense in (graph.values[var].args[0] for var in replacements):
            if not graph.escapes(dense) and all(x in replacements for x in graph.users(dense)):
                origins.choices.pop(dense, None)  # It is no longer built.
        return replacements

    return rewrite(mod, plan)


def _sum(graph: Dataflow, var: Var, scatter: relax.Call) -> Replacement | None:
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
