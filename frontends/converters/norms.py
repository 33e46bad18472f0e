"""Normalisations along the last axis."""

from __future__ import annotations

from tvm import relax

from relay_sparse.ops import norm

from .. import quantization
from ..graph import Value
from ..node import Input, Node
from ..symbolic import require, support
from ..table import register_operator

_L2_EPSILON = 1e-6


@register_operator("SOFTMAX")
def softmax(node: Node, data: Input) -> Value:
    beta, output = float(node.options["beta"]), node.output
    if data.is_quantized:
        attrs = norm.QuantizedSoftmaxAttrs(
            beta,
            *(float(data.scale), data.zero_point),
            *(float(output.scale), output.zero_point, output.dtype),
        )
        return norm.quantized_softmax(data.expr, attrs=attrs)
    data.expect("float16", "float32", "float64")
    logits = data.expr if beta == 1 else relax.op.multiply(data.expr, relax.const(beta, data.dtype))
    return relax.op.nn.softmax(logits, axis=-1)


@register_operator("LOG_SOFTMAX")
def log_softmax(node: Node, data: Input) -> Value:
    return quantization.through_floats(node, relax.op.nn.log_softmax, data)


@register_operator("L2_NORMALIZATION")
def l2_normalization(node: Node, data: Input) -> Value:
    support(not node.options["fused_activation_function"], "a fused activation here")
    data.expect("float32", "int8", "uint8")
    if data.dtype == "float32":
        return norm.l2_norm(data.expr, attrs=norm.L2NormAttrs(_L2_EPSILON))
    attrs = norm.QuantizedL2NormAttrs(data.zero_point, node.output.zero_point)
    return norm.quantized_l2_norm(data.expr, attrs=attrs)


@register_operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(node: Node, data: Input) -> Value:
    data.expect("float32")
    radius = node.options["radius"]
    require(radius >= 0, f"the radius is {radius}")
    terms = (float(node.options[name]) for name in ("bias", "alpha", "beta"))
    return norm.local_response_norm(data.expr, attrs=norm.LocalResponseNormAttrs(radius, *terms))
