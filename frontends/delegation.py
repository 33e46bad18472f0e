"""Which quantised operators LiteRT, with its default settings, hands to XNNPACK.

XNNPACK and the builtin kernels round differently, so a converter has to know which would run.
LiteRT decides before it works out any shape: what counts is the shape that the file stores.
Computed shapes elsewhere in the model do not matter.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tflite import ActivationFunctionType as Activation

from .graph import Graph
from .model import ABSENT, Model, OperatorDef, Subgraph, Tensor
from .node import Node

_CLAMPS = (Activation.NONE, Activation.RELU, Activation.RELU_N1_TO_1, Activation.RELU6)
_MAX_RANK = 6
_MAX_FACTOR = 256  # of input scale * weight scale / output scale
_BLOCK_MULTIPLE = 32
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")

Place = tuple[int, int]  # The indices of a subgraph and of an operator in it.
_places_by_graph: weakref.WeakKeyDictionary[Graph, frozenset[Place]] = weakref.WeakKeyDictionary()


def on_xnnpack(node: Node) -> bool:
    """Whether `node` is among its model's `delegated` operators."""
    if node.graph not in _places_by_graph:
        _places_by_graph[node.graph] = delegated(node.graph.model)
    return (node.subgraph.index, node.operator.index) in _places_by_graph[node.graph]


def delegated(model: Model) -> frozenset[Place]:
    """The quantised operators that XNNPACK runs, of the opcodes in `_RULES`.

    There are none if it accepts an operator that it then cannot build. LiteRT refuses such a model
    unless XNNPACK is turned off.
    """
    places = set()
    for subgraph in model.subgraphs:
        densified = {i for op in subgraph.operators if op.opcode == "DENSIFY" for i in op.outputs}
        for operator in subgraph.operators:
            call = _Call(subgraph, operator, densified)
            if call.is_accepted():
                if call.fails_to_build():
                    return frozenset()
                places.add((subgraph.index, operator.index))
    return frozenset(places)


@dataclass(frozen=True)
class _Call:
    subgraph: Subgraph
    operator: OperatorDef
    densified: set[int]

    def is_accepted(self) -> bool:
        operator = self.operator
        needed = 1 if operator.opcode in _UNARY else 3 if operator.opcode == "TRANSPOSE_CONV" else 2
        return (
            operator.opcode in _RULES
            and len(operator.outputs) == 1
            and all(map(self.input, range(needed)))
            and operator.options["fused_activation_function"] in _CLAMPS
            and _is_activation(self.data)
            and _is_activation(self.output)
            and (
                self.data.dtype == self.output.dtype
                or (operator.opcode, self.data.dtype) == ("QUANTIZE", "float32")
            )
            and _RULES[operator.opcode](self)
        )

    def fails_to_build(self) -> bool:
        opcode = self.operator.opcode
        if opcode not in _CONVOLUTIONS + _PRODUCTS:
            return False
        weights = self.other
        if weights.quantization is None:  # They are blockwise.
            return False
        scales, zero_points = weights.quantization.scales, weights.quantization.zero_points
        is_float = self.data.dtype == "float32"
        # On these paths the delegate reads the weights before DENSIFY has made them.
        if weights.index in self.densified and (
            opcode == "FULLY_CONNECTED" or (is_float and opcode in _CONVOLUTIONS)
        ):
            return True
        if is_float:
            return not _are_normal(scales)
        factor = _scale(self.data) * float(scales.max()) / _scale(self.output)
        return factor >= _MAX_FACTOR or (weights.dtype == "int8" and bool(zero_points.any()))

    def input(self, position: int) -> Tensor | None:
        inputs = self.operator.inputs
        is_given = position < len(inputs) and inputs[position] != ABSENT
        return self.subgraph.tensors[inputs[position]] if is_given else None

    @property
    def data(self) -> Tensor:
        position = 2 if self.operator.opcode == "TRANSPOSE_CONV" else 0
        return self.subgraph.tensors[self.operator.inputs[position]]

    @property
    def other(self) -> Tensor:
        """The weights, or the second operand."""
        return self.subgraph.tensors[self.operator.inputs[1]]

    @property
    def output(self) -> Tensor:
        return self.subgraph.tensors[self.operator.outputs[0]]

    def is_static(self, tensor: Tensor) -> bool:
        is_stored = tensor.data is not None and tensor.sparsity is None
        return is_stored or tensor.index in self.densified

    def takes_bias(self, bias: Tensor | None) -> bool:
        return bias is None or (
            self.is_static(bias)
            and (bias.dtype == "float32" or (bias.dtype == "int32" and _has_scales(bias)))
        )


def _are_normal(scales: np.ndarray) -> bool:
    return bool((np.isfinite(scales) & (scales >= np.finfo(scales.dtype).tiny)).all())


def _has_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and _are_normal(tensor.quantization.scales)


def _scale(tensor: Tensor) -> float:
    assert tensor.quantization is not None
    return float(tensor.quantization.scales[0])


