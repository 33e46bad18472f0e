"""The sum or the maximum of one-hot vectors is a count of their ids."""

from tvm import relax

from ...ir.graph import Dataflow, Replacement, Var, dtype_name, extents_of
from ...kernels.grouping import Strays
from ...kernels.scalars import static
from ...ops.bags import extents
from ...ops.hints import Hint, hinted_operands
from ...ops.sparse_tensors import ROW_COORDINATES, bincount


def hot_ids(graph: Dataflow, var: Var) -> tuple[relax.Expr, relax.Expr] | None:
    """The ids and the hot value, if `var` is a one-hot tensor whose other values are 0."""
    operands = hinted_operands(graph.values.get(var), Hint.ONE_HOT)
    if not operands or graph.constant(operands[2]) != 0 or dtype_name(var) == "bool":
        return None
    return operands[0], operands[1]


def plan(graph: Dataflow) -> dict[Var, Replacement]:
    return {var: found for var in graph.values if (found := _counted(graph, var))}


def _counted(graph: Dataflow, var: Var) -> Replacement | None:
    call = graph.call(var, "sparse.sum", "sparse.max")
    hot = None if call is None else hot_ids(graph, call.args[0])
    if call is None or hot is None or list(call.attrs.axes) != [call.args[0].ty.ndim - 2]:
        return None
    (ids, on), (*outer, length, depth) = hot, extents_of(call.args[0]) or []
    is_max, shape = graph.op_name(var) == "sparse.max", extents_of(var) or []
    if is_max and not (graph.constant(on) == 1 and static(length)):
        return None

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        indices = builder.emit(ROW_COORDINATES(ids))
        counts = bincount(indices, [*outer, depth], on, is_max, Strays.ALL)
        if call.attrs.keepdims:
            return relax.op.reshape(builder.emit(counts), extents(*shape))
        return counts

    return replacement
