"""Whether skipping a layer's zeros is faster on the CPU. The limits are measured break-evens."""

import numpy as np

from ...kernels.scalars import ceil_div, estimate
from ...layers.kinds import Layer
from . import row_major
from .arithmetic import arithmetic_of
from .isa import current_isa

# With one row, dense weights cost what it takes to read them: from the L2 cache, or from beyond.
_ONE_ROW_CACHED, _ONE_ROW = 0.06, 0.13
_ONE_ROW_IN_BLOCKS = 0.35
# A nonzero costs a load for its weight and one per vector; a dense weight, this share of that.
_DENSE_COST = 0.7


def choose(layer: Layer) -> tuple[bool, str]:
    """Whether to skip zeros, and why."""
    is_one_row = estimate(layer.output.pixels) == 1
    if layer.is_stored_sparse:
        return True, "the weights are stored sparse"
    if row_major.is_plain_product(layer) and not layer.window.is_pointwise:
        return False, "the window covers the whole input"
    if (is_one_row or layer.gives_sums) and not row_major.takes_sparse(layer):
        return False, "no sparse kernel has this shape"
    units, share, limit = "weights", layer.density, _limit(layer)
    if layer.quantization and not is_one_row:
        units = "groups of weights"
        share = float(np.mean(arithmetic_of(layer).words(layer.weights) != 0))
    reason = f"{share:.0%} of {units} are nonzero; at this shape skipping wins below {limit:.0%}"
    return share < limit, reason


def _limit(layer: Layer) -> float:
    isa, pixels, pack = current_isa(), estimate(layer.output.pixels), arithmetic_of(layer).pack
    least = _ONE_ROW if 4 * layer.weights.size > isa.l2_bytes * pack else _ONE_ROW_CACHED
    if pixels == 1:
        in_blocks = row_major.block_width(layer.weights) > 1
        return (_ONE_ROW_IN_BLOCKS if in_blocks else least) / pack
    fill = pixels / isa.lanes / (ceil_div(pixels, isa.lanes) + 1)
    # Sums alone are computed one 32-bit weight at a time.
    return (
        max(least, min(isa.sparse_below, _DENSE_COST * fill))
        / (pack if layer.gives_sums else 1) ** 2
    )
