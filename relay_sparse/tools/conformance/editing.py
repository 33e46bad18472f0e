"""Copies of a .tflite file in which chosen tensors can be read, replaced or disturbed.

LiteRT shows a tensor that XNNPACK computes only if it is an output, so the file has to change.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...frontends.flex import PREFIX
from ...frontends.model import Model, SignatureDef
from ...frontends.reader import read_model
from . import flex, litert
from .litert import Arrays

_SIGNATURE = "edited"
_BUFFER_ALIGNMENT = 16


@dataclass(frozen=True)
class Entry:
    """One entry point of a model."""

    content: bytes
    signature: SignatureDef

    def answers(
        self, calls: Sequence[Arrays], kernel_sets: Sequence[str] = litert.ORACLE
    ) -> list[Arrays]:
        model = read_model(self.content) if PREFIX.encode() in self.content else None
        if model is None or not flex.is_needed(model, self.signature.subgraph):
            return litert.answers(self.content, self.signature, calls, kernel_sets)

        def run_builtins(known: flex.Values, wanted: Sequence[int]) -> Arrays:
            part, inputs = between(self, model, known, wanted)
            arrays = [known[index] for index in inputs]
            return litert.answers(part.content, part.signature, [arrays], kernel_sets)[0]

        return [flex.answers(model, self.signature.subgraph, x, run_builtins) for x in calls]


def exposed(entry: Entry, tensors: Sequence[int]) -> Entry:
    """The outputs become `tensors`."""
    editor = _Editor(entry)
    editor.graph.outputs = list(tensors)
    return editor.finish()


def cut(entry: Entry, tensors: Sequence[int], outputs: Sequence[int]) -> Entry:
    """The readers of each tensor in `tensors` read a new input instead, after the model's own."""
    editor = _Editor(entry)
    editor.redirect({index: editor.add_input(index) for index in tensors})
    editor.graph.outputs = list(outputs)
    return editor.finish()


def between(
    entry: Entry, model: Model, known: Collection[int], outputs: Sequence[int]
) -> tuple[Entry, list[int]]:
    """Only the operators that compute `outputs` from `known` tensors; and which those read."""
    editor, needed, kept = _Editor(entry), set(outputs), []
    for operator in reversed(entry.signature.subgraph.operators):
        is_setup = operator.opcode == "CALL_ONCE" and not any(
            flex.is_needed(model, model.subgraphs[index]) for index in operator.called_subgraphs
        )
        if is_setup or any(index in needed and index not in known for index in operator.outputs):
            kept.append(editor.graph.operators[operator.index])
            needed.update(operator.inputs)
    for subgraph, table in zip(model.subgraphs, editor.model.subgraphs, strict=True):
        if flex.is_needed(model, subgraph):  # LiteRT prepares even those that are never called.
            table.operators, table.outputs = [], []
    inputs = [index for index in known if index in needed]
    editor.graph.operators, editor.graph.inputs = kept[::-1], inputs
    editor.graph.outputs = list(outputs)
    return editor.finish(), inputs


def disturbed(entry: Entry, tensors: Sequence[int]) -> Entry:
    """The readers of each tensor in `tensors` read its sum with a new input."""
    editor = _Editor(entry)
    schema, graph = editor.schema, editor.graph
    add = schema.BuiltinOperator.ADD
    opcode = len(editor.model.operatorCodes)
    editor.model.operatorCodes.append(
        schema.OperatorCodeT(deprecatedBuiltinCode=add, builtinCode=add)
    )
    offsets = {index: editor.add_input(index) for index in tensors}
    sums = {index: editor.add_tensor(index) for index in tensors}
    editor.redirect(sums)
    original, graph.operators = graph.operators, []
    for operator in original:
        graph.operators.append(operator)
        graph.operators += [
            schema.OperatorT(
                opcodeIndex=opcode,
                inputs=[index, offsets[index]],
                outputs=[sums[index]],
                builtinOptionsType=schema.BuiltinOptions.AddOptions,
                builtinOptions=schema.AddOptionsT(),
            )
            for index in operator.outputs
            if index in sums
        ]
    return editor.finish()


class _Aligned:
    """A buffer that kernels can read in place. The generated code aligns it to one byte."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def Pack(self, builder: Any) -> int:
        if self._buffer.data is not None:
            builder.Prep(_BUFFER_ALIGNMENT, len(self._buffer.data))
        return int(self._buffer.Pack(builder))


class _Editor:
    def __init__(self, entry: Entry) -> None:
        from ai_edge_litert import schema_py_generated
        from ai_edge_litert.tools import flatbuffer_utils

        self.schema: Any = schema_py_generated
        self._files: Any = flatbuffer_utils
        self._index = entry.signature.subgraph.index
        self.model: Any = self._files.read_model_from_bytearray(entry.content)
        self.graph: Any = self.model.subgraphs[self._index]
        self.graph.inputs = list(entry.signature.subgraph.inputs)

    def add_tensor(self, like: int) -> int:
        """It keeps the stored shape, from which LiteRT decides what XNNPACK takes."""
        tensor = copy.copy(self.graph.tensors[like])
        tensor.name = f"copy of tensor {like}, number {len(self.graph.tensors)}"
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_input(self, like: int) -> int:
        self.graph.inputs.append(self.add_tensor(like))
        return int(self.graph.inputs[-1])

    def redirect(self, replacements: Mapping[int, int]) -> None:
        for operator in self.graph.operators:
            operator.inputs = [replacements.get(index, index) for index in operator.inputs or ()]

    def finish(self) -> Entry:
        def ports(role: str, tensors: Sequence[int]) -> list[Any]:
            return [self.schema.TensorMapT(f"{role}{n}", index) for n, index in enumerate(tensors)]

        inputs, outputs = ports("in", self.graph.inputs), ports("out", self.graph.outputs)
        self.model.signatureDefs = [
            self.schema.SignatureDefT(inputs, outputs, _SIGNATURE, self._index)
        ]
        for buffer in self.model.buffers:
            if buffer.data is not None:
                # LiteRT takes a tensor with an empty vector for a constant that is too short.
                buffer.data = np.frombuffer(buffer.data, "uint8") if len(buffer.data) else None
        self.model.buffers = [_Aligned(buffer) for buffer in self.model.buffers]
        content = bytes(self._files.convert_object_to_bytearray(self.model))
        return Entry(content, read_model(content).signature(_SIGNATURE))
