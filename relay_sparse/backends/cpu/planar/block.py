"""One kernel for a block of layers: [1x1 convolution] -> window -> [1x1 convolution].

A large block runs depth-first, a band of rows at a time, so that its inner tensors stay in cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, ceil_div, larger, round_up, smaller
from ....layers.kinds import Image, Kind, Layer
from ..arithmetic import arithmetic_of
from ..constants import Constants
from ..isa import current_isa
from .layout import (
    MARGIN,
    Destination,
    Planes,
    View,
    input_planes,
    output_planes,
    pitch_for,
    stacked_rows,
    window_lanes,
)
from .plan import Body, Plan, Tensors, work_of
from .window import Depthwise, Unfold

# Fewer pixels than this in a band, and its weights are read again for too little work.
_MIN_BAND_PIXELS = 64


@dataclass(frozen=True)
class Block:
    """A general convolution is both `window`, which unfolds it, and `project`."""

    expand: Layer | None
    window: Layer
    project: Layer | None

    @property
    def layers(self) -> Sequence[Layer]:
        return list(
            dict.fromkeys(layer for layer in (self.expand, self.window, self.project) if layer)
        )

    @property
    def middle(self) -> Planes:
        """What the window writes."""
        if self.window.kind != Kind.CONV:
            return output_planes(self.window)
        arithmetic, out = arithmetic_of(self.window), self.window.output
        channels = round_up(self.window.input.channels, arithmetic.pack) * self.window.window.taps
        return Planes.of(Image(out.batch, out.height, out.width, channels), arithmetic)

    def band_rows(self, threads: int) -> int | None:
        """The rows in a band, or None where the layers had better run one by one."""
        isa, layer, out = current_isa(), self.window, self.window.output
        wide = input_planes(layer).count * layer.input.width * bool(self.expand)
        narrow = self.middle.count * out.width * bool(self.project)
        batch = out.batch if isinstance(out.batch, int) else 1

        def cost(rows: int) -> float:
            bands, pixels = batch * ceil_div(out.height, rows), rows * out.width
            repeated = round_up(bands, threads) * round_up(pixels, isa.lanes) / (batch * out.pixels)
            held = 4 * (wide * layer.window.span(0, rows) + narrow * rows) / isa.l2_bytes
            short_tiles = 0.3 / rows * (layer.kind != Kind.CONV)
            return repeated * (1 + short_tiles + 8 / pixels + 0.1 * held + 0.3 * max(held - 0.6, 0))

        # A row narrower than a vector is stored past its end, so only into a band's own planes.
        is_narrow = out.width < window_lanes(out.width)
        if is_narrow and (stacked_rows(out)[0] > 1 or not self.project or self.expand):
            return None
        options = [
            rows
            for rows in range(1, out.height + 1)
            if rows * out.width >= _MIN_BAND_PIXELS
            and batch * ceil_div(out.height, rows) >= min(threads, 4)
        ]
        return min(options, key=cost, default=None)


def banded_kernel(block: Block, rows: int, constants: Constants, plan: Plan) -> Body:
    layer, image = block.window, block.window.output
    window = (
        Unfold(layer, constants) if layer.kind == Kind.CONV else Depthwise(layer, constants, rows)
    )
    bands, pixels = ceil_div(image.height, rows), rows * image.width
    middle = replace(block.middle, pitch=pitch_for(pixels + max(0, window.lanes - image.width)))
    expand = block.expand and _Expansion(block.expand, layer, rows, constants, plan)
    project = block.project and plan.product(block.project, constants, pixels, middle.pitch)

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

        k.threaded(source.batch * bands, work_of(source.batch, *block.layers), run)

    return body


class _Expansion:
    """Runs a 1x1 convolution just ahead of the window that reads it.

    Its planes are only as long as one band's input, yet are addressed by pixel within the whole
    image. Each plane thus slides over the rows that the next one no longer needs, and nothing is
    copied or computed twice.
    """

    def __init__(
        self, layer: Layer, reader: Layer, rows: int, constants: Constants, plan: Plan
    ) -> None:
        self.window, self.rows, self.image = reader.window, rows, layer.output
        live = self.window.span(0, rows) * self.image.width
        self.product = plan.product(layer, constants, self.image.pixels, input_planes(layer).pitch)
        self.vectors = ceil_div(self.product.vectors, self.product.strips)
        self.planes = replace(
            output_planes(layer), pitch=pitch_for(live + (self.vectors + 1) * self.product.lanes)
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
