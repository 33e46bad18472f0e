"""Element-wise operators of two or more inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx

from relay_sparse.kernels import fixed_point, scans
from relay_sparse.kernels.qnn import rescale as rescale_in_floats
from relay_sparse.kernels.scalars import Expr, dtype_of, is_float
from relay_sparse.ops import qnn

from .. import arrays, quantization, symbolic
from ..delegation import on_xnnpack
from ..graph import Value
from ..node import Input, Node
from ..symbolic import is_static, require, support
from ..table import register_operator
from .lookup_tables import quotient
from .spectral import complex_product

_RELAX_FORMS = {
    "ADD": relax.op.add,
    "SUB": relax.op.subtract,
    "MUL": relax.op.multiply,
    "DIV": relax.op.divide,
    "MAXIMUM": relax.op.maximum,
    "MINIMUM": relax.op.minimum,
    "ATAN2": relax.op.atan2,
    "POW": relax.op.power,
    "SQUARED_DIFFERENCE": lambda a, b: relax.op.square(relax.op.subtract(a, b)),
    "LESS": relax.op.less,
    "LESS_EQUAL": relax.op.less_equal,
    "GREATER": relax.op.greater,
    "GREATER_EQUAL": relax.op.greater_equal,
    "LOGICAL_AND": relax.op.logical_and,
    "LOGICAL_OR": relax.op.logical_or,
    "BITWISE_XOR": relax.op.bitwise_xor,
}


def equals(a: Expr, b: Expr) -> Expr:
    # TVM cannot compare two bools.
    return a.astype("int8") == b.astype("int8") if dtype_of(a) == "bool" else a == b


def differs(a: Expr, b: Expr) -> Expr:
    # TVM's own "not equal" is false for NaN, and it rewrites a negated "equal" into that.
    if is_float(dtype_of(a)):
        return tirx.any(a != b, tirx.isnan(a), tirx.isnan(b))
    return tirx.Not(tirx.convert(equals(a, b)))


def _float_modulo(a: Expr, b: Expr) -> Expr:
    support(dtype_of(a) == "float32", f"{dtype_of(a)} values here")
    remainder = tirx.call_pure_extern("float32", "fmodf", a, b)
    opposes = tirx.any(tirx.all(remainder < 0, b > 0), tirx.all(remainder > 0, b < 0))
    return tirx.Select(opposes, remainder + b, remainder)


def _floor_quotient(a: Expr, b: Expr) -> Expr:
    """In doubles, as in LiteRT: a float32 quotient can round up to the next integer."""
    return tirx.floor(a.astype("float64") / b.astype("float64")).astype(dtype_of(a))


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    magnitude = symbolic.maximum(a, -a) // abs(b)
    return symbolic.select(a < 0, -magnitude, magnitude) * (1 if b > 0 else -1)


_SCALAR_FORMS = {
    "EQUAL": equals,
    "NOT_EQUAL": differs,
    "FLOOR_DIV": _floor_quotient,
    "FLOOR_MOD": _float_modulo,
}
# LiteRT applies these to the stored values of quantised tensors, whatever their scales.
_ON_STORED_VALUES = ("MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")
# Constant folding for small integer tensors, which keeps computed shapes known.
_SHAPE_FORMS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "MAXIMUM": symbolic.maximum,
    "MINIMUM": symbolic.minimum,
    "DIV": _truncated_quotient,
    "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod,
}
# The NumPy dtype kinds that each operator takes. The default is integers and floats.
_KINDS = {
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR"), "b"),
    **dict.fromkeys(("BITWISE_XOR", "RIGHT_SHIFT"), "iu"),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), "biuf"),
    "MUL": "biufc",
}
_POWER_OF_TWO_SLACK = 1e-3  # How far from an integer LiteRT lets the logarithm of a scale be.
_DIVISIONS = {"DIV": tirx.truncdiv, "FLOOR_DIV": tirx.floordiv, "FLOOR_MOD": tirx.floormod}


@register_operator(*_RELAX_FORMS, *_SCALAR_FORMS, "RIGHT_SHIFT")
def binary(node: Node, a: Input, b: Input) -> Value:
    graph, opcode = node.graph, node.operator.opcode
    require(a.dtype == b.dtype, f"the operands are {a.dtype} and {b.dtype}")
    support(np.dtype(a.dtype).kind in _KINDS.get(opcode, "iuf"), f"{a.dtype} values here")
    if a.dtype == "complex64":
        return arrays.elementwise(graph, complex_product, a.expr, b.expr)
    if opcode == "ATAN2":
        a.expect("float32", "float64")
    if a.is_quantized and opcode in ("ADD", "SUB"):
        return _quantized_sum(node, a, b, -1 if opcode == "SUB" else 1)
    if a.is_quantized and opcode == "MUL":
        return _quantized_product(node, a, b)
    if a.is_quantized and opcode == "DIV":
        return quotient(node, a, b)
    if a.is_quantized and opcode == "SQUARED_DIFFERENCE":
        return _quantized_squared_difference(node, a, b)
    if a.is_quantized and node.output.dtype == "bool":
        return _apply(node, _comparable(node, a), _comparable(node, b))
    if _is_shape_arithmetic(node, a, b):
        pairs = np.broadcast(a.value.astype(object), b.value.astype(object))
        elements = [graph.simplify(_SHAPE_FORMS[opcode](x, y)) for x, y in pairs]
        return arrays.from_integers(elements, pairs.shape, a.dtype)
    if opcode in _ON_STORED_VALUES:
        return _apply(node, a.expr, b.expr)
    return quantization.through_floats(
        node, lambda x, y: quantization.activate(node, _apply(node, x, y)), a, b
    )


def _is_shape_arithmetic(node: Node, a: Input, b: Input) -> bool:
    opcode = node.operator.opcode
    if opcode not in _SHAPE_FORMS or a.dtype not in ("int32", "int64"):
        return False
    if not arrays.is_known(a.value, b.value) or node.options["fused_activation_function"]:
        return False
    if not arrays.is_small(arrays.broadcast_shape(node.graph, [a.shape, b.shape])):
        return False
    return opcode not in _DIVISIONS or all(is_static(n) and n != 0 for n in b.value.flat)


def _apply(node: Node, a: relax.Expr, b: relax.Expr) -> Value:
    graph, opcode = node.graph, node.operator.opcode
    is_integer = not is_float(graph.dtype(a))
    if opcode in _DIVISIONS and is_integer:
        b = graph.checked(b, lambda n, _: n != 0, "division by zero")
        return arrays.elementwise(graph, functools.partial(_divide_integers, opcode), a, b)
    if opcode == "POW" and is_integer:
        b = graph.checked(b, lambda n, _: n >= 0, "an integer power is negative")
        shape = arrays.broadcast_shape(graph, [graph.shape(a), graph.shape(b)])
        return graph.kernel(scans.power, *(arrays.broadcast_to(graph, x, shape) for x in (a, b)))
    if opcode in _SCALAR_FORMS:
        return arrays.elementwise(graph, _SCALAR_FORMS[opcode], a, b)
    if opcode == "RIGHT_SHIFT":
        bits = 8 * np.dtype(graph.dtype(a)).itemsize
        return arrays.elementwise(graph, lambda x, n: x >> fixed_point.clamp(n, 0, bits - 1), a, b)
    if opcode == "MUL" and graph.dtype(a) == "bool":
        opcode = "LOGICAL_AND"
    return _RELAX_FORMS[opcode](*arrays.aligned(graph, a, b))


def _divide_integers(opcode: str, a: Expr, b: Expr) -> Expr:
    divide, dtype = _DIVISIONS[opcode], dtype_of(a)
    if dtype.startswith("u"):
        return divide(a, b)
    # The processor traps on the lowest integer divided by -1.
    by_minus_one = b == tirx.const(-1, dtype)
    return divide(
        tirx.Select(by_minus_one, -a, a), tirx.Select(by_minus_one, tirx.const(1, dtype), b)
    )


def _comparable(node: Node, operand: Input) -> relax.Expr:
    """LiteRT compares the real values of 8-bit tensors in steps of 1/256."""
    if operand.dtype == "int16":
        return node.graph.expr(quantization.dequantize(node.graph, operand))
    factor = fixed_point.split_factor(operand.scale)

    def element(x: Expr) -> Expr:
        return fixed_point.rescale((x.astype("int64") - operand.zero_point) * 256, *factor)

    return node.graph.expr(arrays.elementwise(node.graph, element, operand.expr))


def _quantized_sum(node: Node, a: Input, b: Input, sign: int) -> Value:
    graph, output = node.graph, node.output
    ratios = [float(a.scale / output.scale), sign * float(b.scale / output.scale)]
    if on_xnnpack(node):
        shift = 21 - math.frexp(max(map(abs, ratios)))[1]
        first, second = (round(ratio * 2**shift) for ratio in ratios)
        left, right = arrays.aligned(graph, a.expr, b.expr)
        return qnn.add(
            left,
            right,
            multipliers=(first, second),
            offset=2 ** (shift - 1) - first * a.zero_point - second * b.zero_point,
            shift=shift,
            output_zero_point=output.zero_point,
            bounds=quantization.bounds(node),
        )
    if a.dtype == "int16" and node.options["pot_scale_int16"]:
        exponents = np.log2([a.scale, b.scale, output.scale])
        if (abs(exponents - exponents.round()) < _POWER_OF_TWO_SLACK).all():
            return _shifted_sum(node, a, b, sign, *map(int, exponents.round()))
    headroom = 2**15 if a.dtype == "int16" else 2**20
    return _in_common_scale(node, a, b, headroom, 1, lambda x, y: x + sign * y)


def _shifted_sum(node: Node, a: Input, b: Input, sign: int, *exponents: int) -> Value:
    """16-bit tensors whose scales are powers of two: each is rounded to the output's scale."""
    first, second = (exponents[2] - exponent for exponent in exponents[:2])
    support(
        min(first, second) == 0 and max(first, second) < 32,
        "pot_scale_int16 unless one input has the output's scale and the other none larger",
    )
    store, shift = quantization.store(node), fixed_point.shift_half_away
    return arrays.elementwise(
        node.graph, lambda x, y: store(shift(x, first) + sign * shift(y, second)), a.expr, b.expr
    )


