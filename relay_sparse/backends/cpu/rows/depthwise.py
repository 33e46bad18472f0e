"""Dynamic-range depthwise convolution. The input's steps are kept as floats, which sum exactly."""

import functools
from collections.abc import Mapping

import numpy as np

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, ceil_div, floor_power_of_two, smaller
from ....layers.window import Depthwise
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..packing import Constants
from ..site import Site
from .calls import Body, refusal, row_major
from .results import Results
from .source import padded_image, stored_source
from .window import slide_row

_MAX_TAPS = 512  # The sum of this many products of bytes fits a float's 24 bits.
_MAX_TILE_PRODUCTS = 128  # bounds the code, which is written out for one row of a window


def lower(layer: Depthwise, site: Site) -> Lowering | str:
    if not layer.dynamic:
        return "it is not a dynamic-range layer"
    if layer.input.channels != layer.output.channels or layer.window.taps > _MAX_TAPS:
        return f"it has a depth multiplier, or more than {_MAX_TAPS} taps"
    floats = Arithmetic(site.machine)
    return refusal(layer) or row_major(
        layer,
        layer.name,
        functools.partial(_kernel, layer, floats),
        functools.partial(stored_source, layer, floats, site),
    )


def _kernel(layer: Depthwise, floats: Arithmetic, constants: Constants) -> Body:
    machine, window, before, after = (
        floats.machine,
        layer.window,
        padded_image(layer, floats),
        layer.output,
    )
    channels, (tall, wide) = after.channels, window.size
    lanes = min(machine.lanes, floor_power_of_two(channels))
    most = max(1, min(machine.registers // 2, _MAX_TILE_PRODUCTS // wide))
    tiles = ceil_div(after.width, most)
    width = ceil_div(after.width, tiles)  # pixels in a tile; the last tile overlaps
    weights = constants.weights.add(layer.weights.T.astype(np.float32))
    results = Results(layer, floats, constants)

    def body(
        k: Kernel,
        pixels: Expr,
        tensors: Mapping[Var, Array],
        out: Array,
        source: Array,
        ranges: Array,
    ) -> None:
        store = results.store(k, tensors, out, [source, ranges])

        def tile(task: Expr) -> None:
            row, left = (
                k.let(task // tiles),
                k.let(smaller(task % tiles * width, after.width - width)),
            )
            image = k.let(row // after.height)
            top = image * before.height + row % after.height * window.strides[0]
            with k.loop(ceil_div(channels, lanes)) as vector:
                channel = k.let(smaller(vector * lanes, channels - lanes))
                totals = [k.cell(floats.zero(lanes)) for _ in range(width)]
                with k.loop(tall) as dy:
                    corner = (top + dy * window.dilation[0]) * before.width + left * window.strides[
                        1
                    ]
                    start = k.let(corner * channels + channel)
                    taps = [
                        k.let(weights.load((dy * wide + dx) * channels + channel, lanes))
                        for dx in range(wide)
                    ]
                    slide_row(k, window, dict(enumerate(totals)), source, start, channels, taps)
                for x, total in enumerate(totals):
                    store(row * after.width + left + x, channel, total.value)

        k.each(pixels // after.width * tiles, out.size * window.taps // 4, tile)

    return body
