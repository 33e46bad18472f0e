"""Give each float convolution and matrix product a dense or a sparse kernel."""

import tvm
from tvm import relax, te

from ...ir.graph import Graph, Replacement, Var, rewrite
from ...ir.origins import Origins
from ...kernels.scalars import estimate
from ...layers.find import find_layers
from ...layers.layer import Weighted
from ...layers.window import Depthwise
from . import layers as kernels

# Above this share of nonzero weights, the dense kernel is faster at any size.
MAX_SPARSE_DENSITY = 0.2
# A layer with fewer multiplications than this takes as long as its launch either way.
MIN_SPARSE_PRODUCTS = 1 << 25
# With few pixels, the time goes into reading the weights.
MIN_SPARSE_WEIGHTS = 1 << 20


def lower_layers(mod: tvm.IRModule, origins: Origins) -> tvm.IRModule:
    def plan(graph: Graph) -> dict[Var, Replacement]:
        return {
            layer.result: _replacement(layer, origins)
            for layer in find_layers(graph)
            if isinstance(layer, Weighted) and layer.quantized is None
        }

    return rewrite(mod, plan)


def _choose(layer: Weighted) -> tuple[bool, str]:
    """Whether to skip the zeros, and why."""
    weights = layer.weights.shape[0] * layer.weights.shape[1]
    products = weights * estimate(layer.output.batch, layer.output.pixels)
    if layer.is_stored_sparse:
        return True, "the weights are stored sparse"
    if layer.density > MAX_SPARSE_DENSITY:
        return False, f"more than {MAX_SPARSE_DENSITY:.0%} of the weights are nonzero"
    if not layer.window.is_pointwise:
        return False, "only 1x1 convolutions and matrix products have a sparse kernel"
    if products < MIN_SPARSE_PRODUCTS and weights < MIN_SPARSE_WEIGHTS:
        return False, "the layer is too small to gain from skipping zeros on a GPU"
    return True, f"at most {MAX_SPARSE_DENSITY:.0%} of the weights are nonzero"


def _replacement(layer: Weighted, origins: Origins) -> Replacement:
    is_sparse = False
    if isinstance(layer, Depthwise):
        kernel = kernels.depthwise(layer)
    else:
        is_sparse, reason = _choose(layer)
        method = "sparse" if is_sparse else "dense"
        origins.choose(layer.anchor, method, method, reason, density=layer.density)
        kernel = kernels.sparse(layer) if is_sparse else kernels.dense(layer)

    def compute(shape: list[tvm.ir.Expr], *tensors: te.Tensor) -> te.Tensor:
        return kernels.compute(layer, kernel, shape, tensors)

    def emit(builder: relax.BlockBuilder) -> relax.Expr:
        source = layer.source
        if is_sparse and kernels.wants_channel_major(layer):
            source = builder.emit_te(kernels.channel_major, source)
        constants = map(relax.const, [*kernel.weights, *kernels.per_channel_constants(layer)])
        tensors = [source, *constants, *layer.reads[1:]]
        shape = list(layer.result.ty.shape.values)
        return builder.call_te(compute, shape, *tensors, primfunc_name_hint=kernel.name)

    return emit
