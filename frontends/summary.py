"""Describes a file without converting it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from .converter import OperatorConverter
from .model import SignatureDef, Tensor
from .reader import ModelSource, read_model


@dataclass(frozen=True)
class TensorSummary:
    name: str
    alias: str | None  # Its name in the signature.
    shape: tuple[int, ...]
    shape_signature: tuple[int | None, ...]  # None where the converter left a dimension open.
    dtype: str
    scale: float | None
    zero_point: int | None


@dataclass(frozen=True)
class SignatureSummary:
    key: str | None
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]


@dataclass(frozen=True)
class ModelSummary:
    signatures: tuple[SignatureSummary, ...]  # The first is the default.
    opcodes: dict[str, int]
    unsupported: tuple[str, ...]
    file_bytes: int


def describe(model: ModelSource) -> ModelSummary:
    """A model's entry points and opcodes, also if some of them have no converter."""
    parsed = read_model(model)
    opcodes = Counter(op.opcode for subgraph in parsed.subgraphs for op in subgraph.operators)
    return ModelSummary(
        tuple(map(_signature, parsed.signatures)),
        dict(opcodes.most_common()),
        tuple(sorted(set(opcodes) - set(OperatorConverter.converters))),
        len(parsed.content),
    )


def output_aliases(signature: SignatureDef) -> list[str | None]:
    """The signature's name for each of the subgraph's outputs; a tensor may be listed twice."""
    names = defaultdict(list)
    for index, name in reversed(signature.outputs):
        names[index].append(name)
    return [names[index].pop() if names[index] else None for index in signature.subgraph.outputs]


def _signature(signature: SignatureDef) -> SignatureSummary:
    subgraph = signature.subgraph
    inputs = [subgraph.tensors[index] for index in subgraph.inputs]
    outputs = [subgraph.tensors[index] for index in subgraph.outputs]
    return SignatureSummary(
        signature.key,
        tuple(_tensor(tensor, signature.inputs.get(tensor.index)) for tensor in inputs),
        tuple(map(_tensor, outputs, output_aliases(signature))),
    )


def _tensor(tensor: Tensor, alias: str | None) -> TensorSummary:
    scale = zero_point = None
    if tensor.quantization and tensor.quantization.scales.size == 1:
        scale = float(tensor.quantization.scales[0])
        zero_point = int(tensor.quantization.zero_points[0])
    return TensorSummary(
        tensor.name, alias, tensor.shape, tensor.shape_signature, tensor.dtype, scale, zero_point
    )
