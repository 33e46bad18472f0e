"""Depthwise convolution and max pooling on small NHWC images, where vectors run over channels."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from tvm import tirx

from ....ir.graph import Var
from ....kernels.builder import Array, Cell, Kernel
from ....kernels.scalars import Expr, ceil_div, lanes_of, smaller, splat
from ....layers.layer import Window
from ....layers.window import Depthwise, MaxPool
from ...epilogue import row_major_element
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..site import Site
from ..tiles import maximum, multiply_add
from . import calls

_MAX_ROW_PRODUCTS = 128  # bounds the code, which is written out for a whole row of pixels


def lower(layer: Depthwise | MaxPool, site: Site) -> Lowering | str:
    write = functools.partial(_kernel, layer, site.machine)
    return refusal(layer, site.machine) or calls.row_major(layer, layer.name, write)


def refusal(layer: Depthwise | MaxPool, machine: Machine) -> str | None:
    if layer.quantized or not layer.input.channels == layer.output.channels >= machine.lanes:
        return "the row-major kernel needs a vector of float channels, and no depth multiplier"
    if layer.output.width * layer.window.size[1] > _MAX_ROW_PRODUCTS:
        return "its rows are too long for the row-major kernel"
    return calls.refusal(layer)


def _kernel(layer: Depthwise | MaxPool, machine: Machine, constants: Constants) -> calls.Body:
    window, before, after = layer.window, layer.input, layer.output
    lanes, channels, is_pool = machine.lanes, after.channels, isinstance(layer, MaxPool)
    vectors = ceil_div(channels, lanes)
    epilogue = Epilogue(layer, Arithmetic(machine), constants, across_channels=True)
    if isinstance(layer, Depthwise):
        firsts = np.minimum(np.arange(vectors) * lanes, channels - lanes)
        weights = constants.weights.add(
            layer.weights[firsts[:, None] + np.arange(lanes)].transpose(0, 2, 1)
        )
    tiles = np.array_split(range(after.width), ceil_div(after.width, machine.registers // 2))

    inside = range(window.padding[1], window.padding[1] + before.width)

    def body(
        k: Kernel, pixels: Expr, tensors: Mapping[Var, Array], out: Array, source: Array
    ) -> None:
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
                            factors = [
                                k.let(weights.load((taps + dx) * lanes, lanes))
                                for dx in range(0 if is_pool else window.size[1])
                            ]
                            at = k.let(start + channel)
                            slide_row(k, window, totals, source, at, channels, factors, inside)
                    for x, total in totals.items():
                        pixel = (image * after.height + y) * after.width + x
                        element = row_major_element(layer, tensors, pixel, channel, lanes)
                        out[pixel * channels + channel] = epilogue.finish(
                            k, total.value, channel, element
                        )

        k.each(pixels // after.pixels * vectors, out.size * window.taps // 4, task)

    return body


def slide_row(
    k: Kernel,
    window: Window,
    totals: Mapping[int, Cell],
    source: Array,
    start: Expr,
    channels: int,
    weights: Sequence[Expr],
    inside: range | None = None,
) -> None:
    """Add one input row to the totals of output columns; with no `weights`, take its maximum.

    Each pixel is loaded once. `start` is the first of the columns `inside`; others are padding.
    """
    readers: dict[int, list[tuple[Cell, int]]] = {}
    for x, total in totals.items():
        for dx in range(window.size[1]):
            column = x * window.strides[1] + dx * window.dilation[1]
            if inside is None or column in inside:
                readers.setdefault(column - (inside.start if inside else 0), []).append((total, dx))
    for column, uses in sorted(readers.items()):
        value = k.let(source.load(start + column * channels, lanes_of(uses[0][0].value)))
        for total, dx in uses:
            old = total.value
            total.value = multiply_add(old, value, weights[dx]) if weights else maximum(old, value)
