"""Undo the long ways round that TensorFlow's sparse and ragged functions take.

Each of these has a size that depends on the data, which a later pass could no longer remove.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from relay_sparse.kernels import sparse_tensors

from .converters.flex_sparse import SEGMENT_OPCODES
from .graph import Value
from .model import OperatorDef, Subgraph
from .node import Input, Node
from .table import Converter

# A pattern is (opcode, *operands). An operand is a pattern; a name, which stands for the same
# tensor wherever it occurs; a number or a list, for that constant; or `...` for anything.
_LIMIT = ("MAXIMUM", ("REDUCE_MAX", "repeats", [0]), 0)
_TILED = ("TILE", ("EXPAND_DIMS", "values", 1), ("PACK", 1, "limit"))
_MASK = ("LESS", ("RANGE", 0, "limit", 1), ("EXPAND_DIMS", "repeats", -1))
_REPEAT = (
    "GATHER",
    ("RESHAPE", _TILED, ...),
    ("RESHAPE", ("WHERE", ("RESHAPE", _MASK, [-1])), [-1]),
)
_CLAMPED = ("MINIMUM", ("MAXIMUM", ..., "size"), "size")
_SIZE_OPERANDS = {
    "FlexBincount": 1,
    "FlexDenseBincount": 1,
    "FlexRaggedBincount": 2,
    "FlexSparseBincount": 3,
}


def _repeat(node: Node, values: Input, repeats: Input) -> Value:
    graph = node.graph
    counts = graph.with_shape(repeats.expr, values.shape)
    (total,) = graph.extents(graph.kernel(sparse_tensors.count_repeats, counts))
    return graph.kernel(lambda x, n: sparse_tensors.repeat(x, n, total), values.expr, counts)


# The operators that only this module writes.
CONVERTERS: dict[str, Converter] = {"tf.repeat": _repeat}


def simplified(subgraph: Subgraph) -> list[OperatorDef]:
    """The operators, with each idiom's last one replaced and those that only it needed left out."""
    matcher = _Matcher(subgraph)
    operators = [matcher.shortened(operator) for operator in subgraph.operators]
    was_read = {index for operator in subgraph.operators for index in operator.inputs}
    readers = Counter([*subgraph.outputs, *(i for operator in operators for i in operator.inputs)])
    kept = []
    for operator in reversed(operators):
        is_unread = not any(readers[index] for index in operator.outputs)
        if is_unread and was_read.intersection(operator.outputs) and operator.opcode in _PURE:
            readers.subtract(operator.inputs)
        else:
            kept.append(operator)
    return kept[::-1]


_PURE = {
    *("GATHER", "UNIQUE", "RESHAPE", "TILE", "EXPAND_DIMS", "PACK", "WHERE", "LESS", "RANGE"),
    *("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_PROD", "SHAPE", "ADD", "MUL", "CAST", "GREATER"),
}


def _takes_rows(operator: OperatorDef) -> bool:
    is_plain = not (operator.options["axis"] or operator.options["batch_dims"])
    return operator.opcode == "GATHER" and is_plain and len(operator.inputs) == 2


class _Matcher:
    def __init__(self, subgraph: Subgraph) -> None:
        self._tensors = subgraph.tensors
        self._makers = {i: operator for operator in subgraph.operators for i in operator.outputs}

    def shortened(self, operator: OperatorDef) -> OperatorDef:
        return (
            self._without_unique(operator)
            or self._as_repeat(operator)
            or self._with_fixed_size(operator)
            or operator
        )

    def _matches(self, pattern: Any, index: int, names: dict[str, int]) -> bool:
        if pattern is ...:
            return True
        if isinstance(pattern, str):
            return index >= 0 and names.setdefault(pattern, index) == index
        if not isinstance(pattern, tuple):
            data = self._tensors[index].data if index >= 0 else None
            return data is not None and data.size == 1 and data.tolist() == pattern
        maker = self._makers.get(index)
        if maker is None or (maker.opcode, len(maker.inputs)) != (pattern[0], len(pattern) - 1):
            return False
        pairs = zip(pattern[1:], maker.inputs, strict=True)
        return all(self._matches(part, operand, names) for part, operand in pairs)

    def _without_unique(self, operator: OperatorDef) -> OperatorDef | None:
        """table[distinct][places] is table[ids], where UNIQUE made the two from the ids."""
        if not (_takes_rows(operator) or operator.opcode in SEGMENT_OPCODES):
            return None
        if len(operator.inputs) < 2:
            return None
        gather, unique = (self._makers.get(index) for index in operator.inputs[:2])
        if not (gather and unique and _takes_rows(gather) and unique.opcode == "UNIQUE"):
            return None
        if unique.outputs != (gather.inputs[1], operator.inputs[1]) or len(unique.inputs) != 1:
            return None
        return replace(operator, inputs=(gather.inputs[0], *unique.inputs, *operator.inputs[2:]))

    def _as_repeat(self, operator: OperatorDef) -> OperatorDef | None:
        """`tf.repeat` tiles a vector up to the largest count, and masks what is too many."""
        names: dict[str, int] = {}
        if not (_takes_rows(operator) and len(operator.outputs) == 1):
            return None
        if not self._matches(_REPEAT, operator.outputs[0], names):
            return None
        vectors = [
            self._tensors[i] for i in (names["values"], names["repeats"], operator.inputs[0])
        ]
        if any(len(x.shape) != 1 or x.dtype not in ("int32", "int64") for x in vectors):
            return None
        if not self._matches(_LIMIT, names["limit"], names):
            return None
        return replace(operator, opcode="tf.repeat", inputs=(names["values"], names["repeats"]))

    def _with_fixed_size(self, operator: OperatorDef) -> OperatorDef | None:
        """A bincount whose minlength is its maxlength still computes its size from the values."""
        names: dict[str, int] = {}
        at, inputs = _SIZE_OPERANDS.get(operator.opcode), list(operator.inputs)
        if at is None or at >= len(inputs) or not self._matches(_CLAMPED, inputs[at], names):
            return None
        inputs[at] = names["size"]
        return replace(operator, inputs=tuple(inputs))
