"""Bilinear resizing of a row-major image: rows are stretched once, then blended in pairs."""

import functools
from collections.abc import Mapping

import numpy as np

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, as_index, splat
from ....layers.resample import Resize
from ...epilogue import row_major_element
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..site import Site
from ..tiles import blend, each_vector
from .calls import Body, refusal, row_major


def lower(layer: Resize, site: Site) -> Lowering | str:
    write = functools.partial(_kernel, layer, site.machine)
    return refusal(layer) or row_major(layer, "resize_rows", write)


def _kernel(layer: Resize, machine: Machine, constants: Constants) -> Body:
    before, after, channels = layer.input, layer.output, layer.output.channels
    rows, columns = (
        constants.tables.add(np.stack([samples.low, samples.high], axis=1))
        for samples in (layer.rows, layer.columns)
    )
    down, across = (constants.tables.add(axis.fraction) for axis in (layer.rows, layer.columns))
    epilogue = Epilogue(layer, Arithmetic(machine), constants, across_channels=True)
    length = after.width * channels

    def stretch(k: Kernel, source: Array, row: Expr, stretched: Array, slot: Expr) -> None:
        with k.loop(after.width) as x:
            left, right = (
                k.let((row * before.width + as_index(columns[2 * x + side])) * channels)
                for side in (0, 1)
            )
            fraction = k.let(across[x])

            def vector(channel: Expr, lanes: int) -> None:
                a, b = (source.load(start + channel, lanes) for start in (left, right))
                stretched[slot, x * channels + channel] = blend(a, b, splat(fraction, lanes))

            each_vector(k, machine, channels, vector)

    def body(
        k: Kernel, pixels: Expr, tensors: Mapping[Var, Array], out: Array, source: Array
    ) -> None:
        def run(first: Expr, stop: Expr) -> None:
            # Neighbouring source rows differ in parity, which picks the slot that holds each.
            stretched, held = k.scratch([2, length], "float32"), k.scratch([2], "int64")
            held[0], held[1] = -1, -1
            with k.loop(first, stop) as task:
                image, y = k.let(task // after.height), k.let(task % after.height)
                with k.loop(2) as side:
                    row = k.let(image * before.height + as_index(rows[2 * y + side]))
                    with k.when(held[row % 2] != row):
                        stretch(k, source, row, stretched, k.let(row % 2))
                        held[row % 2] = row
                slots = [
                    k.let((image * before.height + as_index(rows[2 * y + side])) % 2)
                    for side in (0, 1)
                ]
                fraction = k.let(down[y])

                def vector(x: Expr, channel: Expr, lanes: int) -> None:
                    a, b = (stretched.load((slot, x * channels + channel), lanes) for slot in slots)
                    value, pixel = (
                        k.let(blend(a, b, splat(fraction, lanes))),
                        task * after.width + x,
                    )
                    element = row_major_element(layer, tensors, pixel, channel, lanes)
                    out[pixel * channels + channel] = epilogue.finish(k, value, channel, element)

                if any(step.per_channel is not None or step.tensor for step in layer.steps):
                    with k.loop(after.width) as x:
                        each_vector(k, machine, channels, functools.partial(vector, x))
                else:  # Nothing depends on the channel, so vectors may span pixels.
                    each_vector(k, machine, length, functools.partial(vector, 0))

        k.threaded(pixels // after.width, out.size, run)

    return body
