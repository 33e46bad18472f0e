"""A product with a mostly empty tensor takes only the rows of the weights that its entries name."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import scipy.sparse
from tvm import relax

from ...ir.graph import Dataflow, Replacement, Var, dtype_name, extents_of
from ...ir.origins import Origins
from ...kernels import bags
from ...kernels.scalars import Expr, is_float, product, static
from ...layers.layer import Weighted
from ...layers.product import match_sparse_dense
from ...ops import csr, qnn, reduce
from ...ops.bags import bag, extents, fields
from ...ops.quantized_layers import unpack
from ...ops.registry import as_tensor, constant_array
from .sources import Dense, Entries, Part, Sparse, Tracer, dense_entries, is_source

# A table made from sparse weights may have this many elements, or this many for each stored one.
_SMALL_TABLE, _MOST_GROWTH = 1 << 22, 32


def plan(graph: Dataflow, origins: Origins) -> dict[Var, Replacement]:
    sources = [var for var in graph.values if is_source(graph, var)]
    if not sources:
        return {}
    tracer, replacements, bypassed = Tracer(graph), {}, set[Var]()
    for var in graph.values:
        rule = _RULES.get(graph.op_name(var))
        data = graph.values[var].args[0] if rule else None
        shape = None if data is None else extents_of(data)
        if rule is None or not shape or not (width := static(shape[-1])):
            continue
        parts = tracer.parts(data, product(shape[:-1]), width)
        if not (sparse := [part for part in parts if isinstance(part, Sparse)]):
            continue
        outcome = rule(graph, var, parts, product(shape[:-1]), origins)
        if isinstance(outcome, str):
            tracer.refusals[var] = outcome
        else:
            replacements[var] = outcome
            bypassed.update([var], *(part.chain[1:] for part in sparse))
    for var in sources:
        if reason := _why(graph, var, tracer, bypassed):
            origins.choose(var, "dense_tensor", "built dense", reason)
    return replacements


def _why(graph: Dataflow, var: Var, tracer: Tracer, bypassed: set[Var]) -> str:
    """Why the dense tensor `var` is needed, or one that is made from it; empty if none is."""
    if var in tracer.refusals:
        return tracer.refusals[var]
    if graph.escapes(var):
        return "it is an output, or goes to a branch or a loop"
    users = graph.users(var)
    user = next((user for user in users if user not in bypassed), None)
    if user is None:
        onward = (user for user in users if graph.op_name(user) not in _RULES)
        return next(filter(None, (_why(graph, x, tracer, bypassed) for x in onward)), "")
    if user in tracer.refusals or graph.op_name(user) in ("", *_SEEN_THROUGH):
        return _why(graph, user, tracer, bypassed)
    name = graph.op_name(user).removeprefix("sparse.")
    reader = "an operator" if name in ("call_tir", "composite") else name
    return f"it is read by {reader}, which cannot work on its entries alone"


def _matrix(builder: relax.BlockBuilder, part: Dense, rows: Expr) -> relax.Expr:
    if part.value.ty.ndim == 2:
        return part.value
    return builder.emit(relax.op.reshape(part.value, extents(rows, part.width)))


def _starts(parts: list[Part]) -> list[int]:
    return [0, *itertools.accumulate(part.width for part in parts[:-1])]


def _product(
    graph: Dataflow, var: Var, parts: list[Part], rows: Expr, origins: Origins
) -> Replacement | str:
    data, weights = graph.values[var].args
    dtype, shape = dtype_name(var), extents_of(weights) or []
    if len(shape) != 2 or static(shape[0]) != sum(part.width for part in parts):
        return "its product's weights are not one matrix with a fixed number of rows"
    is_narrow = is_float(dtype) and dtype not in ("float32", "float64")
    if is_narrow or {dtype_name(data), dtype_name(weights)} != {dtype}:
        return f"its product is in {dtype_name(data)}, which bags do not add up in"
    known = _constant_matrix(graph, weights)

    def block(builder: relax.BlockBuilder, start: int, width: int) -> relax.Expr:
        if len(parts) == 1:
            return weights
        if known is not None:
            return as_tensor(np.ascontiguousarray(known[start : start + width]))
        return builder.emit(relax.op.strided_slice(weights, [0], [start], [start + width]))

    return functools.partial(_add_parts, var, parts, rows, origins, block, False)


def _pruned_product(
    graph: Dataflow, var: Var, parts: list[Part], rows: Expr, origins: Origins
) -> Replacement | str:
    """Weights stored sparse become a dense table, since a request reads few of its rows."""
    layer = match_sparse_dense(graph, var)
    if not isinstance(layer, Weighted):
        return "its product's sparse weights are not constant float32"
    if math.prod(layer.weights.shape) > max(_SMALL_TABLE, _MOST_GROWTH * layer.weights.nnz):
        return "its product's sparse weights would take too much memory as a table"

    def block(_builder: relax.BlockBuilder, start: int, width: int) -> relax.Expr:
        return as_tensor(layer.weights[:, start : start + width].T.toarray(order="C"))

    return functools.partial(_add_parts, var, parts, rows, origins, block, True)


def _add_parts(
    var: Var,
    parts: list[Part],
    rows: Expr,
    origins: Origins,
    block: Callable[[relax.BlockBuilder, int, int], relax.Expr],
    is_pruned: bool,
    builder: relax.BlockBuilder,
) -> relax.Expr:
    """The sum of each part's product with `block(builder, its first column, its width)`."""
    terms: list[relax.Expr] = []
    offsets: list[relax.Expr] = []
    # Dense parts go first, so that adding them becomes a step of a bag's kernel.
    placed = zip(parts, _starts(parts), strict=True)
    for part, start in sorted(placed, key=lambda pair: isinstance(pair[0], Sparse)):
        table = block(builder, start, part.width)
        if isinstance(part, Dense):
            matrix = _matrix(builder, part, rows)
            if is_pruned:
                stored = scipy.sparse.csr_array(np.asarray(constant_array(table)).T)
                terms.append(csr.sparse_dense(matrix, stored))
            else:
                terms.append(relax.op.matmul(matrix, table))
            continue
        splits, ids, factors = part.emit(builder)
        if part.default:  # Every row gets the default's share, and each entry makes up for it.
            default = as_tensor(part.default)
            factors = builder.emit(relax.op.subtract(factors, default))
            offsets.append(relax.op.multiply(builder.emit(reduce.sum(table, [0])), default))
        terms.append(bag(table, ids, splits, factors, skips_zeros=is_pruned))
    if len(terms) == 1 and not offsets and var.ty.ndim == 2:
        return terms[0]
    terms = [builder.emit(term) for term in terms]
    origins.moved[terms[-1]] = var
    total = functools.reduce(lambda a, b: relax.op.add(b, a), terms + offsets)
    return total if var.ty.ndim == 2 else relax.op.reshape(total, var.ty.shape)


