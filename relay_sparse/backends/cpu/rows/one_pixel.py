"""Quantised depthwise convolution whose window is the whole image, as in a streaming model."""

import functools
from collections.abc import Mapping

import numpy as np

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.fixed_point import convert
from ....kernels.scalars import Expr, ceil_div, smaller
from ....layers.window import Depthwise
from ...rules import Lowering
from ..arithmetic import PairArithmetic
from ..machine import Machine
from ..packing import Constants
from ..site import Site
from .calls import Body, refusal, row_major
from .results import Results


def lower(layer: Depthwise, site: Site) -> Lowering | str:
    covers_input = layer.window.size == (layer.input.height, layer.input.width)
    if not (covers_input and layer.quantized) or layer.dynamic or any(layer.window.padding):
        return "it is not one 8-bit window over the whole image"
    if not layer.input.channels == layer.output.channels >= site.machine.lanes:
        return "it has less than a vector of channels, or a depth multiplier"
    write = functools.partial(_kernel, layer, site.machine)
    return refusal(layer) or row_major(layer, layer.name, write)


def _kernel(layer: Depthwise, machine: Machine, constants: Constants) -> Body:
    lanes, channels, taps = machine.lanes, layer.output.channels, layer.window.taps
    arithmetic, vectors = PairArithmetic(machine), ceil_div(channels, lanes)
    zero_point = layer.quantized.input_zero_point if layer.quantized else 0
    # Each word is a pair whose second half is zero, so that one pair multiply takes a tap.
    words = arithmetic.words(np.stack([layer.weights.T, np.zeros_like(layer.weights.T)], -1))
    weights, results = constants.weights.add(words), Results(layer, arithmetic, constants)

    def body(
        k: Kernel, images: Expr, tensors: Mapping[Var, Array], out: Array, source: Array
    ) -> None:
        store = results.store(k, tensors, out, [source])

        def task(number: Expr) -> None:
            image = k.let(number // vectors)
            channel = k.let(smaller(number % vectors * lanes, channels - lanes))
            total = k.cell(arithmetic.zero(lanes))
            with k.loop(taps) as tap:
                steps = source.load((image * taps + tap) * channels + channel, lanes)
                factors = weights.load(tap * channels + channel, lanes)
                centred = convert(steps, "int32") - zero_point
                total.value = arithmetic.mac(total.value, centred, factors)
            store(image, channel, total.value)

        k.each(images * vectors, out.size * taps // 4, task)

    return body
