"""Operators that run other subgraphs: IF, WHILE and composites."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax

from relay_sparse.kernels.scalars import Expr, in_range
from relay_sparse.ops.composite import CompositeAttrs, composite

from .. import arrays, calls, loop_bodies
from ..calls import Kind
from ..graph import Graph, Value
from ..model import Subgraph
from ..node import Handle, Input, Node
from ..symbolic import is_static, require, support
from ..table import register_operator

# Emits one branch into a graph: it takes the operands' values and returns the results.
_Branch = Callable[[Graph, list[Value]], list[Value]]


def _kind(graph: Graph, value: Value) -> Kind:
    value = graph.expr(value)
    return graph.dtype(value), tuple(graph.shape(value))


def _truth(graph: Graph, value: Value) -> Value:
    require(graph.dtype(value) == "bool", "the condition is not a bool")
    return arrays.reshape(graph, graph.with_shape(value, [1] * len(graph.shape(value))), [])


class _Arguments:
    """What a called function receives: the operands that are not `fixed`, then every state."""

    def __init__(self, graph: Graph, operands: Sequence[Input], fixed: Sequence[bool]) -> None:
        self._graph = graph
        self._operands = operands
        self._keys = list(graph.states)
        self.places = [place for place, is_fixed in enumerate(fixed) if not is_fixed]
        self.values = [operands[place].expr for place in self.places]
        self.values += [graph.expr(state.latest) for state in graph.states.values()]
        self.kinds = [_kind(graph, value) for value in self.values]

    @property
    def is_stale(self) -> bool:
        """Whether converting the callee declared a new state, which these arguments lack."""
        return len(self._keys) != len(self._graph.states)

    def receive(self, graph: Graph, values: Sequence[Value]) -> list[Value]:
        """The full operand list, from `values` in the order of `self.values`. Sets the states."""
        self.restore_states(graph, values)
        passed = dict(zip(self.places, values, strict=False))
        return [passed.get(i, x.value) for i, x in enumerate(self._operands)]

    def restore_states(self, graph: Graph, values: Sequence[Value]) -> None:
        for key, value in zip(self._keys, values[len(values) - len(self._keys) :], strict=True):
            graph.states[key].latest = value

    def states(self, graph: Graph) -> list[Value]:
        return [graph.states[key].latest for key in self._keys]


def _is_known(operand: Input) -> bool:
    return operand.is_constant or operand.dtype == "resource"


def _in_callers_terms(
    inner: Graph, parameters: Sequence[relax.Var], kinds: Sequence[Kind], value: Value
) -> Kind:
    """The type of a callee's `value` in the caller's symbols; None for an unknown extent."""
    passed = [
        pair
        for parameter, (_, shape) in zip(parameters, kinds, strict=True)
        for pair in zip(inner.shape(parameter), shape, strict=True)
    ]

    def extent(size: Expr) -> Expr | None:
        if is_static(size):
            return size
        return next((outer for own, outer in passed if inner.same([own], [size])), None)

    dtype, shape = _kind(inner, value)
    return dtype, tuple(map(extent, shape))


def _common(graph: Graph, first: Sequence[Kind], second: Sequence[Kind]) -> list[Kind]:
    require([d for d, _ in first] == [d for d, _ in second], "the subgraphs' types do not agree")
    kinds = []
    for (dtype, a), (_, b) in zip(first, second, strict=True):
        support(len(a) == len(b), "a tensor whose rank depends on the run")
        shape = tuple(
            None if m is None or n is None or not graph.same([m], [n]) else m
            for m, n in zip(a, b, strict=True)
        )
        kinds.append((dtype, shape))
    return kinds


def _open_extents(kinds: Sequence[Kind]) -> int:
    return sum(size is None for _, shape in kinds for size in shape)


@register_operator("IF")
def if_(node: Node, condition: Input, *operands: Input) -> list[Value]:
    ways = [_calling(node, node.options[f"{way}_subgraph_index"]) for way in ("then", "else")]
    return _choose(node.graph, _truth(node.graph, condition.value), ways, operands)


@register_operator("STABLEHLO_CASE")
def case(node: Node, index: Input, *operands: Input) -> list[Value]:
    """An index out of range takes the last branch."""
    index.expect("int32")
    subgraphs = node.options["branch_subgraph_indices"]
    require(subgraphs, "it has no branch")

    def among(first: int, stop: int) -> _Branch:
        """A binary search of the branches; its first operand is the index."""

        def search(graph: Graph, values: list[Value]) -> list[Value]:
            if stop - first == 1:
                return _calling(node, subgraphs[first])(graph, values[1:])
            middle = (first + stop) // 2
            number = arrays.reshape(graph, values[0], [])
            if arrays.is_known(number) and number.dtype != object:
                is_early = np.asarray(0 <= number < middle)
            else:
                is_early = arrays.elementwise(graph, lambda n: in_range(n, middle), number)
            given = zip((index, *operands), values, strict=True)
            ways = [among(first, middle), among(middle, stop)]
            return _choose(graph, is_early, ways, [Input(graph, x.tensor, v) for x, v in given])

        return search

    return among(0, len(subgraphs))(node.graph, _values([index, *operands]))


def _calling(node: Node, subgraph: int) -> _Branch:
    def call(graph: Graph, values: list[Value]) -> list[Value]:
        outputs = node.inline(graph, subgraph, values)
        return [x.value if _is_known(x) or graph is node.graph else x.expr for x in outputs]

    return call


def _choose(
    graph: Graph, truth: Value, ways: Sequence[_Branch], operands: Sequence[Input]
) -> list[Value]:
    """A two-way branch: the results of `ways[0]` if `truth` holds, else of `ways[1]`."""
    if arrays.is_known(truth):
        return ways[not truth](graph, _values(operands))
    arguments = _Arguments(graph, operands, [_is_known(operand) for operand in operands])
    returned: list[list[Kind]] = []

    def define(way: _Branch) -> tvm.ir.GlobalVar:
        def body(inner: Graph, parameters: list[relax.Var]) -> list[Value]:
            outputs = way(inner, arguments.receive(inner, parameters))
            support(not any(isinstance(x, Handle) for x in outputs), "a choice between variables")
            results = [*map(inner.expr, outputs), *arguments.states(inner)]
            kinds = arguments.kinds
            returned.append([_in_callers_terms(inner, parameters, kinds, x) for x in results])
            return results

        return calls.define(graph, "tflite_branch", arguments.kinds, body)

    then, otherwise = map(define, ways)
    if arguments.is_stale:
        return _choose(graph, truth, ways, operands)
    choose = calls.branch(graph, then, otherwise, arguments.kinds)
    results = calls.call(graph, choose, [truth, *arguments.values], _common(graph, *returned))
    arguments.restore_states(graph, results)
    return results[: len(results) - len(graph.states)]


def _values(operands: Sequence[Input]) -> list[Value]:
    return [operand.value for operand in operands]


@register_operator("WHILE")
def while_(node: Node, *operands: Input) -> list[Value]:
    graph = node.graph
    test, step = (node.options[f"{part}_subgraph_index"] for part in ("cond", "body"))
    loop = graph.model.subgraphs[step]
    require(
        len(loop.inputs) == len(loop.outputs) == len(operands),
        "the body does not return what it takes",
    )
    count = len(operands)
    loop, operands = _hoisting(node, loop_bodies.with_row_updates(loop), operands)
    passed_on = [a == b for a, b in zip(loop.inputs, loop.outputs, strict=True)]
    fixed = [
        x.dtype == "resource" or (x.is_constant and is_passed_on)
        for x, is_passed_on in zip(operands, passed_on, strict=True)
    ]

    def goes_on(where: Graph, values: list[Value]) -> Value:
        outputs = node.inline(where, test, values[:count])
        require(len(outputs) == 1, "the condition must have one output")
        return _truth(where, outputs[0].value)

    first = goes_on(graph, _values(operands))
    arguments = _Arguments(graph, operands, fixed)
    kinds = [("bool", ()), *arguments.kinds]
    returned: list[Kind] = []

    def body(inner: Graph, parameters: list[relax.Var]) -> list[Value]:
        outputs = node.inline(inner, loop, arguments.receive(inner, parameters[1:]))
        carried = [
            _as_declared(inner, outputs[place], parameter)
            for place, parameter in zip(arguments.places, parameters[1:], strict=False)
        ]
        passed = dict(zip(arguments.places, carried, strict=True))
        again = goes_on(inner, [passed.get(i, x.value) for i, x in enumerate(operands)])
        results = [again, *carried, *arguments.states(inner)]
        returned[:] = [_in_callers_terms(inner, parameters, kinds, x) for x in results]
        return results

    # Find the loop's types as a fixed point: leave open each extent that the body changes, and
    # convert the body again, until its results have the types of its parameters.
    while True:
        function = calls.define(graph, "tflite_step", kinds, body)
        if arguments.is_stale:
            arguments = _Arguments(graph, operands, fixed)
            kinds = [("bool", ()), *arguments.kinds]
            continue
        common = _common(graph, kinds, returned)
        if _open_extents(common) == _open_extents(kinds):
            break
        kinds = common
    repeated = calls.repeat(graph, function, kinds)
    finals = calls.call(graph, repeated, [first, *arguments.values], kinds)[1:]
    return arguments.receive(graph, finals)[:count]


def _hoisting(
    node: Node, loop: Subgraph, operands: Sequence[Input]
) -> tuple[Subgraph, tuple[Input, ...]]:
    """The body and the operands, once the products with the steps of a sequence come first."""
    graph, extra = node.graph, []
    sequences = [
        place
        for place, x in enumerate(operands)
        if loop.inputs[place] == loop.outputs[place]
        and x.dtype == "float32"
        and x.rank == 3
        and graph.same(x.shape[2:], loop.tensors[loop.inputs[place]].shape[2:])
    ]
    loop, hoisted = loop_bodies.without_input_products(loop, sequences)
    for each, index in zip(hoisted, loop.inputs[len(operands) :], strict=True):
        steps, batch, depth = (sequence := operands[each.sequence]).shape
        rows = arrays.reshape(graph, sequence.expr, [steps * batch, depth])
        (sums,) = node.inline(graph, each.product, [graph.expr(rows)])
        value = arrays.reshape(graph, sums.expr, [steps, batch, sums.shape[1]])
        extra.append(Input(graph, loop.tensors[index], graph.expr(value)))
    return loop, (*operands, *extra)


def _as_declared(graph: Graph, output: Input, parameter: relax.Var) -> Value:
    """A loop's `output`, cast to the fixed extents that the file declares for it.

    TensorFlow's converter updates a row by slicing around it and concatenating, which hides that
    the shape stays the same. A declared 1 is not trusted: old files store open extents as 1.
    """
    taken, declared = graph.shape(parameter), output.tensor.shape_signature
    if not len(taken) == len(declared) == output.rank:
        return output.expr
    shape = [
        n if is_static(before) and before == n != 1 and not is_static(after) else after
        for before, after, n in zip(taken, output.shape, declared, strict=True)
    ]
    if graph.same(shape, output.shape):
        return output.expr
    # This runs at every step, and a cast to fixed extents costs less than `with_shape`.
    return graph.builder.match_cast(output.expr, relax.TensorType(shape, graph.dtype(output.expr)))


@register_operator("STABLEHLO_COMPOSITE")
def composite_(node: Node, *operands: Input) -> list[Value]:
    graph, options = node.graph, node.options
    given = [x for x in operands if x.dtype != "resource"]
    with graph.sharing([(x.value, x.expr) for x in given]):
        outputs = node.inline(graph, options["decomposition_subgraph_index"], _values(operands))

    def named(position: int, result: Input) -> Value:
        if arrays.is_known(result.value) or result.dtype == "resource":
            return result.value
        attributes = options["composite_attributes"] or ()
        attrs = CompositeAttrs(
            options["name"] or "", options["version"], attributes, position, len(outputs)
        )
        return composite(relax.Tuple([x.expr for x in given]), result.expr, attrs=attrs)

    return [named(*output) for output in enumerate(outputs)]
