"""Emit the calls for layers that run on row-major tensors as they are."""

import numpy as np
import scipy.sparse
from tvm import relax

from ...ir.graph import Graph, Replacement, dtype_name
from ...kernels.builder import Array, Kernel
from ...kernels.scalars import Expr, estimate, product, static
from ...layers.epilogues import extents_of
from ...layers.kinds import Kind, Layer, Var
from ...ops.csr import sparse_dense
from . import matmul, row_window
from .arithmetic import FLOATS, arithmetic_of
from .calls import call_kernel
from .constants import Constants

_BLOCK_WIDTHS = (16, 8, 4)
_BLOCK_FILL = 1.25  # blocks may store this many values per nonzero


def is_plain_product(layer: Layer) -> bool:
    """Whether the layer multiplies its source's rows, as they lie in memory, by its weights."""
    window, image = layer.window, layer.input
    covers_input = window.size == (image.height, image.width) and not any(window.padding)
    return layer.kind in (Kind.CONV, Kind.MATMUL) and (window.is_pointwise or covers_input)


def takes(layer: Layer) -> bool:
    reads_whole_floats = all(
        step.tensor_image is None or step.tensor_image.channels == layer.output.channels
        for step in layer.steps
    ) and not (layer.quantization and layer.steps)
    if layer.kind in (Kind.DEPTHWISE, Kind.MAX_POOL):
        return reads_whole_floats and row_window.fits(layer)
    return reads_whole_floats and layer.kind in (Kind.CONV, Kind.MATMUL)


def takes_sparse(layer: Layer) -> bool:
    return takes(layer) and is_plain_product(layer) and (layer.gives_sums or not layer.quantization)


def lower(layer: Layer, is_sparse: bool) -> dict[Var, Replacement]:
    """Nothing where the layer's own operators, scheduled as a reduction, serve as well."""
    if layer.weights is not None and layer.is_stored_sparse:
        return {}
    if is_sparse:
        return {layer.anchor: lambda builder: _sparse_product(builder, layer)}
    # With one row the weights' bytes are the cost, and pairs would double them.
    is_memory_bound = arithmetic_of(layer).pack == 2 and estimate(layer.output.pixels) == 1
    if layer.output.channels < matmul.MIN_COLUMNS or (
        is_memory_bound and layer.kind == Kind.MATMUL
    ):
        return {}
    return {layer.result: lambda builder: _dense_layer(builder, layer)}


def _dense_layer(builder: relax.BlockBuilder, layer: Layer) -> relax.Expr:
    constants, operands, source = Constants(), list(dict.fromkeys(layer.operands)), layer.source
    if layer.kind in (Kind.DEPTHWISE, Kind.MAX_POOL):
        name, kernel = layer.kind.name.lower(), row_window.window_kernel(layer, constants)
    else:
        name, kernel = "dense", matmul.layer_kernel(layer, constants)
        if arithmetic_of(layer) is not FLOATS or not is_plain_product(layer):
            source = builder.emit_te(
                lambda data: matmul.gather_rows(data, layer), source, primfunc_name_hint="rows"
            )

    def body(k: Kernel, words: Array, source: Array, *rest: Array) -> None:
        constants.array = words
        kernel(k, source, rest[-1], dict(zip(operands, rest[:-1], strict=True)))

    inputs = [relax.const(constants.packed()), source, *operands]
    return call_kernel(
        builder, name, inputs, _extents(layer.result), dtype_name(layer.result), body
    )


def _sparse_product(builder: relax.BlockBuilder, layer: Layer) -> relax.Expr:
    extents = _extents(layer.source)
    rows = builder.emit(relax.op.reshape(layer.source, [product(extents[:-1]), extents[-1]]))
    weights = layer.weights
    if layer.quantization:
        centre = relax.const(layer.quantization.input_zero_point, "int32")
        rows, weights = (
            builder.emit(relax.op.astype(rows, "int32") - centre),
            weights.astype(np.int32),
        )
    return relax.op.reshape(
        builder.emit(sparse_dense(rows, _compressed(weights))), _extents(layer.anchor)
    )


def block_width(weights: np.ndarray) -> int:
    """How long the runs are that the nonzeros come in; a run is one vector load."""
    nonzero = weights != 0
    for width in (width for width in _BLOCK_WIDTHS if weights.shape[1] % width == 0):
        if nonzero.reshape(-1, width).any(axis=1).sum() * width <= nonzero.sum() * _BLOCK_FILL:
            return width
    return 1


def _compressed(weights: np.ndarray) -> scipy.sparse.csr_array | scipy.sparse.bsr_array:
    if (width := block_width(weights)) > 1:
        return scipy.sparse.bsr_array(weights, blocksize=(1, width))
    return scipy.sparse.csr_array(weights)


def batched_products(graph: Graph) -> dict[Var, Replacement]:
    """Every float32 product that the dense tile suits; a layer's own kernel takes precedence."""

    def replacement(var: Var) -> Replacement:
        return lambda builder: builder.call_te(
            matmul.batched_matmul, *graph.values[var].args, relax.ShapeExpr(_extents(var))
        )

    def suits(var: Var) -> bool:
        tensors = [*graph.values[var].args, var]
        if any(dtype_name(x) != "float32" or len(extents_of(x) or ()) < 2 for x in tensors):
            return False
        *_, rows, columns = _extents(var)
        return (static(columns) or 0) >= matmul.MIN_COLUMNS and estimate(rows) > 1

    return {
        var: replacement(var)
        for var in graph.values
        if graph.op_name(var) == "matmul" and suits(var)
    }


def _extents(value: relax.Expr) -> list[Expr]:
    extents = extents_of(value)
    assert extents is not None
    return extents
