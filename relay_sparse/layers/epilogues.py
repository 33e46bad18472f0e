"""Match the elementwise operators that a layer can apply to its result before storing it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import relax, tirx

from ..ir.graph import Dataflow, Var, dtype_name, extents_of, integers
from ..kernels import qnn
from ..kernels.scalars import Expr, lanes_of, provably_equal, splat, static
from ..ops.activation import hard_swish_of, saturate_of
from ..ops.clamp import clamp_of
from .layer import Image, Step, StepTensor, image_of


def _like(x: Expr, number: float) -> Expr:
    return splat(tirx.const(number, "float32"), lanes_of(x))


def _leaky(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x > _like(x, 0), x, x * slope)


def _gelu(x: Expr) -> Expr:
    return x * _like(x, 0.5) * (_like(x, 1) + tirx.erf(x * _like(x, math.sqrt(0.5))))


def _gelu_tanh(x: Expr) -> Expr:
    return x * tirx.sigmoid((x + x * x * x * _like(x, 0.044715)) * _like(x, math.sqrt(8 / math.pi)))


# With the bound first, min and max pass NaN through.
UNARY: dict[str, Callable[[Expr], Expr]] = {
    "nn.relu": lambda x: tirx.Max(_like(x, 0), x),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": lambda x: x * tirx.sigmoid(x),
    "sigmoid": tirx.sigmoid,
    "tanh": tirx.tanh,
    "sparse.hard_swish": hard_swish_of,
    "sparse.saturate": saturate_of,
}
BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
}


def same_extents(a: relax.Expr, b: relax.Expr) -> bool:
    left, right = extents_of(a), extents_of(b)
    return left is not None and right is not None and are_same(left, right)


def are_same(left: Sequence[Expr], right: Sequence[Expr]) -> bool:
    """Whether two shapes differ at most in leading ones."""
    pairs = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
    return all(provably_equal(a, b) for a, b in pairs)


def per_channel(
    graph: Dataflow, value: relax.Expr, source: Var, channels: int
) -> np.ndarray | None:
    """A constant that, broadcast against `source`, has one entry for each of a layer's channels."""
    array = graph.constant(value)
    if array is None:
        return None
    is_vector = array.size == channels and array.shape[-1:] == (channels,)
    if array.size != 1 and not (is_vector and _ends_in(source, channels)):
        return None
    return np.broadcast_to(array.reshape(-1), (channels,))


def _ends_in(value: relax.Expr, channels: int) -> bool:
    """Whether the last axis is a layer's channels, which after a reshape it may not be."""
    return [static(extent) for extent in (extents_of(value) or [])[-1:]] == [channels]


class Padding(NamedTuple):
    source: Var
    widths: tuple[int, ...]  # before and after each axis
    fill: float


def constant_padding(graph: Dataflow, var: Var) -> Padding | None:
    call = graph.call(var, "nn.pad")
    if call is None or call.attrs.pad_mode != "constant" or not isinstance(call.args[0], relax.Var):
        return None
    widths = integers(call.attrs.pad_width)
    return Padding(call.args[0], widths, call.attrs.pad_value) if min(widths) >= 0 else None


def match_step(graph: Dataflow, var: Var, source: Var, image: Image) -> Step | None:
    """`var` as an operation on `source`, which holds `image` in any shape."""
    if not graph.op_name(var) or not same_extents(var, source):
        return None
    name, call = graph.op_name(var), graph.values[var]
    if name == "sparse.qnn_add":
        attrs = call.attrs

        def add(a: Expr, b: Expr) -> Expr:
            centred = qnn.weighted_sum(
                a, b, attrs.multipliers, attrs.offset, attrs.shift, *qnn.centred_bounds(attrs)
            )
            return centred + attrs.output_zero_point

        return _binary(graph, call, source, image, add)
    if dtype_name(var) != "float32":
        return None
    if name in BINARY:
        return _binary(graph, call, source, image, BINARY[name])
    if not call.args[0].same_as(source):
        return None
    if name in UNARY:
        return Step(UNARY[name])
    if name == "clip" and all(
        isinstance(bound, tirx.FloatImm | tirx.IntImm) for bound in call.args[1:]
    ):
        low, high = (float(bound.value) for bound in call.args[1:])
        return Step(lambda x: tirx.Min(_like(x, high), tirx.Max(_like(x, low), x)))
    if name == "sparse.clamp":
        return Step(lambda x: clamp_of(x, call.attrs.low, call.attrs.high))
    if name == "nn.conv2d":
        factors = _channel_factors(graph, call, image)
        return None if factors is None else Step(BINARY["multiply"], per_channel=factors)
    if name == "nn.leakyrelu":
        return Step(lambda x: _leaky(x, _like(x, call.attrs.alpha)))
    if name == "nn.prelu" and call.attrs.axis in (-1, var.ty.ndim - 1):
        slopes = per_channel(graph, call.args[1], source, image.channels)
        return None if slopes is None else Step(_leaky, per_channel=slopes)
    return None


def _channel_factors(graph: Dataflow, call: relax.Call, image: Image) -> np.ndarray | None:
    """The weights of a 1x1 depthwise convolution, as which converters write a lone batch norm."""
    attrs, weights = call.attrs, graph.constant(call.args[1])
    is_scaling = attrs.data_layout == "NHWC" and attrs.groups == image.channels
    is_scaling = is_scaling and _ends_in(call.args[0], image.channels)
    keeps_pixels = not any(attrs.padding) and all(stride == 1 for stride in attrs.strides)
    if weights is None or weights.size != image.channels or not (is_scaling and keeps_pixels):
        return None
    return weights.reshape(-1)


def _binary(
    graph: Dataflow,
    call: relax.Call,
    source: Var,
    image: Image,
    apply: Callable[[Expr, Expr], Expr],
) -> Step | None:
    left, right = call.args
    other, ordered = (right, apply) if left.same_as(source) else (left, lambda a, b: apply(b, a))
    if other.same_as(source):
        return Step(lambda x: apply(x, x))
    if (constant := per_channel(graph, other, source, image.channels)) is not None:
        return Step(ordered, per_channel=constant)
    tensor = _step_tensor(graph, other, source, image) if isinstance(other, relax.Var) else None
    return Step(ordered, tensor=tensor) if tensor else None


def _step_tensor(graph: Dataflow, other: Var, source: Var, image: Image) -> StepTensor | None:
    if same_extents(other, source):
        pad = constant_padding(graph, other)
        adds_channels = pad and not any(pad.widths[:-1]) and pad.widths[-1] < image.channels
        if pad and adds_channels and _ends_in(source, image.channels):
            return StepTensor(pad.source, image.channels - pad.widths[-1], pad.fill)
        return StepTensor(other, image.channels)
    gate, own = image_of(other), image_of(source)
    if not (gate and own and gate.pixels == 1 and gate.channels == own.channels == image.channels):
        return None
    is_same_batch = all(provably_equal(each.batch, image.batch) for each in (gate, own))
    return StepTensor(other, image.channels, is_per_image=True) if is_same_batch else None
