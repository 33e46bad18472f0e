"""What the converters of quantised products and convolutions share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tflite import TensorType
from tvm import relax, te

from relay_sparse.kernels.qnn import Rounding, Scheme, factor_tables, unpack
from relay_sparse.kernels.scalars import Expr
from relay_sparse.ops import quantized_layers

from . import arrays, quantization
from .graph import Graph, Value
from .node import Input, Node
from .symbolic import require


@dataclass(frozen=True)
class Weights:
    """The constants of a layer, with the output channel first."""

    values: Value
    bias: Value | None
    scales: np.ndarray | None = None  # One per output channel, if the values are quantised.
    zero_point: int = 0
    bits: int | None = None  # 4 or 2, if the values are that narrow.


@dataclass(frozen=True)
class Rescaling:
    """How LiteRT takes the sums of an integer layer to its output."""

    rounding: Rounding
    halves_away: Any = False  # For `Rounding.FIXED`: of all channels, or of each.
    # Whether the builtin kernel multiplies the input's scale and the weights' in float32.
    has_float32_product: bool = False

    def tables(self, node: Node, input_scales: Any, weight_scales: Any) -> list[np.ndarray]:
        is_float = self.rounding == Rounding.FLOAT
        dtype = "float32" if is_float or self.has_float32_product else "float64"
        with np.errstate(over="ignore"):
            product = np.multiply(input_scales, weight_scales, dtype=dtype)
            real = np.divide(product, node.output.scale, dtype="float32" if is_float else "float64")
        require(np.isfinite(real).all(), "the product of its scales is too large")
        return factor_tables(real, self.rounding, self.halves_away)

    def options(self, node: Node) -> dict[str, Any]:
        """The attributes that describe the output."""
        return {
            "rounding": self.rounding,
            "output_zero_point": node.output.zero_point,
            "bounds": quantization.bounds(node),
            "out_dtype": node.output.dtype,
        }


def builtin_scheme(asymmetric: bool) -> Scheme:
    return Scheme.ASYMMETRIC if asymmetric else Scheme.SYMMETRIC


def bias_dtype(node: Node, bias: Value | None) -> str | None:
    """That of the bias, or else the one that the options declare: it sets 16-bit rounding."""
    if bias is not None:
        return node.graph.dtype(bias)
    declared = {TensorType.INT32: "int32", TensorType.INT64: "int64"}
    return declared.get(node.options["quantized_bias_type"])


def packed(graph: Graph, values: Value, bits: int | None, run: int) -> tuple[relax.Expr, int]:
    """Weights and their width. Narrow ones stay so if each `run` of them fills whole bytes."""
    if bits is None or not arrays.is_known(values) or run * bits % 8:
        return graph.expr(values), 8
    return graph.expr(quantized_layers.pack(values, bits)), bits


def bias_or_zeros(graph: Graph, weights: Weights, *dtypes: str) -> relax.Expr:
    if weights.bias is None:
        channels = graph.shape(weights.values)[0]
        return graph.expr(np.zeros(channels, dtypes[0]))
    dtype = graph.dtype(weights.bias)
    require(dtype in dtypes, f"the bias must be {' or '.join(dtypes)}, not {dtype}")
    return graph.expr(weights.bias)


def real_rows(node: Node, table: Input, take: Callable[[Value], Value]) -> Value:
    """The float32 values of the rows that `take` picks. The rest of the table stays as it is."""
    graph = node.graph
    table.expect("int8", "uint8")
    require(table.rank >= 2, f"{table.tensor} must have rank 2 or more")
    if table.tensor.block_shape:
        scales = quantization.block_scales(node, table)
    else:
        scales = quantization.channel_scales(table, table.shape[0], axis=0)[:, None]
    block = table.shape[-1] if scales.shape[1] == 1 else table.shape[-1] // scales.shape[1]
    values, bits = packed(graph, quantization.hybrid_weights(table), table.tensor.bits, block)
    rows, fields = graph.expr(take(values)), 8 // bits

    def element(index: list[Expr], stored: te.Tensor, factors: te.Tensor) -> Expr:
        *outer, column = index
        value = stored(*outer, column // fields).astype("int32")
        if fields > 1:
            value = unpack(value, (column % fields).astype("int32"), bits)
        return value.astype("float32") * factors(index[0], column // block)

    return graph.generate([*graph.shape(rows)[:-1], table.shape[-1]], element, rows, take(scales))


def dynamic(graph: Graph, data: Value, weights: Weights, scheme: Scheme, **geometry: Any) -> Value:
    """The product of float rows, or the convolution of float images, with integer weights."""
    values, bits = packed(graph, weights.values, weights.bits, graph.shape(weights.values)[-1])
    operands = graph.expr(weights.scales), bias_or_zeros(graph, weights, "float32")
    return quantized_layers.dynamic(
        graph.expr(data), values, *operands, scheme=scheme, weight_bits=bits, **geometry
    )


def requantized(
    node: Node, source: Input, data: Value, weights: Weights, how: Rescaling, **geometry: Any
) -> Value:
    """The product or convolution of integers; `data` has the quantisation of `source`."""
    graph = node.graph
    values, bits = packed(graph, weights.values, weights.bits, graph.shape(weights.values)[-1])
    bias_dtypes = ("int32", "int64") if source.dtype == "int16" else ("int32",)
    return quantized_layers.requantized(
        graph.expr(data),
        values,
        bias_or_zeros(graph, weights, *bias_dtypes),
        *map(graph.expr, how.tables(node, source.scale, weights.scales)),
        input_zero_point=source.zero_point,
        weight_zero_point=weights.zero_point,
        weight_bits=bits,
        **how.options(node),
        **geometry,
    )