def _constant_matrix(graph: Dataflow, weights: relax.Expr) -> np.ndarray | None:
    turned = graph.call(weights, "permute_dims")
    if turned is None or turned.attrs.axes is not None:
        return graph.constant(weights)
    stored = graph.constant(turned.args[0])
    return None if stored is None else stored.T


def _dynamic_product(
    graph: Dataflow, var: Var, parts: list[Part], rows: Expr, origins: Origins
) -> Replacement | str:
    """LiteRT quantises each whole row to 8 bits, so the parts must be joined before that."""
    call = graph.values[var]
    _, weights, scales, bias = call.args
    stored = graph.constant(weights)
    if stored is None:
        return "its product's 8-bit weights are not constant"
    if any(isinstance(part, Sparse) and part.default for part in parts):
        return "its default is not 0, and its product quantises it"

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        entries, *others = pieces = [
            part.emit(builder)
            if isinstance(part, Sparse)
            else dense_entries(builder, _matrix(builder, part, rows))
            for part in parts
        ]
        if others:
            join = functools.partial(bags.join, _starts(parts))
            joined = builder.call_te(
                join, *itertools.chain(*pieces), primfunc_name_hint="join_bags"
            )
            entries = Entries(*fields(builder, joined))
        quantize = functools.partial(bags.quantize, scheme=str(call.attrs.scheme))
        steps, sizes = fields(
            builder,
            builder.call_te(
                quantize, entries.splits, entries.weights, primfunc_name_hint="quantize_bags"
            ),
        )
        table = np.ascontiguousarray(unpack(stored, call.attrs.weight_bits).T)
        sums = builder.emit(bag(table, entries.ids, entries.splits, steps))
        origins.moved[sums] = var
        zero = as_tensor(0, "int32")
        return qnn.DEQUANTIZE_SUM(sums, zero, zero, sizes, scales, bias)

    return replacement


_RULES = {
    "matmul": _product,
    "sparse.sparse_dense": _pruned_product,
    "sparse.qnn_dynamic_dense": _dynamic_product,
}
_SEEN_THROUGH = ("reshape", "expand_dims", "squeeze", "memory.view", "astype", "concat", "multiply")
