"""What all kinds of layer share. A layer is plain data: all that a backend needs for one kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from tvm import relax

from ..ir.graph import Var, extents_of
from ..kernels.scalars import Expr, static_shape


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


def image_of(value: relax.Expr) -> Image | None:
    """A rank-4 tensor as NHWC, if only its batch is symbolic."""
    shape = extents_of(value)
    known = static_shape(shape[1:]) if shape is not None and len(shape) == 4 else None
    return Image(shape[0], *known) if shape and known and all(known) else None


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
class StepTensor:
    """A run-time tensor with an element for each element of a layer's result."""

    var: Var
    channels: int  # It counts as `fill` in the layer's further channels.
    fill: float = 0
    is_per_image: bool = False  # It has one pixel, which is broadcast over the image.


@dataclass(frozen=True, eq=False)
class Step:
    """An elementwise operation on a layer's result: `apply(value)` or `apply(value, operand)`.

    Both are scalars or vectors: float32, or for a quantised layer stored values as int32. The
    operand is `per_channel[channel]`, or the matching element of `tensor`.
    """

    apply: Callable[..., Expr]
    per_channel: np.ndarray | None = None
    tensor: StepTensor | None = None


@dataclass(frozen=True, eq=False)
class Quantized:
    """The layer sums in integers. `qnn.requantize` by `factors` gives its result, if it has any."""

    is_int8: bool  # both the input and the centred weights
    input_zero_point: int = 0
    weight_bits: int = 8  # that each weight is stored in, before it is centred
    output_zero_point: int = 0
    factors: tuple[np.ndarray, ...] = ()
    rounding: str = ""
    bounds: tuple[int, int] = (0, 0)  # centred


@dataclass(frozen=True, eq=False)
class Dynamic:
    """The input and the result are float. Each row or image is first quantised by `scheme`."""

    scheme: str
    scales: np.ndarray  # of the weights: a row per output channel, and a column per block

    @property
    def blocks(self) -> int:
        return int(self.scales.shape[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """result = steps(layer(source) + bias). The steps are its epilogue."""

    name: ClassVar[str]  # names its kernels
    has_epilogue: ClassVar[bool] = True

    anchor: Var  # the variable of the operator that gives the layer its kind
    source: Var
    result: Var
    input: Image
    output: Image
    bias: np.ndarray | None = None
    steps: tuple[Step, ...] = ()
    quantized: Quantized | None = None
    dynamic: Dynamic | None = None
    absorbs: tuple[Var, ...] = ()  # operators besides the anchor and the steps that it computes
    result_zero_point: int = 0  # after the steps

    @property
    def gives_sums(self) -> bool:
        """Whether the result is a quantised layer's int32 sums, not yet rescaled."""
        return self.quantized is not None and not (self.quantized.factors or self.dynamic)

    @property
    def step_dtype(self) -> str:
        return "int32" if self.quantized and not self.dynamic else "float32"

    @property
    def step_tensors(self) -> list[StepTensor]:
        return [step.tensor for step in self.steps if step.tensor is not None]

    @property
    def reads(self) -> list[Var]:
        return [self.source, *(tensor.var for tensor in self.step_tensors)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Layer):
    """Each output pixel comes from a window of input pixels."""

    window: Window = field(default_factory=Window)


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Windowed):
    # A row per output channel, in (y, x, channel) order; centred if quantised. It is a SciPy CSR
    # array where the model stores it sparse, and absent weights must then be skipped.
    weights: Any

    @property
    def is_stored_sparse(self) -> bool:
        return not isinstance(self.weights, np.ndarray)

    @property
    def density(self) -> float:
        stored = self.weights.nnz if self.is_stored_sparse else np.count_nonzero(self.weights)
        return float(stored / math.prod(self.weights.shape))
