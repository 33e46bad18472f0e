"""Operators on string tensors, which `runtime.strings` lays out as rows of bytes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tvm import te, tirx

from relay_sparse.kernels.builder import Array, Kernel, extern
from relay_sparse.kernels.hashing import same_string
from relay_sparse.kernels.scalars import INDEX, Expr, product, ravel, unravel
from relay_sparse.runtime.strings import STORAGE, STRING

from .. import arrays
from ..graph import Graph, Value
from ..model import Options
from ..node import Input, Node
from ..symbolic import maximum, normalized_axis, require, support
from ..table import Converter

# Their own converters take strings.
_UNCHANGED = {
    *("SHAPE", "RANK", "IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"),
    *("HASHTABLE_IMPORT", "HASHTABLE_FIND"),
    *("FlexLookupTableImportV2", "FlexLookupTableFindV2"),
}
# They only move elements about.
_MOVING = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "PACK", "UNPACK"),
    *("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "REVERSE_V2", "TILE", "BROADCAST_TO", "FILL"),
    *("SELECT", "SELECT_V2", "SPARSE_TO_DENSE", "FlexSparseToDense", "FlexSparseReorder"),
    *("FlexSparseFillEmptyRows", "FlexRaggedTensorToTensor"),
}


def byte_at(rows: te.Tensor, *index: Expr) -> Expr:
    """A byte of a string, or the zero that pads it to any width."""
    return tirx.if_then_else(index[-1] < rows.shape[-1], rows(*index), tirx.const(0, STORAGE))


def _width(graph: Graph, operands: Sequence[Input]) -> Expr:
    return functools.reduce(maximum, (graph.shape(x.value)[-1] for x in operands))


def for_strings(opcode: str, converter: Converter) -> Converter:
    """What stands in for `converter` where its operator reads or writes strings."""
    if opcode in _UNCHANGED:
        return converter
    if opcode in ("EQUAL", "NOT_EQUAL"):
        return _compare
    if opcode in ("GATHER", "GATHER_ND"):
        return functools.partial(_gather, converter)
    support(opcode in _MOVING, "string tensors here")
    return functools.partial(_move, converter)


def _gather(converter: Converter, node: Node, table: Input, indices: Input) -> Value:
    """The bytes are one more axis, so the time does not depend on the table's size."""
    table.expect(STRING)
    indices.expect("int16", "int32", "int64")
    options = Options(node.options, axis=normalized_axis(node.options["axis"], table.rank))
    if node.operator.opcode == "GATHER_ND":
        require(node.graph.simplify(indices.shape[-1] <= table.rank), "too many coordinates")
    rows = Input(node.graph, replace(table.tensor, dtype=STORAGE), table.value)
    return converter(replace(node, operator=replace(node.operator, options=options)), rows, indices)


def _move(converter: Converter, node: Node, *operands: Input) -> list[Value]:
    """Number the strings, let the operator move the numbers, and then fetch their strings."""
    graph = node.graph
    sources = [x for x in operands if x is not None and x.dtype == STRING]
    require(sources, "it makes strings from none")
    starts = [0, *itertools.accumulate(product(x.shape) for x in sources)]
    remaining = iter(starts)

    def numbered(x: Input) -> Input:
        start = next(remaining)
        numbers = graph.generate(x.shape, lambda index: ravel(index, x.shape) + start)
        return Input(graph, replace(x.tensor, dtype=INDEX), graph.expr(numbers))

    def element(index: list[Expr], numbers: te.Tensor, *tensors: te.Tensor) -> Expr:
        number, byte = numbers(*index[:-1]), tirx.const(0, STORAGE)
        for start, source, rows in zip(starts, sources, tensors, strict=False):
            is_here = tirx.all(number >= start, number < start + product(source.shape))
            own = byte_at(rows, *unravel(number - start, source.shape), index[-1])
            byte = tirx.if_then_else(is_here, own, byte)
        return byte

    def fetched(numbers: Value) -> Value:
        shape = graph.settle([*graph.shape(numbers), _width(graph, sources)])
        return graph.generate(shape, element, numbers, *(x.expr for x in sources))

    results = converter(node, *(numbered(x) if x in sources else x for x in operands))
    pairs = zip(node.outputs, results if isinstance(results, list) else [results], strict=True)
    return [fetched(graph.expr(x)) if slot.dtype == STRING else x for slot, x in pairs]


def _compare(node: Node, a: Input, b: Input) -> Value:
    graph = node.graph
    require(a.dtype == b.dtype, f"the operands are {a.dtype} and {b.dtype}")
    shape = arrays.broadcast_shape(graph, [a.shape, b.shape])

    def body(k: Kernel, left: Array, right: Array, out: Array) -> None:
        def compare(position: Expr) -> None:
            index = k.hold(unravel(position, shape))
            first, second = k.hold(
                [
                    ravel(arrays.broadcast_index(graph, index, x.shape, shape), x.shape)
                    for x in (a, b)
                ]
            )
            is_same = same_string(k, left, first, right, second)
            out[position] = is_same if node.operator.opcode == "EQUAL" else tirx.Not(is_same)

        k.each(out.size, out.size, compare)

    return graph.kernel(lambda *x: extern("compare", x, [(shape, "bool")], body)[0], a.expr, b.expr)
