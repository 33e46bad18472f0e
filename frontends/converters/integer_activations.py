"""The quantised activations whose arithmetic in LiteRT is not that of the real function."""

from __future__ import annotations

import math

import numpy as np
from tvm import relax, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, as_index

from .. import arrays, quantization
from ..delegation import on_xnnpack
from ..graph import Value
from ..node import Input, Node


def two_slopes(node: Node, data: Input, below: float, low: float, high: float) -> Value:
    """x from zero on and `below` * x before, limited to the real range from `low` to `high`."""
    store = quantization.store(node, (low, high))
    is_delegated = on_xnnpack(node)

    def scaled(x: Expr, slope: np.float32) -> Expr:
        if is_delegated:  # XNNPACK's multiplier has 8 fraction bits.
            multiplier = int(np.rint(data.scale / node.output.scale * slope * 2**8))
            return (x * multiplier + 2**7) >> 8
        return fixed_point.rescale(x, *_factor(node, data.scale, slope))

    def element(x: Expr) -> Expr:
        x = x.astype("int32") - data.zero_point
        positive, negative = (scaled(x, np.float32(slope)) for slope in (1, below))
        return store(positive if below == 1 else tirx.Select(x >= 0, positive, negative))

    return arrays.elementwise(node.graph, element, data.expr)


def _factor(node: Node, *scales: np.float32) -> tuple[Expr, Expr]:
    """The product of `scales` over the output's, in fixed point."""
    return fixed_point.split_factor(math.prod(map(float, scales)) / float(node.output.scale))


def absolute(node: Node, data: Input) -> Value:
    store, factor = quantization.store(node), _factor(node, data.scale)
    return arrays.elementwise(
        node.graph,
        lambda x: store(fixed_point.rescale(tirx.abs(as_index(x) - data.zero_point), *factor)),
        data.expr,
    )


def prelu(node: Node, data: Input, alpha: Input) -> Value:
    store = quantization.store(node)

    def element(x: Expr, slope: Expr) -> Expr:
        x, slope = as_index(x) - data.zero_point, as_index(slope) - alpha.zero_point
        positive = fixed_point.rescale(x, *_factor(node, data.scale))
        negative = fixed_point.rescale(x * slope, *_factor(node, data.scale, alpha.scale))
        return store(tirx.Select(x >= 0, positive, negative))

    return arrays.elementwise(node.graph, element, data.expr, alpha.expr)


def negative(node: Node, data: Input) -> Value:
    """LiteRT negates the stored values."""
    return relax.op.negative(data.expr)


def square_root(node: Node, data: Input) -> Value:
    """LiteRT truncates this one."""
    store, step = quantization.store(node), float(node.output.scale)

    def element(x: Expr) -> Expr:
        return store(tirx.min(tirx.sqrt(tirx.max(x, 0.0)) / step, 2.0**30).astype("int32"))

    return arrays.elementwise(node.graph, element, quantization.dequantize(node.graph, data))
