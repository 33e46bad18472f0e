"""Kernels for one layer with weights or a window, where no block holds it."""

import functools
import math
import operator
from dataclasses import replace

from ....kernels.builder import THREADED_WORK, Kernel
from ....kernels.scalars import Expr, estimate, static
from ....layers.kinds import Layer
from ..constants import Constants
from ..epilogue import Epilogue
from .block import Block
from .layout import Destination, View, input_planes, output_planes
from .plan import Body, Plan, Tensors, each_share, work_of
from .pointwise import Pointwise
from .window import Depthwise, Unfold


def pointwise_kernel(layer: Layer, constants: Constants, plan: Plan) -> Body:
    if (parts := _depth_parts(layer, plan)) > 1:
        return _summed_parts_kernel(layer, constants, plan, parts)
    pitch = input_planes(layer).pitch
    product = plan.product(layer, constants, layer.output.pixels, pitch, plan.threads)
    by_plane = layer.result in plan.by_plane and product.tiles >= plan.threads
    return functools.partial(_shared_product, product, by_plane)


def _shared_product(
    product: Pointwise, by_plane: bool, k: Kernel, source: View, out: View, tensors: Tensors
) -> None:
    """Threads take runs of (image, tile) pairs, or else of (image, strip, tile) triples."""
    tasks, strips = (1, product.strips) if by_plane else (product.strips, 1)

    def run(first: Expr, stop: Expr) -> None:
        with each_share(k, first, stop, product.tiles) as (number, share), k.loop(strips) as strip:
            image = k.let(number // tasks)
            to = Destination(out.of_image(image), image, tensors)
            product.cover(
                k,
                k.let(number % tasks + strip),
                product.vectors * product.lanes,
                lambda pixels: product.strip(k, source.of_image(image), to, pixels, *share),
            )

    k.threaded(source.batch * tasks * product.tiles, work_of(source.batch, product.layer), run)


def _depth_parts(layer: Layer, plan: Plan) -> int:
    """Into how many parts to cut the sums, so that each thread reads only its own planes."""
    is_alone = static(layer.input.batch) == 1 and estimate(work_of(1, layer)) >= THREADED_WORK
    if layer.quantization or layer.source not in plan.by_plane or not is_alone:
        return 1
    parts = math.gcd(plan.threads, layer.input.channels)
    return parts if 2 * parts * layer.output.channels <= layer.input.channels else 1


def _summed_parts_kernel(layer: Layer, constants: Constants, plan: Plan, parts: int) -> Body:
    bare, pitch = replace(layer, bias=None, steps=()), input_planes(layer).pitch
    sharers = plan.threads // parts
    product = plan.product(bare, constants, layer.output.pixels, pitch, sharers, parts)
    epilogue, lanes = Epilogue(layer, constants), product.lanes
    layout, depth = output_planes(layer).with_batch(parts), layer.input.channels // parts

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        sums = View(k.scratch([layout.size], "float32", "sums"), layout)

        def multiply(first: Expr, stop: Expr) -> None:
            with each_share(k, first, stop, product.tiles) as (part, share):
                own = replace(source, base=source.base + part * (depth * pitch))
                to = Destination(sums.of_image(part), 0, {})
                with k.loop(product.strips) as strip:
                    product.cover(
                        k,
                        strip,
                        product.vectors * lanes,
                        lambda pixels: product.strip(k, own, to, pixels, *share, part),
                    )

        def add_up(plane: Expr) -> None:
            with k.loop(product.vectors) as vector:
                terms = [sums.of_image(p).load(plane, vector * lanes, lanes) for p in range(parts)]
                total = functools.reduce(operator.add, terms, epilogue.initial(plane, lanes))
                Destination(out, 0, tensors).store(
                    k, epilogue, plane, vector * lanes, [k.let(total)]
                )

        k.threaded(parts * product.tiles, work_of(1, layer), multiply)
        k.each(layout.count, work_of(1, layer), add_up)

    return body


def _shared_window(
    window: Depthwise | Unfold, k: Kernel, source: View, out: View, tensors: Tensors
) -> None:
    layer = window.layer

    def plane(number: Expr) -> None:
        image = k.let(number // window.planes)
        to = Destination(out.of_image(image), image, tensors)
        own = k.let(number % window.planes)
        window.rows(k, source.of_image(image), to, own, 0, layer.output.height)

    tasks = source.batch * window.planes
    k.each(tasks, tasks * layer.output.pixels * layer.window.taps * 4, plane)


def window_kernel(layer: Layer, constants: Constants) -> Body:
    return functools.partial(_shared_window, Depthwise(layer, constants, layer.output.height))


def unfolded_kernel(block: Block, constants: Constants, plan: Plan) -> Body:
    """A general convolution too small for bands."""
    layer, middle = block.window, block.middle
    unfold = Unfold(layer, constants)
    product = plan.product(layer, constants, layer.output.pixels, middle.pitch, plan.threads)

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        planes = middle.with_batch(source.batch)
        taps = View(k.scratch([planes.size], planes.arithmetic.dtype, "taps"), planes)
        _shared_window(unfold, k, source, taps, tensors)
        _shared_product(product, False, k, taps, out, tensors)

    return body
