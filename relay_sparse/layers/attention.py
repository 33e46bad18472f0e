"""Attention, softmax(scale * queries @ keys + mask) @ values, with its transposes folded in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import relax

from ..ir.graph import RESHAPES, Dataflow, Var, dtype_name, extents_of
from ..kernels.scalars import Expr, product, provably_equal, static
from . import strides
from .layer import Image, Layer
from .strides import Run, Strided


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Layer):
    """`input` and `output` have a pixel per query, and an image per head of each sequence."""

    name = "attention"
    has_epilogue = False
    queries: Strided
    keys: Strided  # a row per feature
    values: Strided  # a row per key
    mask: Strided | None
    out: Strided  # where the rows go in `result`
    scale: float


@dataclass
class _Scores:
    """What lies between the two products."""

    product: Var = None
    scale: float = 1.0
    mask: tuple[relax.Expr, list[Run] | None] | None = None
    is_transposed: bool = False  # The product is keys @ queries, as an einsum may write it.
    absorbed: list[Var] = field(default_factory=list)


def match_attention(graph: Dataflow, var: Var) -> Layer | None:
    """`var` is the second product."""
    weights, values = graph.values[var].args
    scores, shape = _scores(graph, weights), extents_of(var) or []
    if scores is None or dtype_name(var) != "float32" or len(shape) < 2:
        return None
    first, (left, right) = extents_of(scores.product) or [], graph.values[scores.product].args
    if min(len(extents_of(x) or []) for x in (left, right, weights, values)) < 2:
        return None
    queries, keys = (right, left) if scores.is_transposed else (left, right)
    count, length = first[-2:][:: -1 if scores.is_transposed else 1]
    heads, depth, width = product(first[:-2]), (extents_of(left) or [])[-1], shape[-1]
    pairs = (
        (heads, product(shape[:-2])),
        (count, shape[-2]),
        (length, (extents_of(weights) or [])[-1]),
    )
    if not (static(depth) and static(width) and all(provably_equal(a, b) for a, b in pairs)):
        return None
    result, out = _destination(graph, var, [heads, count, width])
    matrices: dict[str, Any] = {
        "queries": _operand(graph, queries, first[:-2], scores.is_transposed),
        "keys": _operand(graph, keys, first[:-2], scores.is_transposed),
        "values": _operand(graph, values, shape[:-2], False),
        "mask": scores.mask and strides.as_matrices(*scores.mask, [heads, count, length]),
    }
    if not all(matrix for name, matrix in matrices.items() if name != "mask" or scores.mask):
        return None
    return Attention(
        anchor=var,
        source=matrices["queries"].tensor,
        result=result,
        input=Image(heads, 1, count, depth),
        output=Image(heads, 1, count, width),
        out=out,
        scale=scores.scale,
        absorbs=tuple(scores.absorbed),
        **matrices,
    )


def _scores(graph: Dataflow, weights: Var) -> _Scores | None:
    """Walk back from the softmax's result to the first product."""
    scores, var, softmax = _Scores(), weights, None
    while (name := graph.op_name(var)) and graph.sole_user(var) is not None:
        call, shape = graph.values[var], extents_of(var)
        if not shape or dtype_name(var) != "float32":
            return None
        scores.absorbed.append(var)
        if name == "matmul" and softmax and len(shape) >= 2:
            scores.product = var
            return (
                scores
                if provably_equal(softmax[0], shape[-2 if scores.is_transposed else -1])
                else None
            )
        if name == "nn.softmax" and softmax is None and call.attrs.axis in (-1, len(shape) - 1):
            softmax, before = [shape[-1]], call.args[0]
        elif name in RESHAPES and not scores.is_transposed:
            before = call.args[0]
        else:
            before = _score_step(graph, name, call, scores) if softmax else None
        sizes = None if before is None else extents_of(before)
        if sizes is None or not provably_equal(product(sizes), product(shape)):
            return None
        var = before
    return None


def _score_step(graph: Dataflow, name: str, call: relax.Call, scores: _Scores) -> Var:
    """Record a scale, a mask or a transpose, and return the scores that it takes."""
    shape = extents_of(call) or []
    if name == "permute_dims" and not scores.is_transposed:
        *leading, a, b = [-1, *range(len(shape))]
        scores.is_transposed = [-1, *strides.permutation(call)] == [*leading, b, a]
        return call.args[0] if scores.is_transposed else None
    if name not in ("multiply", "divide", "add"):
        return None
    for own, other in (call.args, list(call.args)[::-1])[: 1 if name == "divide" else 2]:
        number = graph.constant(other)
        if name != "add" and number is not None and number.size == 1 and number.item():
            scores.scale *= number.item() if name == "multiply" else 1 / number.item()
            return own
        # The kernel adds its one mask last.
        is_last = scores.scale == 1 and not (scores.mask or scores.is_transposed)
        if (
            name == "add"
            and is_last
            and _leads_to_product(graph, own)
            and extents_of(other) is not None
        ):
            tensor, runs = strides.source_runs(graph, other)
            scores.mask = tensor, strides.broadcast(runs, extents_of(other) or [], shape)
            return own
    return None


def _leads_to_product(graph: Dataflow, var: Var) -> bool:
    name = graph.op_name(var)
    if name in (*RESHAPES, "permute_dims", "multiply", "divide"):
        return any(_leads_to_product(graph, arg) for arg in graph.values[var].args)
    return name == "matmul"


def _operand(
    graph: Dataflow, value: relax.Expr, batch: Sequence[Expr], is_transposed: bool
) -> Strided | None:
    """One side of a product, broadcast over `batch`; in place if that is a plain enough view."""
    shape = extents_of(value) or []
    full = [*batch, *shape[-2:]]
    for tensor, runs in (strides.source_runs(graph, value), (value, strides.contiguous(value))):
        spread, (rows, columns) = strides.broadcast(runs, shape, full), shape[-2:]
        if spread is not None and is_transposed:
            spread = strides.permuted(spread, [product(batch), rows, columns], [0, 2, 1])
            rows, columns = columns, rows
        found = strides.as_matrices(tensor, spread, [product(batch), rows, columns])
        if found and len(found.rows) <= 1:
            return found
    return None


def _destination(graph: Dataflow, var: Var, shape: list[Expr]) -> tuple[Var, Strided]:
    """The transpose that merges the heads again, if the rows can be written straight into it."""
    source, user = var, graph.sole_user(var)
    while graph.op_name(user) in RESHAPES:
        source, user = user, graph.sole_user(user)
    turned = extents_of(user) if graph.op_name(user) == "permute_dims" else None
    if turned is not None and extents_of(source) is not None:
        order = strides.permutation(graph.values[user])
        back = [order.index(axis) for axis in range(len(order))]
        out = strides.as_matrices(
            user, strides.permuted(strides.contiguous(user), turned, back), shape
        )
        if out and static(out.columns.stride) == 1:
            return user, out
    _, rows, columns = shape
    batch = [Run(shape[0], rows * columns)]
    return var, Strided(var, batch, [Run(rows, columns)], Run(columns, 1))
