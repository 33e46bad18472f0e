"""A pruned product of one row runs as the CSR operator, with vectors along its nonzeros."""

import numpy as np
import scipy.sparse
from tvm import relax

from ....ir.graph import extents_of
from ....kernels.scalars import estimate, product
from ....layers.product import Convolution
from ....ops.csr import sparse_dense
from ...rules import Lowering
from ..site import Site
from ..sparsity import block_width, skipping_wins


def lower(layer: Convolution, site: Site) -> Lowering | str:
    if layer.is_stored_sparse:  # It is the CSR operator already.
        return Lowering(is_sparse=True, reason="the weights are stored sparse")
    if estimate(layer.output.pixels) > 1:
        return "it has more than one row"
    if not layer.window.is_pointwise or (layer.quantized and not layer.gives_sums):
        return "the CSR operator neither slides a window nor requantises"
    wins, reason = skipping_wins(layer, site.machine)
    if not wins:
        return reason

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        *leading, depth = extents_of(layer.source) or []
        rows = builder.emit(relax.op.reshape(layer.source, [product(leading), depth]))
        weights = layer.weights
        if layer.quantized:
            centre = relax.const(layer.quantized.input_zero_point, "int32")
            rows = builder.emit(relax.op.astype(rows, "int32") - centre)
            weights = weights.astype(np.int32)
        width = block_width(weights)
        matrix = scipy.sparse.csr_array(weights)
        sums = builder.emit(sparse_dense(rows, matrix.tobsr((1, width)) if width > 1 else matrix))
        return relax.op.reshape(sums, extents_of(layer.anchor))

    return Lowering(replacements={layer.anchor: replacement}, is_sparse=True, reason=reason)
