"""Match the elementwise operators that a layer can apply to its result before storing it."""

import math
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx

from ..ir.graph import Graph, Var, dtype_name
from ..kernels import qnn
from ..kernels.scalars import Expr, folded, lanes_of, provably_equal, splat, static_shape
from ..ops.activation import hard_swish_of, saturate_of
from .kinds import Image, Step


def _like(x: Expr, number: float) -> Expr:
    return splat(tirx.const(number, "float32"), lanes_of(x))


def _leaky(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x > _like(x, 0), x, x * slope)


def _gelu(x: Expr) -> Expr:
    return x * _like(x, 0.5) * (_like(x, 1) + tirx.erf(x * _like(x, math.sqrt(0.5))))


def _gelu_tanh(x: Expr) -> Expr:
    return x * tirx.sigmoid((x + x * x * x * _like(x, 0.044715)) * _like(x, math.sqrt(8 / math.pi)))


# With the bound first, min and max pass NaN through.
_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "nn.relu": lambda x: tirx.Max(_like(x, 0), x),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": lambda x: x * tirx.sigmoid(x),
    "sigmoid": tirx.sigmoid,
    "tanh": tirx.tanh,
    "sparse.hard_swish": hard_swish_of,
    "sparse.saturate": saturate_of,
}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
}


def image_of(value: relax.Expr) -> Image | None:
    """A rank-4 tensor as NHWC, with only its batch symbolic."""
    shape = extents_of(value)
    known = static_shape(shape[1:]) if shape is not None and len(shape) == 4 else None
    return Image(shape[0], *known) if shape and known and all(known) else None


def extents_of(value: relax.Expr) -> list[Expr] | None:
    kind = value.ty
    if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr):
        return [folded(extent) for extent in kind.shape.values]
    return None


def same_extents(a: relax.Expr, b: relax.Expr) -> bool:
    left, right = extents_of(a), extents_of(b)
    if left is None or right is None or len(left) != len(right):
        return False
    return all(map(provably_equal, left, right))


def per_channel(graph: Graph, value: relax.Expr, channels: int) -> np.ndarray | None:
    """A constant that varies along the last axis alone, with one entry per channel."""
    array = graph.constant(value)
    if (
        array is None
        or array.size not in (1, channels)
        or array.shape[-1:] not in ((), (array.size,))
    ):
        return None
    return np.broadcast_to(array.reshape(-1), (channels,))


def zero_padding(graph: Graph, var: Var, zero: float = 0) -> list[int] | None:
    """The widths, before and after each axis, if `var` is a tensor padded with `zero`."""
    call = graph.call(var, "nn.pad")
    if call is None or call.attrs.pad_mode != "constant" or call.attrs.pad_value != zero:
        return None
    widths = [int(width) for width in call.attrs.pad_width]
    return widths if min(widths) >= 0 and isinstance(call.args[0], relax.Var) else None


def match_step(graph: Graph, var: Var, source: Var, image: Image) -> Step | None:
    """`var` as an operation on `source`, whose extents are `image`."""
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
    if name in _BINARY:
        return _binary(graph, call, source, image, _BINARY[name])
    if not call.args[0].same_as(source):
        return None
    if name in _UNARY:
        return Step(_UNARY[name])
    if name == "clip" and all(
        isinstance(bound, tirx.FloatImm | tirx.IntImm) for bound in call.args[1:]
    ):
        low, high = (float(bound.value) for bound in call.args[1:])
        return Step(lambda x: tirx.Min(_like(x, high), tirx.Max(_like(x, low), x)))
    if name == "nn.conv2d":
        factors = _channel_factors(graph, call, image)
        return None if factors is None else Step(_BINARY["multiply"], per_channel=factors)
    if name == "nn.leakyrelu":
        return Step(lambda x: _leaky(x, _like(x, call.attrs.alpha)))
    if name == "nn.prelu" and call.attrs.axis in (-1, var.ty.ndim - 1):
        slopes = per_channel(graph, call.args[1], image.channels)
        return None if slopes is None else Step(_leaky, per_channel=slopes)
    return None


def _channel_factors(graph: Graph, call: relax.Call, image: Image) -> np.ndarray | None:
    """The weights of a 1x1 depthwise convolution, as which converters write a lone batch norm."""
    attrs, weights = call.attrs, graph.constant(call.args[1])
    is_scaling = attrs.data_layout == "NHWC" and attrs.groups == image.channels
    keeps_pixels = not any(attrs.padding) and all(stride == 1 for stride in attrs.strides)
    if weights is None or weights.size != image.channels or not (is_scaling and keeps_pixels):
        return None
    return weights.reshape(-1)


def _binary(
    graph: Graph, call: relax.Call, source: Var, image: Image, apply: Callable[[Expr, Expr], Expr]
) -> Step | None:
    left, right = call.args
    other, ordered = (right, apply) if left.same_as(source) else (left, lambda a, b: apply(b, a))
    if other.same_as(source):
        return Step(lambda x: apply(x, x))
    if (constant := per_channel(graph, other, image.channels)) is not None:
        return Step(ordered, per_channel=constant)
    if not isinstance(other, relax.Var):
        return None
    if same_extents(other, source):
        widths = zero_padding(graph, other)
        if widths and not any(widths[:-1]) and (narrow := image_of(graph.values[other].args[0])):
            return Step(ordered, tensor=graph.values[other].args[0], tensor_image=narrow)
        return Step(ordered, tensor=other, tensor_image=image)
    gate = image_of(other)
    is_gate = gate and image_of(source) and (gate.pixels, gate.channels) == (1, image.channels)
    if gate and is_gate and provably_equal(gate.batch, image.batch):
        return Step(ordered, tensor=other, tensor_image=gate)
    return None
