"""Subgraphs as Relax functions of their own, and the branches and loops that call them.

A dataflow block may call a function but may not branch, so every branch is a small function too.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import tvm
from tvm import relax, tirx

from relay_sparse.kernels.scalars import INDEX, Expr, as_index, static
from relay_sparse.kernels.signals import LOOP_ATTRIBUTE, interruptible_less

from .graph import Graph, Value
from .symbolic import is_static

# A tensor's dtype and shape. None is an extent that each call may choose.
Kind = tuple[str, tuple[Expr | None, ...]]
_LOOP_LEVELS = 62


@contextmanager
def function_scope(builder: relax.BlockBuilder, name: str, private: bool = True) -> Iterator[None]:
    with builder.function(name, private=private):
        try:
            yield
        except BaseException:
            # TVM would leave the block open, and later print a warning about it.
            builder._end_block()
            builder.end_scope()
            raise


def define(
    graph: Graph,
    name: str,
    kinds: Sequence[Kind],
    body: Callable[[Graph, list[relax.Var]], Sequence[Value]],
) -> tvm.ir.GlobalVar:
    """The function of tensors of `kinds` that returns the tuple `body(its_graph, parameters)`.

    An extent of the caller's that is open becomes one symbol wherever it occurs.
    """
    builder, inner = graph.builder, graph.nested()
    symbols: dict[str, tirx.Var] = {}

    def extent(size: Expr | None) -> Expr:
        if size is None:
            return inner.new_symbol()
        return size if is_static(size) else symbols.setdefault(str(size), inner.new_symbol())

    def declared(kind: Kind) -> relax.TensorType:
        """TVM fails to drop an unused parameter whose type defines a symbol, so none does."""
        dtype, shape = kind
        is_fixed = all(size is not None and is_static(size) for size in shape)
        return relax.TensorType(list(shape), dtype) if is_fixed else _loose(kind)

    def typed(parameter: relax.Var, kind: Kind) -> relax.Var:
        if parameter.ty.shape is not None:
            return parameter
        extents = [extent(size) for size in kind[1]]
        builder.match_cast(builder.emit(relax.op.shape_of(parameter)), relax.ShapeType(extents))
        return builder.match_cast(parameter, relax.TensorType(extents, kind[0]))

    parameters = [relax.Var(f"p{position}", declared(kind)) for position, kind in enumerate(kinds)]
    with function_scope(builder, name):
        with builder.dataflow():
            operands = list(map(typed, parameters, kinds))
            results = [inner.expr(value) for value in body(inner, operands)]
            output = builder.emit_output(relax.Tuple(results))
        return builder.emit_func_output(output, parameters)


def call(
    graph: Graph, function: tvm.ir.GlobalVar, arguments: Sequence[Value], kinds: Sequence[Kind]
) -> list[Value]:
    """The results of `function`, which are of `kinds`."""
    builder = graph.builder
    results = builder.emit(relax.Call(function, [graph.expr(value) for value in arguments]))
    values = []
    for position, (dtype, shape) in enumerate(kinds):
        value = builder.emit(relax.TupleGetItem(results, position))
        if any(size is None for size in shape):
            found = [graph.new_symbol() for _ in shape]
            builder.match_cast(builder.emit(relax.op.shape_of(value)), relax.ShapeType(found))
            shape = tuple(a if n is None else n for n, a in zip(shape, found, strict=True))
        values.append(builder.match_cast(value, relax.TensorType(list(shape), dtype)))
    return values


def _loose(kind: Kind) -> relax.TensorType:
    dtype, shape = kind
    return relax.TensorType(ndim=len(shape), dtype=dtype)


def _parameters(kinds: Sequence[Kind]) -> list[relax.Var]:
    return [relax.Var(f"p{position}", _loose(kind)) for position, kind in enumerate(kinds)]


def _sequence(builder: relax.BlockBuilder, emit: Callable[[], relax.Expr]) -> relax.SeqExpr:
    builder._begin_binding_block()
    result = builder.emit(emit())
    return relax.SeqExpr([builder._end_block()], result)


def branch(
    graph: Graph, then: tvm.ir.GlobalVar, otherwise: tvm.ir.GlobalVar, kinds: Sequence[Kind]
) -> tvm.ir.GlobalVar:
    """The function of a bool and of `kinds` that passes the latter to one of two functions."""
    builder = graph.builder
    condition, *operands = parameters = _parameters([("bool", ()), *kinds])
    with function_scope(builder, "tflite_if"):
        ways = (_sequence(builder, partial(f, *operands)) for f in (then, otherwise))
        return builder.emit_func_output(builder.emit(relax.If(condition, *ways)), parameters)


def repeat(graph: Graph, step: tvm.ir.GlobalVar, kinds: Sequence[Kind]) -> tvm.ir.GlobalVar:
    """The function that applies `step` to tensors of `kinds` while the first of them is true.

    Relax loops only by recursion, and each frame keeps its tensors. So the calls form a binomial
    tree, whose depth grows with the logarithm of the number of steps:

        run(level, end, x) = run(level + 1, end, run(0, level, step(x))) if level < end else x

    A native entry sees the function's attribute, and makes a plain loop of it.
    """
    builder = graph.builder
    level, end = tirx.Var("level", INDEX), tirx.Var("end", INDEX)
    carried = _parameters(kinds)
    parameters = [relax.Var("levels", relax.ShapeType([level, end])), *carried]
    returned = relax.TupleType([_loose(kind) for kind in kinds])
    run = builder.add_func(relax.Function.create_empty(parameters, returned), "tflite_loop")

    less = builder.add_func(interruptible_less(), "tflite_interruptible_less")

    def fields(results: relax.Expr) -> list[relax.Expr]:
        results = builder.emit(results)
        return [builder.emit(relax.TupleGetItem(results, i)) for i in range(len(kinds))]

    def levels(first: Expr, last: Expr) -> relax.Expr:
        return relax.ShapeExpr([as_index(first), as_index(last)])

    def advance() -> relax.Expr:
        inner = fields(run(levels(0, level), *fields(step(*carried))))
        return run(levels(level + 1, end), *inner)

    def only_if(condition: Expr, emit: Callable[[], relax.Expr]) -> relax.Expr:
        unchanged = _sequence(builder, lambda: relax.Tuple(carried))
        return relax.If(condition, _sequence(builder, emit), unchanged)

    def advance_if_below_end() -> relax.Expr:
        return only_if(builder.emit(relax.Call(less, [level, end])), advance)

    builder.begin_scope(parameters)
    body = _sequence(builder, lambda: only_if(carried[0], advance_if_below_end))
    shapes = [[None if n is None else static(n) for n in shape] for _, shape in kinds]
    function = relax.Function(parameters, builder.normalize(body), returned)
    builder.update_func(run, function.with_attr(LOOP_ATTRIBUTE, json.dumps(shapes)))
    builder.end_scope()

    operands = _parameters(kinds)
    with function_scope(builder, "tflite_while"):
        return builder.emit_func_output(
            builder.emit(run(levels(0, _LOOP_LEVELS), *operands)), operands
        )
