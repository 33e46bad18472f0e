"""Element-wise operators of one input."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx

from relay_sparse.kernels.scalars import Expr, is_float
from relay_sparse.ops.activation import hard_swish

from .. import arrays, quantization
from ..graph import Value
from ..node import Input, Node
from ..symbolic import require, support
from ..table import register_operator
from . import integer_activations as integer
from . import lookup_tables

_RELAX_FORMS: dict[str, Callable[[relax.Expr], relax.Expr]] = {
    "ABS": relax.op.abs,
    "CEIL": relax.op.ceil,
    "COS": relax.op.cos,
    "EXP": relax.op.exp,
    "FLOOR": relax.op.floor,
    "HARD_SWISH": hard_swish,
    "LOG": relax.op.log,
    "LOGICAL_NOT": relax.op.logical_not,
    "LOGISTIC": relax.op.sigmoid,
    "NEG": relax.op.negative,
    "RSQRT": relax.op.rsqrt,
    "SIGN": relax.op.sign,
    "SIN": relax.op.sin,
    "SQRT": relax.op.sqrt,
    "SQUARE": relax.op.square,
    "TANH": relax.op.tanh,
}
_SCALAR_FORMS: dict[str, Callable[[Expr], Expr]] = {
    "ELU": lambda x: tirx.Select(x < 0, tirx.exp(x) - 1, x),
    "ROUND": tirx.nearbyint,  # Halves go to the even neighbour.
}
_RANGES = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}
_QUANTIZED_FORMS = {"ABS": integer.absolute, "NEG": integer.negative, "SQRT": integer.square_root}


def _integer_form(node: Node, data: Input) -> Callable[[Node, Input], Value] | None:
    """The converter for quantised `data`, unless that just goes through floats."""
    if not data.is_quantized:
        return None
    tabulated = lookup_tables.FORMS[np.iinfo(data.dtype).bits]
    return {**_QUANTIZED_FORMS, **tabulated}.get(node.operator.opcode)


@register_operator(*_RELAX_FORMS)
def unary(node: Node, data: Input) -> Value:
    opcode = node.operator.opcode
    support((data.dtype == "bool") == (opcode == "LOGICAL_NOT"), f"{data.dtype} values here")
    if convert := _integer_form(node, data):
        return convert(node, data)
    return quantization.through_floats(node, _RELAX_FORMS[opcode], data)


@register_operator(*_SCALAR_FORMS)
def unary_of_scalars(node: Node, data: Input) -> Value:
    support(data.is_quantized or is_float(data.dtype), f"{data.dtype} values here")
    if convert := _integer_form(node, data):
        return convert(node, data)
    form = _SCALAR_FORMS[node.operator.opcode]
    return quantization.through_floats(
        node, lambda x: arrays.elementwise(node.graph, form, x), data
    )


@register_operator(*_RANGES)
def relu(node: Node, data: Input) -> Value:
    support(data.dtype not in ("bool", "complex64"), f"{data.dtype} values here")
    low, high = _RANGES[node.operator.opcode]
    if not data.is_quantized:
        return quantization.clip(node.graph, data.expr, low, high)
    if quantization.same_quantization(data, node.output):
        return relax.op.clip(data.expr, *quantization.bounds(node, (low, high)))
    return integer.two_slopes(node, data, 1, low, high)


@register_operator("GELU")
def gelu(node: Node, data: Input) -> Value:
    if convert := _integer_form(node, data):
        return convert(node, data)
    form = relax.op.nn.gelu_tanh if node.options["approximate"] else relax.op.nn.gelu
    return quantization.through_floats(node, form, data)


@register_operator("LEAKY_RELU")
def leaky_relu(node: Node, data: Input) -> Value:
    slope = float(node.options["alpha"])
    if data.is_quantized:
        return integer.two_slopes(node, data, slope, -math.inf, math.inf)
    data.expect("float32", "float16")
    return relax.op.nn.leakyrelu(data.expr, slope)


@register_operator("PRELU")
def prelu(node: Node, data: Input, alpha: Input) -> Value:
    if data.is_quantized:
        return integer.prelu(node, data, alpha)
    graph = node.graph
    data.expect("float32", "float16")
    slopes = quantization.as_real(graph, alpha)
    if 0 < alpha.rank <= data.rank and graph.same(
        alpha.shape, [1] * (alpha.rank - 1) + data.shape[-1:]
    ):
        vector = graph.expr(arrays.reshape(graph, slopes, data.shape[-1:]))
        return relax.op.nn.prelu(data.expr, vector, axis=data.rank - 1)
    return arrays.elementwise(graph, lambda x, a: tirx.Select(x >= 0, x, x * a), data.expr, slopes)


@register_operator("FAKE_QUANT")
def fake_quant(node: Node, data: Input) -> Value:
    data.expect("float32")
    options = node.options
    require(2 <= options["num_bits"] <= 16, f"num_bits is {options['num_bits']}")
    low, high = np.float32(options["min"]), np.float32(options["max"])
    require(low < high, f"the range from {low} to {high} is empty")
    first, last = np.float32(options["narrow_range"]), np.float32(2 ** options["num_bits"] - 1)
    step = (high - low) / (last - first)
    # The range is moved so that zero falls on a step.
    zero = np.clip(np.floor(first - low / step + np.float32(0.5)), first, last)
    bottom, top = float((first - zero) * step), float((last - zero) * step)

    def element(x: Expr) -> Expr:
        steps = (tirx.min(tirx.max(x, bottom), top) - bottom) * float(1 / step)
        return tirx.floor(steps + 0.5) * float(step) + bottom

    return arrays.elementwise(node.graph, element, data.expr)
