"""Convolutions on planes, sparse or dense. A window is unfolded into taps for a 1x1 product."""

import functools
import math
import operator
from dataclasses import replace

from ....kernels.builder import THREADED_WORK, Kernel
from ....kernels.scalars import Expr, ceil_div, estimate, smaller, static
from ....layers.layer import Weighted
from ....layers.product import Convolution, MatrixProduct
from ....layers.resample import Resize
from ..epilogue import Epilogue
from ..packing import Constants
from ..rows.calls import refusal as row_refusal
from ..site import Site
from ..sparsity import block_width, skipping_wins, strips_win
from ..tiles import each_share
from . import window
from .block import Block, banded_kernel
from .layout import Destination, Tensors, View, input_planes, output_planes
from .plan import Body, Plan, Planar, column_as_row, rows_are_fuller
from .pointwise import Pointwise

# With no bands, whole images are unfolded: as many at a time as fit the first number of words,
# and none that is larger than the second.
_UNFOLDED_WORDS, _MAX_UNFOLDED_WORDS = 1 << 21, 1 << 24


def lower_sparse(layer: Convolution, site: Site) -> Planar | str:
    if layer.quantized and estimate(layer.output.pixels) > 1 and block_width(layer.weights) == 1:
        # A word of channels is skipped only if all of them are zero, which then is rare.
        wins, reason = strips_win(layer, site)
        if wins or layer.dynamic:
            return reason
    wins, reason = skipping_wins(layer, site.machine)
    if not wins:
        return reason
    if static(layer.output.pixels) == 1:
        return "one pixel fills no vector"
    lowering = _lower(layer, site)
    if isinstance(lowering, str):
        return f"zeros cannot be skipped: {lowering}"
    return replace(lowering, prefix="sparse_", is_sparse=True, reason=reason)


def lower_dense(layer: Convolution, site: Site) -> Planar | str:
    return dense_refusal(layer, site) or _lower(layer, site)


def dense_refusal(layer: Convolution, site: Site) -> str | None:
    """Why a dense layer is better off row-major."""
    if isinstance(layer, MatrixProduct):
        return "a matrix is row-major already"
    if row_refusal(layer):
        return None
    if layer.quantized and layer.quantized.weight_bits < 8:
        return "only the row-major kernel keeps narrow weights packed"
    panel = site.machine.row_tiles[1][1] * site.machine.lanes
    is_wide = layer.input.channels >= panel and layer.output.channels % panel == 0
    if layer.quantized and is_wide and not layer.window.is_pointwise:
        return "with so many 8-bit channels, unfolding its windows would not pay"
    if rows_are_fuller(layer, site.machine):
        return "it has too few pixels to fill vectors"
    feeds_window = any(
        isinstance(reader, Resize) or (isinstance(reader, Weighted) and reader.window.taps > 1)
        for reader in site.readers
    )
    if layer.window.is_pointwise and not (site.follows_planes or feeds_window or layer.quantized):
        return "its neighbours are row-major"
    return None


def _lower(layer: Convolution, site: Site) -> Planar | str:
    if static(layer.output.pixels) is None:
        return "its number of rows is open"
    if layer.gives_sums or layer.dynamic:
        return "planes cannot hold bytes going in and 32 bits coming out"
    layer = column_as_row(layer)
    if layer.window.is_pointwise:
        return Planar(layer=layer, write=functools.partial(_pointwise_kernel, layer))
    if reason := window.refusal(layer, site.machine):
        return reason
    block = Block(None, layer, layer)
    if rows := block.band_rows(site.machine):
        return Planar(layer=layer, write=functools.partial(banded_kernel, block, rows))
    if block.middle(site.machine).image_words > _MAX_UNFOLDED_WORDS:
        return "the image is too narrow for bands, and too large to unfold whole"
    return Planar(layer=layer, write=functools.partial(_unfolded_kernel, layer))