def _is_per_tensor(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.scales.size == 1


def _is_symmetric(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.quantization.zero_points.any()


def _is_activation(tensor: Tensor) -> bool:
    is_8_bit = tensor.dtype in ("int8", "uint8") and tensor.bits is None
    return tensor.dtype == "float32" or (
        is_8_bit and _is_per_tensor(tensor) and _has_scales(tensor)
    )


def _types_fit(call: _Call) -> bool:
    """Float data takes int8 weights, and 8-bit data weights of its own type."""
    return call.other.dtype == ("uint8" if call.data.dtype == "uint8" else "int8")


def _has_8_bit_weights(call: _Call) -> bool:
    weights = call.other
    return (
        _types_fit(call)
        and weights.bits is None
        and _has_scales(weights)
        and (_is_per_tensor(weights) or (weights.dtype == "int8" and _is_symmetric(weights)))
    )


def _convolution(call: _Call, bias: Tensor | None) -> bool:
    return (
        all(len(tensor.shape) == 4 for tensor in (call.data, call.other, call.output))
        and _has_8_bit_weights(call)
        and call.is_static(call.other)
        and call.takes_bias(bias)
        and (bias is None or len(bias.shape) == 1)
    )


def _conv_2d(call: _Call) -> bool:
    bias = call.input(2)
    return (
        bias is not None and _convolution(call, bias) and call.data.shape[3] >= call.other.shape[3]
    )


def _depthwise_conv_2d(call: _Call) -> bool:
    bias, multiplier = call.input(2), call.operator.options["depth_multiplier"]
    return (
        bias is not None
        and call.data.dtype != "float32"
        and _convolution(call, bias)
        and multiplier > 0
        and call.other.shape[3] % multiplier == 0
    )


def _transpose_conv(call: _Call) -> bool:
    size = call.subgraph.tensors[call.operator.inputs[0]]
    return (
        size.data is not None
        and _convolution(call, call.input(3))
        and call.data.shape[3] == call.other.shape[3]
    )


def _fully_connected(call: _Call) -> bool:
    weights, options = call.other, call.operator.options
    if options["weights_format"] or options["quant_spec"] or len(weights.shape) != 2:
        return False
    if not (_types_fit(call) and call.is_static(weights) and call.takes_bias(call.input(2))):
        return False
    units, depth = weights.shape
    if weights.block_scales is not None:
        return call.data.dtype == "float32" and _has_row_blocks(call)
    if weights.quantization is None or depth * (weights.bits or 8) % 8:
        return False
    if weights.bits == 2 and weights.quantization.scales.size != units:
        return False
    return not (
        call.data.dtype == "int8" and _is_per_tensor(weights) and not _is_symmetric(weights)
    )


def _has_row_blocks(call: _Call) -> bool:
    weights = call.other
    return (
        weights.bits == 4
        and math.prod(weights.block_shape[:-1]) == 1
        and weights.block_shape[-1] % _BLOCK_MULTIPLE == 0
        and any(
            scales.index == weights.block_scales and scales.dtype == "float16"
            for scales in call.subgraph.tensors
        )
    )


def _batch_matmul(call: _Call) -> bool:
    right = call.other
    if min(len(call.data.shape), len(right.shape)) < 2 or not _has_8_bit_weights(call):
        return False
    if call.data.dtype == "float32":
        # XNNPACK accepts a computed matrix too, but then gives zeros. The builtin kernel is right.
        return right.data is not None
    return _is_per_tensor(right) and _is_symmetric(right)


def _binary(call: _Call) -> bool:
    return (
        call.data.dtype == call.other.dtype != "float32"
        and _is_activation(call.other)
        and max(len(call.data.shape), len(call.other.shape)) <= _MAX_RANK
    )


def _is_ratio_within(scale: float, call: _Call, lowest: float) -> bool:
    return bool(lowest <= np.float32(scale) / np.float32(_scale(call.output)) < _MAX_FACTOR)


def _sum(call: _Call) -> bool:
    return _binary(call) and all(
        _is_ratio_within(_scale(term), call, 2**-10) for term in (call.data, call.other)
    )


def _mul(call: _Call) -> bool:
    return _binary(call) and _is_ratio_within(_scale(call.data) * _scale(call.other), call, 2**-16)


def _resize_bilinear(call: _Call) -> bool:
    return (
        call.data.dtype != "float32"
        and len(call.data.shape) == len(call.output.shape) == 4
        and call.other.data is not None
    )


def _step_ratio(call: _Call) -> np.float32:
    return np.float32(_scale(call.data)) / np.float32(_scale(call.output))


def _quantize(call: _Call) -> bool:
    if call.output.dtype == "float32":
        return False
    return call.data.dtype == "float32" or bool(2**-8 <= _step_ratio(call) <= 2**7)


def _leaky_relu(call: _Call) -> bool:
    if call.data.dtype == "float32" or not _quantize(call):
        return False
    below_zero = _step_ratio(call) * call.operator.options["alpha"]
    return bool(2**-8 - 2**7 <= below_zero <= 2**7 and abs(below_zero) >= 2**-8)


_UNARY: dict[str, Callable[[_Call], bool]] = {
    "QUANTIZE": _quantize,
    "LEAKY_RELU": _leaky_relu,
    "ELU": lambda call: call.data.dtype == "int8",
    **dict.fromkeys(("LOGISTIC", "TANH"), lambda call: call.data.dtype != "float32"),
}
_RULES: dict[str, Callable[[_Call], bool]] = {
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "TRANSPOSE_CONV": _transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "ADD": _sum,
    "SUB": _sum,
    "MUL": _mul,
    "RESIZE_BILINEAR": _resize_bilinear,
    **_UNARY,
}
