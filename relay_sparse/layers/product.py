"""Layers that multiply by a matrix: convolutions and matrix products, in floats or integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from tvm import relax

from ..ir.graph import Dataflow, Var, dtype_name, extents_of, integers
from ..kernels import qnn
from ..kernels.scalars import product, static, static_shape
from ..ops.quantized_layers import unpack
from .layer import Dynamic, Image, Layer, Quantized, Weighted, Window, image_of
from .window import Depthwise, windowed


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Weighted):
    name = "conv"

    @property
    def covers_input(self) -> bool:
        """Whether its one window is the whole image, which makes it a matrix product."""
        image = self.input
        return self.window.size == (image.height, image.width) and not any(self.window.padding)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixProduct(Convolution):
    """A 1x1 convolution of an image of one row, with a pixel for each row of the matrix."""

    name = "matmul"
    covers_input = False


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchedProduct(Layer):
    """`source @ right` in float32, where both arrive at run time; leading axes broadcast."""

    name = "matmul"
    has_epilogue = False
    right: relax.Expr


def _convolution(
    graph: Dataflow, var: Var, weights: np.ndarray, zero: float, **fields: Any
) -> Layer | None:
    call = graph.values[var]
    attrs, image = call.attrs, image_of(call.args[0])
    if image is None or attrs.groups not in (1, image.channels):
        return None
    window = Window(
        weights.shape[1:3], *map(integers, (attrs.strides, attrs.dilation, attrs.padding))
    )
    kind = Convolution if attrs.groups == 1 else Depthwise
    rows = weights.reshape(len(weights), -1)
    return windowed(kind, graph, var, window, zero, weights=rows, **fields)


def match_conv2d(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, weights = call.attrs, graph.constant(call.args[1])
    is_plain = {attrs.data_layout, attrs.out_layout} == {"NHWC"} and len(attrs.kernel_layout) == 4
    if weights is None or not is_plain or {dtype_name(var), str(weights.dtype)} != {"float32"}:
        return None
    order = [attrs.kernel_layout.index(axis) for axis in "OHWI"]
    return _convolution(graph, var, weights.transpose(order), 0)


def _integer_layer(
    graph: Dataflow, var: Var, quantized: dict[str, Any], **fields: Any
) -> Layer | None:
    """A product or a convolution whose second operand is constant weights of up to 8 bits."""
    call, is_dynamic = graph.values[var], "dynamic" in fields
    attrs, stored = call.attrs, graph.constant(call.args[1])
    data = "int8" if is_dynamic else dtype_name(call.args[0])
    if stored is None or not {data, str(stored.dtype)} <= {"int8", "uint8"}:
        return None
    weights, centre = unpack(stored, attrs.weight_bits), attrs.weight_zero_point
    zero = 0 if is_dynamic else attrs.input_zero_point
    is_int8 = data == weights.dtype == "int8" and not centre
    fields["quantized"] = Quantized(is_int8, zero, attrs.weight_bits, **quantized)
    centred = weights if is_int8 else weights.astype(np.int16) - centre
    if centred.ndim == 4:
        return _convolution(graph, var, centred, zero, **fields)
    return _matrix_product(var, call.args[0], centred, **fields)


def match_sums(graph: Dataflow, var: Var) -> Layer | None:
    layer = _integer_layer(graph, var, {})
    return None if isinstance(layer, Depthwise) else layer


def match_requantized(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, (bias, *factors) = call.attrs, map(graph.constant, call.args[2:])
    if any(x is None for x in (bias, *factors)) or dtype_name(var) != dtype_name(call.args[0]):
        return None
    quantized = {
        "output_zero_point": attrs.output_zero_point,
        "factors": tuple(factors),
        "rounding": str(attrs.rounding),
        "bounds": qnn.centred_bounds(attrs),
    }
    return _integer_layer(
        graph, var, quantized, bias=bias, result_zero_point=attrs.output_zero_point
    )


def match_dynamic(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, (scales, bias) = call.attrs, map(graph.constant, call.args[2:])
    if scales is None or bias is None or attrs.scheme == qnn.Scheme.NONE or attrs.weight_zero_point:
        return None
    dynamic = Dynamic(str(attrs.scheme), scales.reshape(len(bias), -1))
    return _integer_layer(graph, var, {}, bias=bias, dynamic=dynamic)


def _matrix_product(var: Var, source: relax.Expr, weights: Any, **fields: Any) -> Layer | None:
    extents = extents_of(source)
    if not extents or static(extents[-1]) != weights.shape[1] or 0 in weights.shape:
        return None
    rows = product(extents[:-1])
    if static(rows) == 0:
        return None
    before, after = (Image(1, 1, rows, channels) for channels in reversed(weights.shape))
    return MatrixProduct(
        anchor=var, source=source, result=var, input=before, output=after, weights=weights, **fields
    )


def match_matmul(graph: Dataflow, var: Var) -> Layer | None:
    source, right = graph.values[var].args
    if {dtype_name(tensor) for tensor in (source, right, var)} != {"float32"}:
        return None
    weights = graph.constant(right)
    if weights is not None and weights.ndim == 2 and isinstance(source, relax.Var):
        return _matrix_product(var, source, weights.T)
    shapes = [extents_of(tensor) or [] for tensor in (source, right, var)]
    if min(map(len, shapes)) < 2:
        return None
    before, after = (Image(product(shape[:-2]), 1, *shape[-2:]) for shape in shapes[::2])
    return BatchedProduct(
        anchor=var, source=source, result=var, input=before, output=after, right=right
    )


def match_sparse_dense(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    source, parts = call.args[0], [graph.constant(arg) for arg in call.args[1:]]
    extents, out = extents_of(source), extents_of(var)
    is_layer = (
        call.attrs.dense_transposed and call.attrs.out_transposed and dtype_name(var) == "float32"
    )
    if not (is_layer and extents and out) or any(part is None for part in parts):
        return None
    if (shape := static_shape([out[1], extents[1]])) is None:
        return None
    try:
        layout = scipy.sparse.bsr_array if call.args[1].ty.ndim == 3 else scipy.sparse.csr_array
        matrix = layout(tuple(parts), shape=shape, copy=True)
        matrix.check_format(full_check=True)
    except ValueError:
        return None  # The operator's own kernel reports a malformed matrix.
    return _matrix_product(var, source, matrix.tocsr())
