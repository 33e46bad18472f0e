"""A TFLite file as plain data. Nothing past the reader sees the flatbuffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

ABSENT = -1  # The tensor index of an optional operand that is left out.


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all or one per slice of `axis`."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int


@dataclass(frozen=True)
class Level:
    """One level of a sparse tensor: dense, or compressed into segments and indices."""

    dense_size: int
    segments: np.ndarray | None = None
    indices: np.ndarray | None = None


@dataclass(frozen=True)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[Level, ...]


@dataclass(frozen=True)
class Tensor:
    index: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    shape_signature: tuple[int | None, ...]
    data: np.ndarray | None = None  # Of `shape`; only the stored values if the tensor is sparse.
    quantization: Quantization | None = None
    sparsity: Sparsity | None = None
    is_variable: bool = False
    unsupported: str | None = None  # Why no operator can use this tensor.
    bits: int | None = None  # 4 or 2 for int4 and int2, whose `dtype` is int8.
    block_scales: int | None = None  # The index of the tensor that has a scale for each block.
    block_shape: tuple[int, ...] = ()  # A block's extent along each axis.
    has_block_shape: bool = False  # False for an older file, which gives only `block_size`.

    def as_dense(self) -> Tensor:
        return replace(self, sparsity=None, data=None)

    def __str__(self) -> str:
        return f"tensor {self.index} ({self.name!r})"


class Options(dict[str, Any]):
    """An operator's options by their schema names. As in LiteRT, an absent one reads as 0."""

    def __missing__(self, key: str) -> int:
        return 0


@dataclass(frozen=True)
class OperatorDef:
    index: int
    opcode: str  # The builtin's name, or a custom operator's own.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Options
    custom_options: bytes
    unsupported: str | None = None  # What in its tables is from a newer schema.

    @property
    def called_subgraphs(self) -> list[int]:
        single = [index for name, index in self.options.items() if name.endswith("subgraph_index")]
        return [*single, *self.options.get("branch_subgraph_indices", ())]

    def __str__(self) -> str:
        return f"operator {self.index} ({self.opcode})"


@dataclass(frozen=True)
class Subgraph:
    index: int
    tensors: tuple[Tensor, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[OperatorDef, ...]


@dataclass(frozen=True)
class SignatureDef:
    """An entry point, with its names for the subgraph's inputs and outputs by tensor index."""

    key: str | None
    subgraph: Subgraph
    inputs: Mapping[int, str]
    outputs: tuple[tuple[int, str], ...]  # Two names may share a tensor.


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[SignatureDef, ...]  # Never empty; the first is the default.
    content: bytes

    def signature(self, key: str | None) -> SignatureDef:
        for signature in self.signatures:
            if key is None or key == signature.key:
                return signature
        keys = [signature.key for signature in self.signatures if signature.key is not None]
        raise ValueError(f"the model has no signature {key!r}; its signatures are {keys}")