def _pointwise_kernel(layer: Convolution, constants: Constants, plan: Plan) -> Body:
    if (parts := _depth_parts(layer, plan)) > 1:
        return _summed_parts_kernel(layer, constants, plan, parts)
    threads = plan.machine.threads
    product = plan.product(layer, constants, layer.output.pixels, threads)
    by_channel = layer.result in plan.split_by_channel and product.tiles >= threads
    return functools.partial(_threaded_product, product, plan, by_channel)


def _threaded_product(
    product: Pointwise,
    plan: Plan,
    by_channel: bool,
    k: Kernel,
    source: View,
    out: View,
    tensors: Tensors,
    first_image: Expr = 0,
) -> None:
    """Threads take runs of (image, tile) pairs, or else of (image, strip, tile) triples."""
    tasks, strips = (1, product.strips) if by_channel else (product.strips, 1)

    def run(first: Expr, stop: Expr) -> None:
        with each_share(k, first, stop, product.tiles) as (number, share), k.loop(strips) as strip:
            image = k.let(number // tasks)
            to = Destination(out.of_image(first_image + image), first_image + image, tensors)
            product.cover(
                k,
                k.let(number % tasks + strip),
                product.vectors * product.lanes,
                lambda pixels: product.strip(k, source.of_image(image), to, pixels, *share),
            )

    k.threaded(source.batch * tasks * product.tiles, plan.work(source.batch, product.layer), run)


def _depth_parts(layer: Convolution, plan: Plan) -> int:
    """Into how many parts to cut the sums, so that each thread reads only its own planes."""
    is_alone = static(layer.input.batch) == 1 and estimate(plan.work(1, layer)) >= THREADED_WORK
    if layer.quantized or layer.source not in plan.split_by_channel or not is_alone:
        return 1
    parts = math.gcd(plan.machine.threads, layer.input.channels)
    return parts if 2 * parts * layer.output.channels <= layer.input.channels else 1


def _summed_parts_kernel(layer: Convolution, constants: Constants, plan: Plan, parts: int) -> Body:
    machine, bare = plan.machine, replace(layer, bias=None, steps=())
    product = plan.product(bare, constants, layer.output.pixels, machine.threads // parts, parts)
    epilogue, lanes = Epilogue(layer, product.arithmetic, constants), product.lanes
    layout = output_planes(layer, machine).with_batch(parts)
    part_words = layer.input.channels // parts * input_planes(layer, machine).pitch

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        sums = View(k.scratch([layout.size], "float32", "sums"), layout)

        def multiply(first: Expr, stop: Expr) -> None:
            with each_share(k, first, stop, product.tiles) as (part, share):
                own = replace(source, base=source.base + part * part_words)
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

        k.threaded(parts * product.tiles, plan.work(1, layer), multiply)
        k.each(layout.count, plan.work(1, layer), add_up)

    return body


def _unfolded_kernel(layer: Convolution, constants: Constants, plan: Plan) -> Body:
    """For images too small for bands."""
    machine = plan.machine
    middle, unfold = (
        Block(None, layer, layer).middle(machine),
        window.Unfold(layer, machine, constants),
    )
    product = plan.product(layer, constants, layer.output.pixels, machine.threads)
    most = max(1, _UNFOLDED_WORDS // middle.image_words)

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        held = smaller(source.batch, most)
        words = k.scratch([middle.with_batch(held).size], middle.arithmetic.dtype, "taps")
        turns = ceil_div(source.batch, most)
        with k.loop(turns) as turn:
            first = 0 if static(turns) == 1 else k.let(turn * most)
            count = k.let(smaller(source.batch - first, most))
            images = replace(source.of_image(first), planes=source.planes.with_batch(count))
            taps = View(words, middle.with_batch(count))
            window.each_plane(unfold, k, images, taps, {})
            _threaded_product(product, plan, False, k, taps, out, tensors, first)

    return body
