"""1x1 convolution: weights times planes, a strip of pixels at a time."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, ceil_div, smaller
from ....layers.product import Convolution
from ..arithmetic import arithmetic_of
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..tiles import dense_tile
from .layout import Destination, View


def weight_words(layer: Convolution, machine: Machine) -> np.ndarray | scipy.sparse.csr_array:
    """A row per output channel, and a column per input plane and tap, in that order."""
    if layer.is_stored_sparse:
        return layer.weights
    arithmetic, weights = arithmetic_of(layer, machine), layer.weights
    by_tap = arithmetic.words(weights.reshape(len(weights), layer.window.taps, -1))
    return arithmetic.padded(by_tap.transpose(0, 2, 1).reshape(len(weights), -1))


class Pointwise:
    """Products planned for runs of `pixels`. The work is `strips` x `tiles` of output planes."""

    tiles: int
    widest: int  # vectors in a strip

    def __init__(
        self, layer: Convolution, machine: Machine, constants: Constants, pixels: int
    ) -> None:
        self.layer, self.arithmetic = layer, arithmetic_of(layer, machine)
        self.epilogue = Epilogue(layer, self.arithmetic, constants)
        self.lanes = machine.lanes_for(pixels)
        self.vectors = ceil_div(pixels, self.lanes)
        self.planes = ceil_div(layer.output.channels, self.arithmetic.pack)

    def strip(
        self,
        k: Kernel,
        source: View,
        to: Destination,
        pixels: Sequence[Expr],
        first: Expr,
        stop: Expr,
        matrix: Expr = 0,
    ) -> None:
        """Compute tiles `first` to `stop` of one matrix for the vectors that start at `pixels`."""
        raise NotImplementedError

    @property
    def strips(self) -> int:
        return ceil_div(self.vectors, self.widest)

    def cover(
        self, k: Kernel, number: Expr, end: int, body: Callable[[list[Expr]], None], base: Expr = 0
    ) -> None:
        """Call `body` with the first pixel of each vector of strip `number`.

        The last vector of all steps back, so as not to pass `base + end`. Strips have two widths
        at most, since each width is a copy of the code.
        """
        narrow, wide_count = divmod(self.vectors, self.strips)
        if wide_count and (self.strips - wide_count) * 32 <= self.vectors:
            narrow, wide_count = narrow + 1, 0  # Overlapping the last two costs little.

        def emit(before: Expr, vectors: int) -> None:
            first = k.let(smaller(before, self.vectors - vectors) * self.lanes)
            *others, last = (first + v * self.lanes for v in range(vectors))
            last = k.let(smaller(last, end - self.lanes)) if end % self.lanes else last
            body([base + pixel for pixel in (*others, last)])

        is_wide = number < wide_count if wide_count else False
        k.branch(
            is_wide,
            lambda: emit(number * (narrow + 1), narrow + 1),
            lambda: emit(number * narrow + wide_count, narrow),
        )


class DensePointwise(Pointwise):
    """The weights are packed in panels of a few output channels, whatever the image's size.

    A tile is one panel, or several where a narrow strip leaves registers free.
    """

    def __init__(
        self,
        layer: Convolution,
        machine: Machine,
        constants: Constants,
        pixels: int,
        matrices: Sequence[np.ndarray],
    ) -> None:
        super().__init__(layer, machine, constants, pixels)
        pack = self.arithmetic.pack
        rows, self.widest = machine.planar_tiles[pack]
        self.panels = ceil_div(self.planes, rows // pack)
        self.panel_planes = ceil_div(self.planes, self.panels)
        most = min(self.widest // self.vectors, ceil_div(machine.registers // 2, rows))
        self.tiles = ceil_div(self.panels, max(most, 1))
        self.tile_panels = ceil_div(self.panels, self.tiles)
        self.tile_planes = self.tile_panels * self.panel_planes
        words = np.stack(matrices)
        self.depth = words.shape[-1]
        firsts = np.array([self._first_plane(panel) for panel in range(self.panels)]) * pack
        channels = firsts[:, None] + np.arange(self.panel_planes * pack)
        self.weights = constants.weights.add(words[..., channels, :].swapaxes(-1, -2))

    def _first_plane(self, panel: Expr) -> Expr:
        """The last panel overlaps the one before it."""
        return smaller(panel * self.panel_planes, self.planes - self.panel_planes)

    def strip(
        self,
        k: Kernel,
        source: View,
        to: Destination,
        pixels: Sequence[Expr],
        first: Expr,
        stop: Expr,
        matrix: Expr = 0,
    ) -> None:
        pack, lanes = self.arithmetic.pack, self.lanes
        rows = self.panel_planes * pack
        with k.loop(first, stop) as tile:
            panel = k.let(smaller(tile * self.tile_panels, self.panels - self.tile_panels))
            firsts = [k.let(self._first_plane(panel + n)) for n in range(self.tile_panels)]
            planes = [plane + p for plane in firsts for p in range(self.panel_planes)]
            channels = [plane * pack + part for plane in planes for part in range(pack)]
            initial = [k.let(self.epilogue.initial(channel, lanes)) for channel in channels]
            totals = [[k.cell(value) for _ in pixels] for value in initial]

            def weight(r: int, d: Expr) -> Expr:
                own = matrix * self.panels + panel + r // rows
                return self.weights[(own * self.depth + d) * rows + r % rows]

            def vector(d: Expr, v: int) -> Expr:
                return source.load(d, pixels[v], lanes)

            dense_tile(k, totals, self.depth, weight, vector, self.arithmetic.mac)
            for p, v in itertools.product(range(len(planes)), range(len(pixels))):
                sums = [row[v].value for row in totals[p * pack : (p + 1) * pack]]
                to.store(k, self.epilogue, planes[p], pixels[v], sums)
