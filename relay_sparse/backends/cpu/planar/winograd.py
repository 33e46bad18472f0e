"""Dense convolutions three rows tall, by Winograd's F(2, 3) down the columns and along the rows.

A tile of 2x2 outputs takes 16 products in place of 36. Larger tiles would save more, but they
cancel pixels from outside an output's window, and divide by 3. Here each output reads only its
own window, and sums of small integers stay exact.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from ....kernels.builder import Kernel
from ....kernels.scalars import (
    Expr,
    ceil_div,
    floor_power_of_two,
    larger,
    round_up,
    shuffle,
    smaller,
    splat,
    vector_dtype,
)
from ....layers.layer import Image
from ....layers.product import Convolution
from ..epilogue import Epilogue
from ..packing import Constants
from ..site import Site
from ..tiles import each_share, fold_lanes
from . import window
from .convolution import dense_refusal
from .layout import Destination, Planes, Tensors, View, pitch_for
from .plan import Plan, Planar
from .pointwise import DensePointwise

# Three taps at the points 0, 1, -1 and infinity.
_FILTER = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
_MIN_CHANNELS = 8  # with fewer, the transforms cost more than they save
# Rounding error grows with the largest input times the largest weight, wherever in the window each
# stands. Up to this product it stays below 1e-4. A band with a larger, infinite or NaN input is
# convolved directly.
_MAX_PRODUCT = 1024.0

Patch = list[list[Expr]]  # vectors, by row and column


def lower(layer: Convolution, site: Site) -> Planar | str:
    shape, out = layer.window, layer.output
    if layer.quantized or (shape.size[0], shape.strides, shape.dilation[0]) != (3, (1, 1), 1):
        return "Winograd needs floats, and a window three rows tall with stride 1"
    if min(layer.input.channels, out.channels) < _MIN_CHANNELS:
        return "it has too few channels to pay for Winograd's transforms"
    tiled = _tiled(layer)
    if out.width < 4 or tiled.output.pixels < site.machine.lanes * 3 // 4:
        return "it has too few of Winograd's tiles to fill vectors"
    if reason := dense_refusal(layer, site) or window.refusal(tiled, site.machine):
        return reason
    return Planar(
        layer=layer,
        prefix="winograd_",
        write=lambda constants, plan: _Winograd(layer, constants, plan).body,
    )


def _tile_width(layer: Convolution) -> int:
    """Along the rows, the transform takes adjacent taps three at a time, or else is left out."""
    return 2 if layer.window.size[1] % 3 == 0 and layer.window.dilation[1] == 1 else 1


def _tiled(layer: Convolution) -> Convolution:
    """The layer with a tile for each output pixel, and the tile's inputs as its window."""
    wide, out = _tile_width(layer), layer.output
    return replace(
        layer,
        window=replace(layer.window, size=(4, layer.window.size[1] + wide - 1), strides=(2, wide)),
        output=replace(out, height=ceil_div(out.height, 2), width=ceil_div(out.width, wide)),
    )


def _spread(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]] if len(d) > 1 else list(d)


def _gather(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]] if len(m) > 1 else list(m)


def _transform(k: Kernel, step: Callable[[Sequence[Expr]], list[Expr]], patch: Patch) -> Patch:
    columns = [k.hold(step(column)) for column in zip(*map(k.hold, patch), strict=True)]
    return [step(row) for row in zip(*columns, strict=True)]


