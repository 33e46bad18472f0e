"""Operators that make a tensor from a shape or from a few numbers."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels.scalars import Expr, as_index, ceil_div
from relay_sparse.ops.hints import Hint, hinted

from .. import arrays
from ..graph import Value
from ..node import Input, Node
from ..symbolic import all_of, any_of, divisor, maximum, minimum, normalized_axis, require, select
from ..table import register_operator


@register_operator("SHAPE")
def shape_of(node: Node, data: Input) -> Value:
    node.output.expect("int32", "int64")
    return arrays.from_integers(data.shape, [data.rank], node.output.dtype)


@register_operator("RANK")
def rank_of(node: Node, data: Input) -> Value:
    return np.array(data.rank, "int32")


@register_operator("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Input, b: Input) -> Value:
    shape = arrays.broadcast_shape(node.graph, [a.integers(), b.integers()])
    return arrays.from_integers(shape, [len(shape)], a.dtype)


@register_operator("FILL")
def fill(node: Node, shape: Input, value: Input) -> Value:
    graph = node.graph
    scalar = arrays.reshape(graph, value.value, [])
    return arrays.broadcast_to(graph, scalar, graph.settle(shape.integers()))


@register_operator("ZEROS_LIKE")
def zeros_like(node: Node, data: Input) -> Value:
    return arrays.broadcast_to(node.graph, np.zeros([], data.dtype), data.shape)


@register_operator("RANGE")
def range_(node: Node, start: Input, limit: Input, delta: Input) -> Value:
    graph = node.graph
    start.expect("float32", "int32", "int64")
    problem = "the step is 0 or leads away from the limit"
    if start.dtype != "float32":
        first, last, step = start.integer(), limit.integer(), delta.integer()
        leads = any_of(all_of(step > 0, last >= first), all_of(step < 0, last <= first))
        count = ceil_div(maximum(last - first, first - last), divisor(maximum(step, -step)))
        shape = graph.settle([count], (leads, problem))
        if arrays.is_small(shape):
            return arrays.from_integers(
                [first + i * step for i in range(*shape)], shape, start.dtype
            )
        return graph.generate(shape, lambda index: (first + index[0] * step).astype(start.dtype))
    begin, end, stride = (arrays.reshape(graph, x.value, []) for x in (start, limit, delta))
    if arrays.is_known(begin, end, stride):
        length = np.ceil((end - begin) / stride)
        require(np.isfinite(length), problem)
        length = int(length)
    else:
        steps = arrays.elementwise(graph, _float_count, begin, end, stride)
        (length,) = graph.integers(steps)
    return graph.generate(
        graph.settle([length], (length >= 0, problem)),
        lambda index, origin, step: origin() + index[0].astype("float32") * step(),
        *(begin, stride),
    )


def _float_count(begin: Expr, end: Expr, step: Expr) -> Expr:
    steps = (end - begin) / step
    return select(all_of(steps >= 0, steps < 2.0**40), as_index(tirx.ceil(steps)), -1)


@register_operator("ONE_HOT")
def one_hot(node: Node, indices: Input, depth: Input, on: Input, off: Input) -> Value:
    graph = node.graph
    axis = normalized_axis(node.options["axis"], indices.rank + 1)
    shape = graph.settle([*indices.shape[:axis], depth.integer(), *indices.shape[axis:]])

    def element(index: list[Expr], chosen: te.Tensor, yes: te.Tensor, no: te.Tensor) -> Expr:
        is_hot = as_index(chosen(*index[:axis], *index[axis + 1 :])) == index[axis]
        return tirx.Select(is_hot, yes(), no())

    operands = indices.expr, *(graph.expr(arrays.reshape(graph, x.typed, [])) for x in (on, off))
    result = graph.expr(graph.generate(shape, element, *operands))
    return hinted(Hint.ONE_HOT, result, *operands) if axis == indices.rank else result


@register_operator("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Input) -> Value:
    zero = tirx.const(0, diagonal.dtype)
    return node.graph.generate(
        node.graph.settle([*diagonal.shape, diagonal.shape[-1]]),
        lambda index, x: tirx.Select(index[-2] == index[-1], x(*index[:-1]), zero),
        diagonal.expr,
    )


@register_operator("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, data: Input, diagonal: Input) -> Value:
    graph = node.graph
    *batch, rows, columns = data.shape
    values = graph.with_shape(diagonal.expr, [*batch, graph.simplify(minimum(rows, columns))])

    def element(index: list[Expr], old: te.Tensor, new: te.Tensor) -> Expr:
        return tirx.if_then_else(index[-2] == index[-1], new(*index[:-1]), old(*index))

    return graph.generate(data.shape, element, data.expr, values)
