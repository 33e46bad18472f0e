"""Rows that are gathered, perhaps weighed, and then added up by segment or by padded row."""

from dataclasses import dataclass

from tvm import relax, te

from ...ir.graph import Dataflow, Replacement, Var, dtype_name, extents_of
from ...ir.origins import Origins
from ...kernels.bags import Divisor
from ...kernels.scalars import Expr, is_float, provably_equal, static
from ...ops.bags import bag, extents, fields, group_segments
from ...ops.hints import Hint, hinted_operands

# The segment ids that have been put into bags so far, how many bags, and their splits.
_Grouped = list[tuple[relax.Expr, Expr, relax.Expr]]


@dataclass(frozen=True)
class _Lookup:
    table: relax.Expr
    ids: relax.Expr
    weights: relax.Expr | None = None  # of the ids' shape, and then ones


def _unbroadcast(graph: Dataflow, value: relax.Expr) -> relax.Expr:
    operands = hinted_operands(graph.values.get(value), Hint.BROADCAST)
    return operands[0] if operands else value


def _gathered(graph: Dataflow, value: relax.Expr) -> _Lookup | None:
    operands = hinted_operands(graph.values.get(value), Hint.GATHER_ROWS)
    return _Lookup(*operands) if operands and operands[1].ty.ndim else None


def _lookup(graph: Dataflow, value: relax.Expr, may_broadcast: bool) -> _Lookup | None:
    """With `may_broadcast`, the ids or the weights may be a single one that stands for all."""
    call = graph.call(value, "multiply")
    if call is None:
        return _gathered(graph, value)
    for rows, weights in (call.args, reversed(call.args)):
        source = _unbroadcast(graph, rows) if may_broadcast else rows
        found = _gathered(graph, source)
        if found is None or not source.ty.ndim == weights.ty.ndim == value.ty.ndim:
            continue
        rank, shape = found.ids.ty.ndim, extents_of(value) or []
        if not _same(shape[rank:], (extents_of(found.table) or [])[1:]):
            continue
        narrow = _unbroadcast(graph, weights)
        sizes = extents_of(narrow) or []
        if len(sizes) != len(shape) or any(static(size) != 1 for size in sizes[rank:]):
            continue
        if may_broadcast or _same(sizes[:rank], extents_of(found.ids) or []):
            return _Lookup(found.table, found.ids, narrow)
    return None


def _same(a: list[Expr], b: list[Expr]) -> bool:
    return len(a) == len(b) and all(map(provably_equal, a, b))


def plan(graph: Dataflow, origins: Origins) -> dict[Var, Replacement]:
    replacements: dict[Var, Replacement | None] = {}
    grouped: _Grouped = []
    for var in (var for var in graph.values if extents_of(var) is not None):
        if graph.op_name(var) == "sparse.segment_sum":
            replacements[var] = _by_segment(graph, var, grouped)
        elif graph.op_name(var) in ("sparse.sum", "sparse.mean"):
            replacements[var] = _by_row(graph, var, origins)
    return {var: found for var, found in replacements.items() if found}


def _by_segment(graph: Dataflow, var: Var, grouped: _Grouped) -> Replacement | None:
    data, segments, _ = graph.values[var].args
    shape = extents_of(var) or []
    if not _same(extents_of(segments) or [], (extents_of(data) or [])[:1]):
        return None  # The operator's own lowering compares them at run time.
    view = graph.call(segments, "memory.view")  # which the importer makes anew for each reader
    source = segments if view is None else view.args[0]

    def group(builder: relax.BlockBuilder, *payloads: relax.Expr) -> list[relax.Expr]:
        splits, *moved = fields(builder, group_segments(segments, shape[0], *payloads))
        grouped.append((source, shape[0], splits))
        return [splits, *moved]

    def sizes(builder: relax.BlockBuilder) -> relax.Expr:
        known = (
            splits
            for ids, count, splits in grouped
            if ids.same_as(source) and provably_equal(count, shape[0])
        )
        splits = next(known, None)
        splits = group(builder, segments)[0] if splits is None else splits
        return builder.call_te(segment_sizes, splits, extents(*shape), dtype_name(var))

    filler = graph.constant(_unbroadcast(graph, data))
    if filler is not None and filler.ndim == 0:
        return sizes if filler == 1 else None
    found = _lookup(graph, data, may_broadcast=True)
    if found is None or found.ids.ty.ndim != 1:
        return None

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        payloads = [x for x in (found.ids, found.weights) if x is not None]
        splits, ids, *weights = group(builder, *payloads)
        return bag(found.table, ids, splits, *weights)

    return replacement


def segment_sizes(splits: te.Tensor, shape: list[Expr], dtype: str) -> te.Tensor:
    """The segments' sums of ones, by which TensorFlow divides for a ragged mean."""
    return te.compute(shape, lambda *at: (splits(at[0] + 1) - splits(at[0])).astype(dtype))


def _by_row(graph: Dataflow, var: Var, origins: Origins) -> Replacement | None:
    call, is_mean = graph.values[var], graph.op_name(var) == "sparse.mean"
    found = _lookup(graph, call.args[0], may_broadcast=False)
    if found is None or list(call.attrs.axes) != [found.ids.ty.ndim - 1]:
        return None
    if not is_float(dtype_name(var)):
        return None

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        weights = found.weights
        if weights is not None:
            weights = builder.emit(relax.op.reshape(weights, found.ids.ty.shape))
        divisor = Divisor.COUNT if is_mean else Divisor.NONE
        sums = bag(found.table, found.ids, None, weights, divisor)
        if not call.attrs.keepdims:
            return sums
        origins.moved[sums := builder.emit(sums)] = var
        return relax.op.reshape(sums, var.ty.shape)

    return replacement