class _Winograd:
    """A band of tile rows is spread to points, multiplied point by point, and gathered."""

    def __init__(self, layer: Convolution, constants: Constants, plan: Plan) -> None:
        self.layer, self.plan, machine = layer, plan, plan.machine
        tiled, self.wide = _tiled(layer), _tile_width(layer)
        self.tiles = tiled.output
        # The taps of a row come in runs, which count as further input channels.
        self.run, self.points_across = (3, 4) if self.wide == 2 else (1, 1)
        self.runs = layer.window.size[1] // self.run
        self.depth, self.points = layer.input.channels * self.runs, 4 * self.points_across
        self.rows = self._band_rows()
        self.bands = ceil_div(self.tiles.height, self.rows)
        self.reader = window.Reader(tiled, machine, constants, natural_order=True)
        self.epilogue = Epilogue(layer, self.reader.arithmetic, constants)

        channels = layer.output.channels
        taps = layer.weights.reshape(channels, 3, self.runs, self.run, -1).transpose(0, 4, 2, 1, 3)
        across = _FILTER if self.wide == 2 else np.ones((1, 1))
        points = np.kron(_FILTER, across) @ taps.reshape(-1, 3 * self.run).T
        self.product = DensePointwise(
            replace(layer, bias=None, steps=()),
            machine,
            constants,
            self.rows * self.tiles.width,
            list(points.astype(np.float32).reshape(self.points, channels, self.depth)),
        )
        self.taps = constants.weights.add(taps)
        limit = np.float32(_MAX_PRODUCT) / np.abs(layer.weights).max(initial=np.float32(2**-100))
        self.limit_bits = int(np.nan_to_num(limit).view(np.int32))

    def _band_rows(self) -> int:
        """In tiles."""
        machine, tiles = self.plan.machine, self.tiles

        def cost(rows: int) -> float:
            pixels = rows * tiles.width
            computed = ceil_div(tiles.height, rows) * round_up(pixels, machine.lanes) / tiles.pixels
            held = 4 * self.points * (self.depth + tiles.channels) * pixels / machine.l2_bytes
            costs = machine.costs
            return computed * (1 + 2 * (costs.band_weights / pixels + costs.band_in_l2 * held))

        return min(range(1, tiles.height + 1), key=cost)

    def body(self, k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        product, channels = self.product, self.layer.output.channels

        def run(first: Expr, stop: Expr) -> None:
            points, sums = self._scratch(k, self.depth), self._scratch(k, channels)
            with each_share(k, first, stop, product.tiles) as (task, share):
                number = k.let(task // self.bands)
                # The last band ends early: were it to overlap, two threads might round one row
                # differently.
                top = k.let(task % self.bands * self.rows)
                rows = k.let(smaller(self.tiles.height - top, self.rows))
                image = source.of_image(number)
                is_tame = k.let(self._is_tame(k, image, top))
                with k.when(is_tame):
                    self._spread_band(k, image, top, points)
                    self._multiply(k, points, sums, share)
                to = Destination(out.of_image(number), number, tensors)
                with (
                    k.loop(*(smaller(n * product.tile_planes, channels) for n in share)) as plane,
                    k.loop(rows) as row,
                    k.loop(self.reader.column_tiles) as tile,
                ):
                    bias = k.let(self.epilogue.initial(plane, self.reader.lanes))
                    totals = [[k.cell(bias) for _ in range(self.wide)] for _ in range(2)]
                    with k.when(is_tame):
                        self._add_points(k, totals, sums, plane, row, tile)
                    with k.otherwise():
                        self._add_taps(k, totals, image, plane, top + row, tile)
                    self._store(k, totals, to, plane, top + row, tile)

        tasks = source.batch * self.bands * product.tiles
        k.threaded(tasks, self.plan.work(source.batch, self.layer), run)

    def _scratch(self, k: Kernel, planes: int) -> View:
        """One image for each point."""
        image = Image(self.points, self.rows, self.tiles.width, planes)
        pitch = pitch_for(image.pixels + max(self.reader.lanes - image.width, 0))
        layout = Planes(image, self.reader.arithmetic, pitch)
        return View(k.scratch([layout.size], "float32", "points"), layout)

    def _is_tame(self, k: Kernel, source: View, top: Expr) -> Expr:
        """Whether the band's inputs are within the limit. As bits, NaN is larger than infinity."""
        image, first_row = self.layer.input, 2 * top - self.layer.window.padding[0]
        lanes = min(self.plan.machine.lanes, floor_power_of_two(image.width))
        start, stop = (
            k.let(smaller(larger(row, 0), image.height) * image.width)
            for row in (first_row, first_row + 2 * self.rows + 2)
        )
        largest = k.cell(splat(tirx.const(0, "int32"), lanes))
        with k.loop(image.channels) as plane, k.loop(ceil_div(stop - start, lanes)) as number:
            values = source.load(plane, smaller(start + number * lanes, stop - lanes), lanes)
            bits = tirx.reinterpret(vector_dtype("int32", lanes), values) & 0x7FFFFFFF
            largest.value = tirx.Max(largest.value, bits)
        return fold_lanes(k, largest.value, tirx.Max) <= self.limit_bits

    def _patch(
        self, k: Kernel, source: View, plane: Expr, row: Expr, tile: Expr, run: Expr
    ) -> Patch:
        """The inputs that a vector of tiles multiplies by one run of taps."""
        reader, left, patch = self.reader, self.reader.left(k, tile), []
        first = run * self.run
        masks = [reader.column_mask(k, tile, first + dx) for dx in range(self.points_across)]
        for y in range(4):
            inside, row_mask = map(k.let, reader.row(2 * row + y, True))
            vectors = [
                vector
                for dx in range(0, self.points_across, self.wide)
                for vector in reader.taps(k, source, plane, inside, left, first + dx, self.wide)
            ]
            pairs = zip(vectors, masks, strict=True)
            patch.append([reader.masked(vector, [mask, row_mask]) for vector, mask in pairs])
        return patch

    def _spread_band(self, k: Kernel, source: View, top: Expr, points: View) -> None:
        with (
            k.loop(self.layer.input.channels) as plane,
            k.loop(self.runs) as run,
            k.loop(self.rows) as row,
            k.loop(self.reader.column_tiles) as tile,
        ):
            inside = k.let(smaller(top + row, self.tiles.height - 1))
            patch = self._patch(k, source, plane, inside, tile, 0 if self.runs == 1 else run)
            at = row * self.tiles.width + self.reader.left(k, tile)
            for point, value in enumerate(itertools.chain(*_transform(k, _spread, patch))):
                points.of_image(point).store(plane * self.runs + run, at, value)

    def _multiply(self, k: Kernel, points: View, sums: View, share: tuple[Expr, Expr]) -> None:
        product = self.product
        with k.loop(self.points) as point, k.loop(product.strips) as strip:
            to = Destination(sums.of_image(point), 0, {})
            product.cover(
                k,
                strip,
                product.vectors * product.lanes,
                lambda at: product.strip(k, points.of_image(point), to, at, *share, point),
            )

    def _add_points(
        self, k: Kernel, totals: Patch, sums: View, plane: Expr, row: Expr, tile: Expr
    ) -> None:
        at = (plane, row * self.tiles.width + self.reader.left(k, tile), self.reader.lanes)
        terms = [
            [sums.of_image(y * self.points_across + x).load(*at) for x in range(self.points_across)]
            for y in range(4)
        ]
        outputs = _transform(k, _gather, terms)
        for y, x in np.ndindex(2, self.wide):
            totals[y][x].value += outputs[y][x]

    def _add_taps(
        self, k: Kernel, totals: Patch, source: View, plane: Expr, row: Expr, tile: Expr
    ) -> None:
        with k.loop(self.depth) as d:
            run = 0 if self.runs == 1 else d % self.runs
            patch = [*map(k.hold, self._patch(k, source, d // self.runs, row, tile, run))]
            for dy, dx in np.ndindex(3, self.run):
                weight = self.taps[((plane * self.depth + d) * 3 + dy) * self.run + dx]
                weight = k.let(splat(weight, self.reader.lanes))
                for y, x in np.ndindex(2, self.wide):
                    totals[y][x].value += patch[y + dy][x + dx] * weight

    def _store(
        self, k: Kernel, totals: Patch, to: Destination, plane: Expr, row: Expr, tile: Expr
    ) -> None:
        """Interleave each row's columns. No store passes the row's end, which is another band's."""
        image, lanes = self.layer.output, self.reader.lanes
        left = self.reader.left(k, tile) * self.wide
        order = np.arange(self.wide * lanes).reshape(self.wide, lanes).T.ravel().tolist()

        def store(columns: int) -> None:
            length = min(lanes, floor_power_of_two(columns))
            for y, cells in enumerate(totals):
                with k.when(2 * row + y < image.height if y and image.height % 2 else True):
                    for x in sorted({0, columns - length}):
                        value = k.let(
                            shuffle([cell.value for cell in cells], order[x : x + length])
                        )
                        at = (2 * row + y) * image.width + left + x
                        to.store(k, self.epilogue, plane, at, [value])

        whole = self.wide * lanes
        last = image.width - self.wide * max(self.tiles.width - lanes, 0)
        if last == whole or self.reader.column_tiles == 1:
            store(last)
        else:
            k.branch(tile < self.reader.column_tiles - 1, lambda: store(whole), lambda: store(last))
