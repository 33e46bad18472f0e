"""Two rewrites of a WHILE's body, for the loops that Keras writes for its recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .model import ABSENT, OperatorDef, Options, Subgraph

# An option of DYNAMIC_UPDATE_SLICE that no file has: its start is one row's index, to be checked.
ROW_INDEX = "row index"
_ONLY_MOVE = ("CONCATENATION", "GATHER", "RESHAPE", "SLICE")


@dataclass(frozen=True)
class Hoisted:
    """`product` is to be applied to all steps of the loop's operand `sequence` beforehand."""

    sequence: int
    product: Subgraph


class _Body:
    def __init__(self, body: Subgraph) -> None:
        self.tensors = body.tensors
        self._makers = {index: op for op in body.operators for index in op.outputs}

    def maker(self, index: int, opcode: str, arity: int) -> OperatorDef | None:
        op = self._makers.get(index)
        fits = op and (op.opcode, len(op.inputs), len(op.outputs)) == (opcode, arity, 1)
        is_plain = op and not op.unsupported and not op.options["fused_activation_function"]
        return op if op and fits and is_plain and ABSENT not in op.inputs else None

    def is_constant(self, index: int) -> bool:
        return index == ABSENT or self.tensors[index].data is not None

    def holds(self, index: int, value: int, count: int) -> bool:
        data = self.tensors[index].data
        return data is not None and data.size == count and bool((data == value).all())

    def first_then(self, index: int, value: int, count: int) -> int | None:
        """The scalar `i`, if the tensor is [i, value, value, ...] with `count` elements."""
        joined = self.maker(index, "CONCATENATION", 2)
        if not joined or not self.holds(joined.inputs[1], value, count - 1):
            return None
        first = self.maker(joined.inputs[0], "RESHAPE", 2)
        return first.inputs[0] if first and self.tensors[first.inputs[0]].shape == () else None

    def as_row_update(self, op: OperatorDef) -> OperatorDef | None:
        if not op.outputs or op is not self.maker(op.outputs[0], "CONCATENATION", 3):
            return None
        before, after = (self.maker(index, "SLICE", 3) for index in op.inputs[::2])
        if op.options["axis"] or not before or not after or before.inputs[0] != after.inputs[0]:
            return None
        whole, row = before.inputs[0], self.tensors[op.inputs[1]]
        rank = len(row.shape)
        index = self.first_then(before.inputs[2], -1, rank)
        following = self.first_then(after.inputs[1], 0, rank)
        step = None if following is None else self.maker(following, "ADD", 2)
        is_update = (
            step is not None
            and step.inputs[0] == index
            and self.holds(step.inputs[1], 1, 1)
            and self.holds(before.inputs[1], 0, rank)
            and self.holds(after.inputs[2], -1, rank)
            and row.shape_signature[:1] == (1,)
            and row.quantization is None
        )
        if index is None or not is_update:
            return None
        inputs, options = (whole, row.index, index), Options({ROW_INDEX: True})
        return replace(op, opcode="DYNAMIC_UPDATE_SLICE", inputs=inputs, options=options)

    def step_read(self, op: OperatorDef) -> OperatorDef | None:
        """The GATHER of one step of a sequence, if `op` multiplies that by constant weights."""
        if op.opcode != "FULLY_CONNECTED" or len(op.inputs) < 2 or len(op.outputs) != 1:
            return None
        read = self.maker(op.inputs[0], "GATHER", 2)
        if (
            not read
            or read.options["axis"]
            or read.options["batch_dims"]
            or ABSENT in op.inputs[:2]
        ):
            return None
        sequence, index = (self.tensors[i] for i in read.inputs)
        fits = len(sequence.shape) == 3 and index.shape == () and sequence.dtype == "float32"
        weights = self.tensors[op.inputs[1]]
        has_constant_weights = all(map(self.is_constant, op.inputs[1:]))
        return (
            read
            if fits and has_constant_weights and weights.shape[1:] == sequence.shape[2:]
            else None
        )


def with_row_updates(body: Subgraph) -> Subgraph:
    """So that a step need not copy all the steps before it.

    concat(x[:i], row, x[i + 1:])  ->  dynamic_update_slice(x, row, i)
    """
    view = _Body(body)
    return _with_operators(body, [view.as_row_update(op) or op for op in body.operators])


def without_input_products(
    body: Subgraph, sequences: Sequence[int]
) -> tuple[Subgraph, list[Hoisted]]:
    """One product over all steps reads its weights once. Its result is one more loop operand.

    dense(x[i])  ->  dense(x)[i], where x is an operand that is listed in `sequences`
    """
    view, places = _Body(body), {body.inputs[place]: place for place in sequences}
    operators, hoisted, tensors = [], [], list(body.tensors)
    for op in body.operators:
        if (read := view.step_read(op)) and read.inputs[0] in places:
            product = replace(body, inputs=op.inputs[:1], outputs=op.outputs, operators=(op,))
            hoisted.append(Hoisted(places[read.inputs[0]], product))
            row = tensors[op.outputs[0]]
            shape, signature = (1, *row.shape), (None, *row.shape_signature)
            tensors.append(replace(row, index=len(tensors), shape=shape, shape_signature=signature))
            op = replace(read, inputs=(len(tensors) - 1, read.inputs[1]), outputs=op.outputs)
        operators.append(op)
    added = tuple(range(len(body.tensors), len(tensors)))
    inputs, outputs = body.inputs + added, body.outputs + added
    body = replace(body, tensors=tuple(tensors), inputs=inputs, outputs=outputs)
    return _with_operators(body, operators), hoisted


def _with_operators(body: Subgraph, operators: Sequence[OperatorDef]) -> Subgraph:
    """Without the operators whose results only the replaced ones read."""
    were_read = {index for op in body.operators for index in op.inputs}
    needed = set(body.outputs)

    def kept() -> Iterator[OperatorDef]:
        for op in reversed(operators):
            is_spare = op.opcode in _ONLY_MOVE and were_read.issuperset(op.outputs)
            if not is_spare or needed.intersection(op.outputs):
                needed.update(op.inputs)
                yield op

    return replace(body, operators=tuple(kept())[::-1])