def _quantized_squared_difference(node: Node, a: Input, b: Input) -> Value:
    headroom = 1 if a.dtype == "int16" else 2**7
    return _in_common_scale(node, a, b, headroom, 2, lambda x, y: (x - y) * (x - y))


def _in_common_scale(
    node: Node,
    a: Input,
    b: Input,
    headroom: int,
    degree: int,
    form: Callable[[Expr, Expr], Expr],
) -> Value:
    """Rescales both operands to one finer scale, and applies `form`, a polynomial of `degree`."""
    common = 2 * float(max(a.scale, b.scale))
    factor = fixed_point.split_factor((common / headroom) ** degree / float(node.output.scale))
    store = quantization.store(node)

    def term(x: Expr, operand: Input) -> Expr:
        share = fixed_point.split_factor(float(operand.scale) / common)
        return fixed_point.rescale((x.astype("int64") - operand.zero_point) * headroom, *share)

    def element(x: Expr, y: Expr) -> Expr:
        return store(fixed_point.rescale(form(term(x, a), term(y, b)), *factor))

    return arrays.elementwise(node.graph, element, a.expr, b.expr)


def _quantized_product(node: Node, a: Input, b: Input) -> Value:
    # XNNPACK forms the ratio of the scales in float32.
    real = np.float32 if (is_delegated := on_xnnpack(node)) else np.float64
    ratio = real(a.scale) * real(b.scale) / real(node.output.scale)
    store = quantization.store(node)

    def element(x: Expr, y: Expr) -> Expr:
        product = (x.astype("int32") - a.zero_point) * (y.astype("int32") - b.zero_point)
        if is_delegated:
            return store(rescale_in_floats(product, float(ratio), -(2**8), 2**8))
        return store(fixed_point.rescale(product, *fixed_point.split_factor(ratio)))

    return arrays.elementwise(node.graph, element, a.expr, b.expr)


@register_operator("ADD_N")
def add_n(node: Node, first: Input, *others: Input) -> Value:
    first.expect("float32", "int32")
    total = first.expr
    for other in others:
        total = node.graph.expr(relax.op.add(total, node.graph.with_shape(other.expr, first.shape)))
    return total


@register_operator("SELECT", "SELECT_V2")
def select(node: Node, condition: Input, then: Input, otherwise: Input) -> Value:
    mask = condition.expr
    if node.operator.opcode == "SELECT" and condition.rank == 1:  # One condition per row.
        mask = arrays.reshape(node.graph, mask, condition.shape + [1] * (then.rank - 1))
    return relax.op.where(*arrays.aligned(node.graph, mask, then.expr, otherwise.expr))
