"""Whether skipping a product's zero weights is faster than multiplying by them."""

import numpy as np

from ...kernels.scalars import ceil_div, estimate, round_up
from ...layers.product import Convolution
from ...layers.window import Depthwise
from .arithmetic import arithmetic_of
from .machine import Machine
from .site import Site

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
    return _verdict(share, units, limit)


def strips_win(layer: Convolution, site: Site) -> tuple[bool, str]:
    """The same for a row-major layer, whose pixels are transposed a strip at a time."""
    if layer.is_stored_sparse:
        return True, "the weights are stored sparse"
    machine, costs, (channels, depth) = site.machine, site.machine.costs, layer.weights.shape
    pack, pixels = (
        arithmetic_of(layer, machine).pack,
        estimate(layer.output.batch, layer.output.pixels),
    )
    strip = machine.strip_tiles[pack][0] * machine.lanes * pack
    # Sums are four bytes each, whatever went in.
    overhead = costs.strip_line * (depth + channels * pack)
    if not layer.dynamic:
        overhead += costs.layout_change * site.follows_planes * layer.input.channels
        overhead += (
            costs.layout_change * channels * any(isinstance(x, Depthwise) for x in site.readers)
        )
    spare = pixels / round_up(pixels, strip) - overhead / layer.weights.size
    return _verdict(layer.density, "weights", max(spare, 0) / costs.strip_nonzero)


def _verdict(share: float, units: str, limit: float) -> tuple[bool, str]:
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
    return max(one_row, limit)


def block_width(weights: np.ndarray) -> int:
    """How long the runs are that the nonzeros come in; a run is one vector load."""
    nonzero = weights != 0
    for width in (width for width in _BLOCK_WIDTHS if weights.shape[1] % width == 0):
        if nonzero.reshape(-1, width).any(axis=1).sum() * width <= nonzero.sum() * _BLOCK_FILL:
            return width
    return 1
