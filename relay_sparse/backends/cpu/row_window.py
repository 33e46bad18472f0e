"""Depthwise convolution and max pooling on small NHWC images, where vectors run over channels."""

import math
from collections.abc import Mapping

import numpy as np
from tvm import tirx

from ...kernels.builder import Array, Cell, Kernel
from ...kernels.scalars import Expr, ceil_div, smaller, splat
from ...layers.kinds import Kind, Layer, Var
from .constants import Constants
from .epilogue import Epilogue, RowBody, row_operand
from .isa import current_isa
from .tiles import multiply_add

_MAX_ROW_PRODUCTS = 128  # bounds the code, which is written out for a whole row of pixels


def fits(layer: Layer) -> bool:
    return (
        layer.quantization is None
        and layer.input.channels == layer.output.channels >= current_isa().lanes
        and layer.output.width * layer.window.size[1] <= _MAX_ROW_PRODUCTS
    )


def window_kernel(layer: Layer, constants: Constants) -> RowBody:
    isa, window, before, after = current_isa(), layer.window, layer.input, layer.output
    lanes, channels, is_pool = isa.lanes, after.channels, layer.kind == Kind.MAX_POOL
    vectors = ceil_div(channels, lanes)
    epilogue = Epilogue(layer, constants, across_channels=True)
    if not is_pool:
        firsts = np.minimum(np.arange(vectors) * lanes, channels - lanes)
        weights = constants.add(
            layer.weights[firsts[:, None] + np.arange(lanes)].transpose(0, 2, 1)
        )
    tiles = np.array_split(range(after.width), ceil_div(after.width, isa.registers // 2))

    def add_row(k: Kernel, totals: dict[int, Cell], source: Array, start: Expr, taps: Expr) -> None:
        """Each input pixel is loaded once, and taps outside the image are left out."""
        readers: dict[int, list[tuple[Cell, int]]] = {}
        for x, total in totals.items():
            for dx in range(window.size[1]):
                column = x * window.strides[1] + dx * window.dilation[1] - window.padding[1]
                if 0 <= column < before.width:
                    readers.setdefault(column, []).append((total, dx))
        factors = [
            k.let(weights.load((taps + dx) * lanes, lanes))
            for dx in range(0 if is_pool else window.size[1])
        ]
        for column, uses in sorted(readers.items()):
            value = k.let(source.load(start + column * channels, lanes))
            for total, dx in uses:
                total.value = (
                    tirx.Max(value, total.value)
                    if is_pool
                    else multiply_add(total.value, value, factors[dx])
                )

    def body(k: Kernel, source: Array, out: Array, tensors: Mapping[Var, Array]) -> None:
        def task(number: Expr) -> None:
            image, vector = k.let(number // vectors), k.let(number % vectors)
            channel = k.let(smaller(vector * lanes, channels - lanes))
            lowest = splat(tirx.const(-math.inf, "float32"), lanes)
            initial = k.let(lowest if is_pool else epilogue.initial(channel, lanes))
            with k.loop(after.height) as y:
                for columns in tiles:
                    totals = {int(x): k.cell(initial) for x in columns}
                    with k.loop(window.size[0]) as dy:
                        row = k.let(
                            y * window.strides[0] + dy * window.dilation[0] - window.padding[0]
                        )
                        with k.when(tirx.all(row >= 0, row < before.height)):
                            start = (image * before.height + row) * before.width * channels
                            taps = (vector * window.size[0] + dy) * window.size[1]
                            add_row(k, totals, source, k.let(start + channel), k.let(taps))
                    for x, total in totals.items():
                        pixel = (image * after.height + y) * after.width + x
                        operand = row_operand(layer, tensors, pixel, channel, lanes)
                        out[pixel * channels + channel] = epilogue.finish(
                            k, total.value, channel, operand
                        )

        k.each(out.shape[0] * vectors, out.size * window.taps // 4, task)

    return body
