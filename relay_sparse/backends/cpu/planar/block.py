"""One kernel for a block of layers: [1x1 convolution] -> window -> [1x1 convolution].

A band is a run of whole output rows. The block runs a band at a time through all of its layers, so
that the tensors between them stay in cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, ceil_div, larger, round_up, smaller
from ....layers.layer import Image, Windowed
from ....layers.product import Convolution
from ..arithmetic import arithmetic_of
from ..machine import Machine
from ..packing import Constants
from .layout import (
    MARGIN,
    Destination,
    Planes,
    Tensors,
    View,
    input_planes,
    output_planes,
    pitch_for,
    stacked_rows,
)
from .plan import Body, Plan
from .window import Sweep, Unfold

# Fewer pixels than this in a band, and its weights are read again for too little work.
_MIN_BAND_PIXELS = 64


@dataclass(frozen=True)
class Block:
    """A general convolution is both `window`, which unfolds it, and `project`."""

    expand: Convolution | None
    window: Windowed
    project: Convolution | None

    @property
    def layers(self) -> Sequence[Windowed]:
        return list(
            dict.fromkeys(layer for layer in (self.expand, self.window, self.project) if layer)
        )

    @property
    def unfolds(self) -> bool:
        return self.window is self.project

    def middle(self, machine: Machine) -> Planes:
        """What the window writes."""
        if not self.unfolds:
            return output_planes(self.window, machine)
        arithmetic, out = arithmetic_of(self.window, machine), self.window.output
        channels = round_up(self.window.input.channels, arithmetic.pack) * self.window.window.taps
        return Planes.of(Image(out.batch, out.height, out.width, channels), arithmetic)

    def band_rows(self, machine: Machine) -> int | None:
        """The rows in a band, or None where the layers had better run one by one."""
        layer, out, costs, threads = self.window, self.window.output, machine.costs, machine.threads
        # Words of scratch memory per row, before and after the window.
        wide = input_planes(layer, machine).count * layer.input.width * bool(self.expand)
        narrow = self.middle(machine).count * out.width * bool(self.project)
        batch = out.batch if isinstance(out.batch, int) else 1

        def cost(rows: int) -> float:
            """Time, as a multiple of the block's bare arithmetic."""
            bands, pixels = batch * ceil_div(out.height, rows), rows * out.width
            computed = round_up(bands, threads) * round_up(pixels, machine.lanes)
            caches = 4 * (wide * layer.window.span(0, rows) + narrow * rows) / machine.l2_bytes
            overhead = (
                costs.band_weights / pixels
                + (0 if self.unfolds else costs.band_halo / rows)
                + costs.band_in_l2 * caches
                + costs.band_past_l2 * max(caches - costs.l2_share, 0)
            )
            return computed / (batch * out.pixels) * (1 + overhead)

        # A row narrower than a vector is stored past its end, so only into a band's own planes.
        is_narrow = out.width < machine.lanes_for(out.width)
        if is_narrow and (stacked_rows(out, machine)[0] > 1 or not self.project or self.expand):
            return None
        options = [
            rows
            for rows in range(1, out.height + 1)
            if rows * out.width >= _MIN_BAND_PIXELS
            and batch * ceil_div(out.height, rows) >= min(threads, 4)
        ]
        return min(options, key=cost, default=None)


def banded_kernel(block: Block, rows: int, constants: Constants, plan: Plan) -> Body:
    layer, image, machine = block.window, block.window.output, plan.machine
    window = (
        Unfold(layer, machine, constants)
        if block.unfolds
        else Sweep(layer, machine, constants, rows)
    )
    bands, pixels = ceil_div(image.height, rows), rows * image.width
    middle = replace(
        block.middle(machine), pitch=pitch_for(pixels + max(0, window.lanes - image.width))
    )
    expand = block.expand and _Expansion(block.expand, layer, rows, constants, plan)
    project = block.project and plan.product(block.project, constants, pixels)

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        def run(first: Expr, stop: Expr) -> None:
            advance = expand and expand.start(k)
            narrow = project and k.scratch(
                [middle.count * middle.pitch + MARGIN], middle.arithmetic.dtype, "band"
            )
            with k.loop(first, stop) as task:
                number, band = k.let(task // bands), k.let(task % bands)
                # The last band overlaps the one before it.
                top = k.let(smaller(band * rows, image.height - rows))
                current, final = (
                    source.of_image(number),
                    Destination(out.of_image(number), number, tensors),
                )
                if advance:
                    current = advance(current, final, top, band == 0)
                to = (
                    replace(final, view=View(narrow, middle, 0 - top * image.width))
                    if narrow
                    else final
                )
                with k.loop(window.planes) as plane:
                    window.rows(k, current, to, plane, top, rows)
                if project:
                    with k.loop(project.strips) as strip:
                        project.cover(
                            k,
                            strip,
                            pixels,
                            lambda at: project.strip(k, to.view, final, at, 0, project.tiles),
                            top * image.width,
                        )

        k.threaded(source.batch * bands, plan.work(source.batch, *block.layers), run)

    return body


class _Expansion:
    """Runs a 1x1 convolution just ahead of the window that reads it.

    Its planes are only as long as one band's input, yet are addressed by pixel within the whole
    image. Each plane thus slides over the rows that the next one no longer needs, and nothing is
    copied or computed twice.
    """

    def __init__(
        self, layer: Convolution, reader: Windowed, rows: int, constants: Constants, plan: Plan
    ) -> None:
        self.window, self.rows, self.image = reader.window, rows, layer.output
        live = self.window.span(0, rows) * self.image.width
        self.product = plan.product(layer, constants, self.image.pixels)
        self.vectors = ceil_div(self.product.vectors, self.product.strips)
        self.planes = replace(
            output_planes(layer, plan.machine),
            pitch=pitch_for(live + (self.vectors + 1) * self.product.lanes),
        )

    def start(self, k: Kernel) -> Callable[[View, Destination, Expr, Expr], View]:
        """Set up one thread; the result extends the planes to cover the band at a given row."""
        product, planes, image = self.product, self.planes, self.image
        words = planes.count * planes.pitch + image.pixels + 2 * MARGIN
        wide, done = (
            View(k.scratch([words], planes.arithmetic.dtype, "wide"), planes),
            k.cell(0, "done"),
        )
        step = self.vectors * product.lanes

        def advance(source: View, final: Destination, top: Expr, is_new_image: Expr) -> View:
            first_row = top * self.window.strides[0] - self.window.padding[0]
            begin = larger(first_row, 0) * image.width // product.lanes * product.lanes
            end = smaller(first_row + self.window.span(0, self.rows), image.height) * image.width
            with k.when(is_new_image):
                done.value = 0
            start = k.let(larger(done.value, begin))
            strips = k.let(ceil_div(larger(end - start, 0), step))
            with k.loop(strips) as strip:
                pixel = k.let(start + strip * step)
                pixels = [pixel + v * product.lanes for v in range(self.vectors)]
                product.strip(k, source, replace(final, view=wide), pixels, 0, product.tiles)
            done.value = start + strips * step
            return wide

        return advance
