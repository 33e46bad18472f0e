"""What a converter is given: the operator as a `Node`, and each operand as an `Input`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers import flexbuffers
from tvm import relax

from relay_sparse.kernels.scalars import Expr
from relay_sparse.runtime.strings import STRING

from .graph import Graph, Value
from .model import OperatorDef, Options, Quantization, Subgraph, Tensor
from .symbolic import require, support

QUANTIZED_DTYPES = ("int8", "uint8", "int16")


@dataclass(frozen=True)
class Handle:
    """The value of a resource tensor: the name of a variable or of a hash table."""

    container: str
    name: str
    tensor: int


class Slot:
    """A tensor's declared type and quantisation."""

    def __init__(self, tensor: Tensor) -> None:
        support(tensor.unsupported is None, f"{tensor.unsupported}, as in {tensor}")
        self.tensor = tensor
        self.dtype = tensor.dtype

    @property
    def is_quantized(self) -> bool:
        parameters = self.tensor.quantization
        has_scales = self.tensor.block_shape or (parameters and parameters.scales.any())
        return self.dtype in QUANTIZED_DTYPES and bool(has_scales)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest stored integer."""
        if self.tensor.bits:
            return -(2 ** (self.tensor.bits - 1)), 2 ** (self.tensor.bits - 1) - 1
        bounds = np.iinfo(self.dtype)
        return int(bounds.min), int(bounds.max)

    @functools.cached_property
    def quantization(self) -> Quantization:
        parameters = self.tensor.quantization
        support(not self.tensor.block_shape, f"blockwise quantisation here, as in {self.tensor}")
        require(parameters is not None, f"{self.tensor} has no quantisation parameters")
        assert parameters is not None
        scales, zero_points = parameters.scales, parameters.zero_points
        require(
            np.isfinite(scales).all() and (scales >= 0).all() and scales.any(),
            f"{self.tensor} has a scale that is not positive and finite",
        )
        bounds = np.iinfo(self.dtype)
        require(
            ((bounds.min <= zero_points) & (zero_points <= bounds.max)).all(),
            f"{self.tensor} has a zero point outside {self.dtype}",
        )
        return parameters

    @property
    def scale(self) -> np.float32:
        scales = self.quantization.scales
        support((scales == scales[0]).all(), f"per-channel scales on {self.tensor}")
        return np.float32(scales[0])

    @property
    def zero_point(self) -> int:
        zero_points = self.quantization.zero_points
        support((zero_points == zero_points[0]).all(), f"per-channel zero points on {self.tensor}")
        return int(zero_points[0])

    def expect(self, *dtypes: str) -> None:
        support(
            self.dtype in dtypes, f"{self.dtype} in {self.tensor}; it takes {', '.join(dtypes)}"
        )


class Input(Slot):
    """A tensor with its value. `expr` always works; `value` is an array if it is a constant."""

    def __init__(self, graph: Graph, tensor: Tensor, value: Value | None) -> None:
        super().__init__(tensor)
        self._graph = graph
        self._value = value

    @property
    def value(self) -> Value:
        require(self.tensor.sparsity is None, f"{self.tensor} is sparse and needs a DENSIFY")
        require(self._value is not None, f"{self.tensor} has no value")
        return self._value

    @functools.cached_property
    def expr(self) -> relax.Expr:
        require(self.dtype != "resource", f"{self.tensor} is a resource, where data is needed")
        return self._graph.expr(self.value, self.dtype)

    @property
    def is_constant(self) -> bool:
        return isinstance(self._value, np.ndarray) and self._value.dtype != object

    @property
    def typed(self) -> Value:
        """`value`, with symbolic integers made into a tensor of this operand's dtype."""
        return self.value if self.is_constant else self.expr

    @functools.cached_property
    def shape(self) -> list[Expr]:
        """As the model sees it: without the axis of a string's bytes."""
        if self._value is None:
            return list(self.tensor.shape)
        return self._graph.shape(self._value)[: -1 if self.dtype == STRING else None]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def expect_rank(self, *ranks: int) -> None:
        wanted = " or ".join(map(str, ranks))
        require(self.rank in ranks, f"{self.tensor} must have rank {wanted}, not {self.rank}")

    def integers(self) -> list[Expr]:
        """The elements of a shape-like tensor; symbolic where the model computes them."""
        require(self.dtype != STRING, f"{self.tensor} holds strings, where integers are needed")
        return self._graph.integers(self.value)

    def integer(self) -> Expr:
        values = self.integers()
        require(len(values) == 1, f"{self.tensor} must have one element, not {len(values)}")
        return values[0]


@dataclass(frozen=True)
class Node:
    """One operator of the model, in the graph that is being built."""

    graph: Graph
    subgraph: Subgraph
    operator: OperatorDef
    # Converts another subgraph into a graph, from its inputs' values to its outputs.
    inline: Callable[[Graph, int | Subgraph, Sequence[Value]], list[Input]]

    @property
    def options(self) -> Options:
        return self.operator.options

    @functools.cached_property
    def custom_options(self) -> dict[str, Any]:
        """A custom operator's FlexBuffers map; `operator.custom_options` has the raw bytes."""
        return _flexbuffer_map(self.operator.custom_options, "the custom options")

    def map_option(self, name: str) -> dict[str, Any]:
        """An option that holds a FlexBuffers map, such as `quant_spec`; empty if it is absent."""
        return _flexbuffer_map(bytes(self.options[name] or ()), name)

    @functools.cached_property
    def outputs(self) -> list[Slot]:
        return [Slot(self.subgraph.tensors[index]) for index in self.operator.outputs]

    @property
    def output(self) -> Slot:
        require(self.outputs, "it has no output")
        return self.outputs[0]


def _flexbuffer_map(content: bytes, name: str) -> dict[str, Any]:
    if not content:
        return {}
    entries = flexbuffers.GetRoot(content).AsMap
    require(len(entries) <= len(content), f"the map in {name} is corrupt")
    return {key.AsKey: entries[position].Value for position, key in enumerate(entries.Keys)}
