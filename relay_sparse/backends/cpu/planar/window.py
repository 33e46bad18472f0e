"""Sliding windows within a plane: depthwise convolution, max pooling, and unfolding into taps.

Padding is never stored. Lanes and rows that fall outside the image are masked as they are read.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from tvm import tirx

from ....kernels.builder import Kernel
from ....kernels.scalars import (
    Expr,
    ceil_div,
    larger,
    shuffle,
    smaller,
    splat,
    static,
    vector_dtype,
)
from ....layers.layer import Windowed
from ....layers.window import Depthwise, MaxPool
from ..arithmetic import arithmetic_of
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..rows.window import refusal as row_refusal
from ..site import Site
from ..tiles import maximum
from .layout import MARGIN, Destination, Tensors, View, stacked_rows
from .plan import Body, Plan, Planar, column_as_row, rows_are_fuller

_MAX_TILE_PRODUCTS = 400  # bounds the code of one tile
_MAX_TAPS = 128
_MAX_STACKED_ROWS = 32
_NEGATIVE_INFINITY_BITS = -0x800000


def lower(layer: Depthwise | MaxPool, site: Site) -> Planar | str:
    machine, turned = site.machine, column_as_row(layer)
    if layer.dynamic:
        return "its input is quantised at run time"
    if not site.follows_planes:
        if rows_are_fuller(layer, machine) and not row_refusal(layer, machine):
            return "it has too few pixels to fill vectors"
        if isinstance(layer, MaxPool):
            return "its input is row-major"
    if layer.quantized and layer.output.channels != layer.input.channels:
        return "a word of quantised channels cannot be multiplied in depth"
    if layer.window.taps > _MAX_TAPS:
        return f"its window has more than {_MAX_TAPS} taps"

    def write(constants: Constants, _plan: Plan) -> Body:
        return functools.partial(
            each_plane, Sweep(turned, machine, constants, turned.output.height)
        )

    return refusal(turned, machine) or Planar(layer=turned, write=write)


def refusal(layer: Windowed, machine: Machine) -> str | None:
    """Why a vector of the layer's windows might read past a tensor's margin."""
    window = layer.window
    reach = window.span(1, 2 * machine.lanes) + window.strides[1] + max(window.padding)
    return (
        "its stride, dilation or padding is too large"
        if reach > MARGIN // 2 or window.strides[1] > 8
        else None
    )


def each_plane(
    window: "Sweep | Unfold", k: Kernel, source: View, out: View, tensors: Tensors
) -> None:
    """Threads take whole planes."""
    layer = window.layer

    def plane(number: Expr) -> None:
        image = k.let(number // window.planes)
        to = Destination(out.of_image(image), image, tensors)
        own = k.let(number % window.planes)
        window.rows(k, source.of_image(image), to, own, 0, layer.output.height)

    tasks = source.batch * window.planes
    k.each(tasks, tasks * layer.output.pixels * layer.window.taps * 4, plane)


class Reader:
    """Reads a window's taps for one vector of output pixels."""

    def __init__(
        self,
        layer: Windowed,
        machine: Machine,
        constants: Constants,
        natural_order: bool,
        may_stack: bool = False,
    ) -> None:
        self.layer, self.window, self.arithmetic = (
            layer,
            layer.window,
            arithmetic_of(layer, machine),
        )
        window, width = self.window, layer.output.width
        self.stack, lanes = 1, machine.lanes_for(width)
        if may_stack and window.strides == (1, 1) and width == layer.input.width:
            self.stack, lanes = stacked_rows(layer.output, machine)  # narrow rows share a vector
        self.lanes, self.column_tiles = lanes, ceil_div(width, lanes)
        self._padding_word = (
            np.full(4, self.arithmetic.stored_zero(layer)).astype("u1").view("i4").item()
        )
        # AVX2 picks every second float cheaply only within each half of a vector, so sums are kept
        # in that order and put right once.
        is_split = not natural_order and window.strides[1] == 2 and lanes == 8
        self.order = [0, 1, 4, 5, 2, 3, 6, 7] if is_split else list(range(lanes))

        lefts = np.minimum(np.arange(self.column_tiles) * lanes, max(width - lanes, 0))
        outputs = lefts[:, None, None] + np.array(self.order)
        outputs = outputs % width if self.stack > 1 else outputs
        columns = (
            outputs * window.strides[1]
            + np.arange(window.size[1])[:, None] * window.dilation[1]
            - window.padding[1]
        )
        inside = (columns >= 0) & (columns < layer.input.width)
        self._is_masked = ~(inside | (outputs >= width)).all(axis=(0, 2))
        self._column_masks = constants.tables.add(-inside.astype(np.int32))
        rows = np.arange(window.span(0, layer.output.height)) - window.padding[0]
        if self.stack > 1:
            rows = rows[:, None] + np.minimum(np.arange(lanes) // width, self.stack - 1)
        self._rows_inside = (rows >= 0) & (rows < layer.input.height)
        self._row_masks = constants.tables.add(-self._rows_inside.astype(np.int32))

    def left(self, k: Kernel, tile: Expr) -> Expr:
        """The first output column of a tile; the last tile overlaps the one before it."""
        return k.let(smaller(tile * self.lanes, max(self.layer.output.width - self.lanes, 0)))

    def column_mask(self, k: Kernel, tile: Expr, tap: Expr) -> Expr:
        position, known = (tile * self.window.size[1] + tap) * self.lanes, static(tap)
        is_masked = self._is_masked.any() if known is None else self._is_masked[known]
        return k.let(self._column_masks.load(position, self.lanes)) if is_masked else None

    def row(self, padded_row: Expr, may_be_outside: bool) -> tuple[Expr, Expr]:
        """A row that is safe to read, and its mask if it needs one."""
        row, height = padded_row - self.window.padding[0], self.layer.input.height
        if (known := static(padded_row)) is not None and self._rows_inside[known].all():
            return row, None
        if known is not None and self.stack > 1:
            mask = self._row_masks.load(known * self.lanes, self.lanes)
            return min(max(row, -self.stack), height), mask
        if known is None and not may_be_outside:
            return row, None
        return smaller(larger(row, 0), height - 1), splat(self._row_masks[padded_row], self.lanes)

    def adds_nothing(self, padded_row: Expr) -> bool:
        """Whether a row is certainly padding, and padding is stored as zero."""
        known = static(padded_row)
        return known is not None and not (self._padding_word or self._rows_inside[known].any())

    def taps(
        self, k: Kernel, source: View, plane: Expr, row: Expr, left: Expr, first: Expr, count: int
    ) -> list[Expr]:
        """The vectors for `count` neighbouring taps of one row, which share their loads."""
        window, stride = self.window, self.window.strides[1]
        column = left * stride + first * window.dilation[1] - window.padding[1]
        run = k.let(source.load(plane, row * self.layer.input.width + column, self.lanes * stride))
        if stride == 1:
            return [run]
        return [
            shuffle([run], [lane * stride + shift for lane in self.order]) for shift in range(count)
        ]

    def masked(self, value: Expr, masks: Sequence[Expr]) -> Expr:
        is_pool = isinstance(self.layer, MaxPool)
        fill_bits = _NEGATIVE_INFINITY_BITS if is_pool else self._padding_word
        masks = [mask for mask in masks if mask is not None]
        if not masks:
            return value
        mask = masks[0] if len(masks) == 1 else masks[0] & masks[1]
        bits = tirx.reinterpret(vector_dtype("int32", self.lanes), value) & mask
        bits = bits | (~mask & fill_bits) if fill_bits else bits
        return tirx.reinterpret(vector_dtype(self.arithmetic.dtype, self.lanes), bits)

    def tap_groups(self, size: int) -> Iterator[list[int]]:
        for first in range(0, self.window.size[1], size):
            yield list(range(first, min(first + size, self.window.size[1])))


class Sweep(Reader):
    """Depthwise convolution or max pooling.

    A tile is several rows of one vector, so that each loaded row feeds several sums.
    """

    def __init__(self, layer: Windowed, machine: Machine, constants: Constants, rows: int) -> None:
        """`rows` are computed at a time."""
        # Stacked rows are written out one by one, from the top of the image.
        may_stack = rows == layer.output.height <= _MAX_STACKED_ROWS
        super().__init__(layer, machine, constants, natural_order=False, may_stack=may_stack)
        self.epilogue = Epilogue(layer, self.arithmetic, constants)
        self.planes = ceil_div(layer.output.channels, self.arithmetic.pack)
        self.is_pool = isinstance(layer, MaxPool)
        if isinstance(layer, Depthwise):
            # Each channel of a lane gets a word that is zero for the other channels.
            pack = self.arithmetic.pack
            weights = self.arithmetic.padded(layer.weights).reshape(self.planes, pack, -1, 1)
            selector = np.eye(pack, dtype=weights.dtype)[:, None, :]
            self.weights = constants.weights.add(self.arithmetic.words(weights * selector))

    def _tile_vectors(self, vectors: int, group: int) -> int:
        pack, tall, registers = (
            self.arithmetic.pack,
            self.window.size[0],
            self.arithmetic.machine.registers,
        )
        spare = registers - (0 if self.is_pool else min(tall, 5) * group * pack) - 2
        limits = (
            registers // 2,
            max(spare // pack, 3),
            _MAX_TILE_PRODUCTS // (self.window.taps * pack),
        )
        most = max(1, min(*limits, vectors))
        return min(range(most, 0, -1), key=lambda size: ceil_div(vectors, size) * (size + 1))

    def rows(
        self, k: Kernel, source: View, to: Destination, plane: Expr, top: Expr, count: int
    ) -> None:
        """Compute `count` rows of one output plane."""
        window = self.window
        shares_loads = window.dilation[1] == 1 and window.size[0] * self.arithmetic.pack <= 3
        group = min(window.strides[1], 2) if shares_loads else 1
        size = self._tile_vectors(ceil_div(count, self.stack), group)
        if self.stack > 1:
            # Every row is known here, and so is every mask.
            starts = range(0, count, self.stack)
            for first in range(0, len(starts), size):
                self._tile(k, source, to, plane, 0, starts[first : first + size], 0, group)
            return
        with k.loop(ceil_div(count, size)) as row_tile, k.loop(self.column_tiles) as column_tile:
            first = k.let(top + smaller(row_tile * size, count - size))
            self._tile(k, source, to, plane, first, range(size), column_tile, group)

    def _tile(
        self,
        k: Kernel,
        source: View,
        to: Destination,
        plane: Expr,
        top: Expr,
        rows: Sequence[int],
        tile: Expr,
        group: int,
    ) -> None:
        layer, window, lanes, pack = self.layer, self.window, self.lanes, self.arithmetic.pack
        left = self.left(k, tile)
        source_plane = plane // (layer.output.channels // layer.input.channels)
        lowest = splat(tirx.const(-math.inf, "float32"), lanes)
        initial = [
            lowest if self.is_pool else k.let(self.epilogue.initial(plane * pack + part, lanes))
            for part in range(pack)
        ]
        totals = {y: [k.cell(value) for value in initial] for y in rows}
        # Input row of the tile -> the (output row, tap row) pairs that read it.
        readers: dict[int, list[tuple[int, int]]] = {}
        for y, dy in itertools.product(rows, range(window.size[0])):
            readers.setdefault(y * window.strides[0] + dy * window.dilation[0], []).append((y, dy))
        lowest_top = (layer.output.height - len(rows)) * window.strides[0]
        always_inside = range(
            window.padding[0], layer.input.height + window.padding[0] - lowest_top
        )

        for taps in self.tap_groups(group):
            column_masks = [self.column_mask(k, tile, tap) for tap in taps]
            weights = self._weights(k, plane, taps)
            for offset, uses in sorted(readers.items()):
                padded_row = top * window.strides[0] + offset
                if self.adds_nothing(padded_row):
                    continue
                row, row_mask = self.row(padded_row, offset not in always_inside)
                vectors = self.taps(k, source, source_plane, row, left, taps[0], len(taps))
                for dx, vector, mask in zip(taps, vectors, column_masks, strict=True):
                    value = k.let(self.masked(vector, [mask, row_mask]))
                    for (y, dy), part in itertools.product(uses, range(pack)):
                        total = totals[y][part]
                        total.value = (
                            maximum(total.value, value)
                            if self.is_pool
                            else self.arithmetic.mac(total.value, value, weights[part, dy, dx])
                        )
        for y, cells in totals.items():
            sums = [total.value for total in cells]
            if self.order != sorted(self.order):
                sums = [k.let(shuffle([total], self.order)) for total in sums]
            to.store(k, self.epilogue, plane, (top + y) * layer.output.width + left, sums)

    def _weights(self, k: Kernel, plane: Expr, taps: Sequence[int]) -> dict[tuple[int, ...], Expr]:
        """By (channel within the lane, dy, dx)."""
        pack, (tall, wide) = self.arithmetic.pack, self.window.size
        return {
            (part, dy, dx): k.let(
                splat(self.weights[((plane * pack + part) * tall + dy) * wide + dx], self.lanes)
            )
            for part, dy, dx in itertools.product(
                range(0 if self.is_pool else pack), range(tall), taps
            )
        }


class Unfold(Reader):
    """Copy each tap of a window to a plane of its own; a 1x1 product does the rest."""

    def __init__(self, layer: Windowed, machine: Machine, constants: Constants) -> None:
        super().__init__(layer, machine, constants, natural_order=True)
        self.planes = ceil_div(layer.input.channels, self.arithmetic.pack)

    def rows(
        self, k: Kernel, source: View, to: Destination, plane: Expr, top: Expr, count: int
    ) -> None:
        """Unfold `count` output rows of one input plane."""
        window, is_padded = self.window, any(self.window.padding[::2])
        with k.loop(window.size[0]) as dy, k.loop(top, top + count) as y:
            found = self.row(y * window.strides[0] + dy * window.dilation[0], is_padded)
            row, row_mask = map(k.let, found)
            with k.loop(self.column_tiles) as tile:
                left = self.left(k, tile)
                for taps in self.tap_groups(window.strides[1] if window.dilation[1] == 1 else 1):
                    for dx, vector in zip(
                        taps,
                        self.taps(k, source, plane, row, left, taps[0], len(taps)),
                        strict=True,
                    ):
                        value = self.masked(vector, [self.column_mask(k, tile, dx), row_mask])
                        target = (plane * window.size[0] + dy) * window.size[1] + dx
                        to.view.store(target, y * self.layer.output.width + left, value)
