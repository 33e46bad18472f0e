"""A layer of a network as plain data: what a target needs in order to write one kernel for it."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..kernels.scalars import Expr

Var = Any  # a Relax variable


class Kind(enum.Enum):
    CONV = "convolution"
    MATMUL = "matrix product"  # a 1x1 convolution of an image of one row
    DEPTHWISE = "depthwise convolution"
    MAX_POOL = "max pooling"
    GLOBAL_MEAN = "global mean"
    RESIZE = "bilinear resize"
    DEPTH_TO_SPACE = "depth to space"
    ELEMENTWISE = "elementwise"


@dataclass(frozen=True)
class Image:
    """NHWC extents. Only `batch`, or the `width` of a matrix product, may be symbolic."""

    batch: Expr
    height: int
    width: Expr
    channels: int

    @property
    def pixels(self) -> Expr:
        return self.height * self.width


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.strides == (1, 1) and not any(self.padding)

    def span(self, axis: int, outputs: int = 1) -> int:
        """How many input rows (axis 0) or columns (axis 1) that many outputs read."""
        return (outputs - 1) * self.strides[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True, eq=False)
class Step:
    """An elementwise operation on a layer's result: `apply(value)` or `apply(value, operand)`.

    Both are scalars or vectors: float32, or for a quantised layer raw values as int32. The operand
    is `per_channel[channel]`, or the same element of `tensor`. That has the extents `tensor_image`:
    it is zero past its last channel, and is broadcast if it has one pixel.
    """

    apply: Callable[..., Expr]
    per_channel: np.ndarray | None = None
    tensor: Var = None
    tensor_image: Image | None = None


@dataclass(frozen=True, eq=False)
class Quantization:
    """The sum is over centred values; `qnn.rescale` by `scale` within `bounds` gives the result."""

    is_int8: bool  # both the input and the centred weights
    input_zero_point: int
    output_zero_point: int = 0
    scale: np.ndarray | None = None  # None: the result is the int32 sum itself
    bounds: tuple[int, int] = (0, 0)  # centred


@dataclass(frozen=True, eq=False)
class Layer:
    """result = steps(kind(source) + bias)."""

    kind: Kind
    anchor: Var  # the variable of the operator that gives the layer its kind
    source: Var
    result: Var
    input: Image
    output: Image
    window: Window = field(default_factory=Window)
    # A row per output channel, in (y, x, channel) order; centred if quantised. It is a SciPy CSR
    # array where the model stores it sparse, and absent weights must then be skipped.
    weights: Any = None
    bias: np.ndarray | None = None
    steps: tuple[Step, ...] = ()
    quantization: Quantization | None = None
    result_zero_point: int = 0  # after the steps
    # For a resize: the source coordinate of each output row, and of each output column.
    coordinates: tuple[np.ndarray, ...] = ()

    @property
    def is_stored_sparse(self) -> bool:
        return not isinstance(self.weights, np.ndarray)

    @property
    def gives_sums(self) -> bool:
        """Whether the result is a quantised layer's int32 sums, not yet rescaled."""
        return self.quantization is not None and self.quantization.scale is None

    @property
    def density(self) -> float:
        stored = self.weights.nnz if self.is_stored_sparse else np.count_nonzero(self.weights)
        return float(stored / math.prod(self.weights.shape))

    @property
    def operands(self) -> list[Var]:
        """The run-time tensors that the steps read."""
        return [step.tensor for step in self.steps if step.tensor is not None]
