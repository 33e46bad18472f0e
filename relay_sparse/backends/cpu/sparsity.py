"""Whether skipping a product's zero weights is faster than multiplying by them."""

import numpy as np

from ...kernels.scalars import ceil_div, estimate
from ...layers.product import Convolution
from .arithmetic import arithmetic_of
from .machine import Machine

_BLOCK_WIDTHS = (16, 8, 4)
_BLOCK_FILL = 1.25  # blocks may store this many values per nonzero


def skipping_wins(layer: Convolution, machine: Machine) -> tuple[bool, str]:
    """The answer, and why."""
    if layer.is_stored_sparse:
        return True, "the weights are stored sparse"
    if layer.covers_input and not layer.window.is_pointwise:
        return False, "the window covers the whole input"
    units, share, limit = "weights", layer.density, _break_even(layer, machine)
    if layer.quantized and estimate(layer.output.pixels) > 1:
        units = "groups of weights"
        share = float(np.mean(arithmetic_of(layer, machine).words(layer.weights) != 0))
    reason = f"{share:.0%} of {units} are nonzero; at this shape skipping wins below {limit:.0%}"
    return share < limit, reason


def _break_even(layer: Convolution, machine: Machine) -> float:
    costs, pixels = machine.costs, estimate(layer.output.pixels)
    pack = arithmetic_of(layer, machine).pack
    is_cached = 4 * layer.weights.size <= machine.l2_bytes * pack
    one_row = costs.sparse_with_one_cached_row if is_cached else costs.sparse_with_one_row
    if pixels == 1:
        in_blocks = block_width(layer.weights) > 1
        return (costs.sparse_with_one_row_of_blocks if in_blocks else one_row) / pack
    # A nonzero costs a load for its weight, and one for each vector of pixels, however full.
    loads = ceil_div(pixels, machine.lanes) + 1
    limit = min(costs.sparse_with_many_pixels, costs.dense_weight * pixels / machine.lanes / loads)
    # Sums alone are computed one 32-bit weight at a time.
    return max(one_row, limit) / (pack if layer.gives_sums or layer.dynamic else 1) ** 2


def block_width(weights: np.ndarray) -> int:
    """How long the runs are that the nonzeros come in; a run is one vector load."""
    nonzero = weights != 0
    for width in (width for width in _BLOCK_WIDTHS if weights.shape[1] % width == 0):
        if nonzero.reshape(-1, width).any(axis=1).sum() * width <= nonzero.sum() * _BLOCK_FILL:
            return width
    return 1
