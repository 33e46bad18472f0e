"""1x1 convolution: weights times planes, a strip of pixels at a time."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, ceil_div, smaller
from ....layers.kinds import Layer
from ..arithmetic import arithmetic_of
from ..constants import Constants
from ..epilogue import Epilogue
from ..isa import current_isa
from ..tiles import dense_tile
from .layout import Destination, View


def weight_words(layer: Layer) -> np.ndarray | scipy.sparse.csr_array:
    """A row per output channel, and a column per input plane and tap, in that order."""
    if layer.is_stored_sparse:
        return layer.weights
    arithmetic, weights = arithmetic_of(layer), layer.weights
    by_tap = arithmetic.words(weights.reshape(len(weights), layer.window.taps, -1))
    return arithmetic.padded(by_tap.transpose(0, 2, 1).reshape(len(weights), -1))


class Pointwise:
    """Products planned for runs of `pixels`. The work is `strips` x `tiles` of output planes."""

    tiles: int
    widest: int  # vectors in a strip

    def __init__(self, layer: Layer, constants: Constants, pixels: int) -> None:
        self.layer, self.arithmetic = layer, arithmetic_of(layer)
        self.epilogue = Epilogue(layer, constants)
        self.lanes = min(current_isa().lanes, max(4, 1 << (pixels - 1).bit_length()))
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
    def __init__(
        self, layer: Layer, constants: Constants, pixels: int, matrices: Sequence[np.ndarray]
    ) -> None:
        super().__init__(layer, constants, pixels)
        isa, pack = current_isa(), self.arithmetic.pack
        rows, self.widest = isa.tiles[pack]
        if self.vectors < self.widest:
            rows = min(rows * self.widest // self.vectors, isa.registers // 2)
        self.tiles = ceil_div(self.planes, rows // pack)
        self.tile_planes = ceil_div(self.planes, self.tiles)
        words = np.stack(matrices)
        self.depth = words.shape[-1]
        firsts = (
            np.minimum(np.arange(self.tiles) * self.tile_planes, self.planes - self.tile_planes)
            * pack
        )
        self.weights = constants.add(
            words[..., firsts[:, None] + np.arange(self.tile_planes * pack), :].swapaxes(-1, -2)
        )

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
        rows = self.tile_planes * pack
        with k.loop(first, stop) as tile:
            plane = k.let(smaller(tile * self.tile_planes, self.planes - self.tile_planes))
            initial = [k.let(self.epilogue.initial(plane * pack + r, lanes)) for r in range(rows)]
            totals = [[k.cell(value) for _ in pixels] for value in initial]
            dense_tile(
                k,
                totals,
                self.depth,
                lambda r, d: self.weights[
                    ((matrix * self.tiles + tile) * self.depth + d) * rows + r
                ],
                lambda d, v: source.load(d, pixels[v], lanes),
                self.arithmetic.mac,
            )
            for p, v in itertools.product(range(self.tile_planes), range(len(pixels))):
                sums = [row[v].value for row in totals[p * pack : (p + 1) * pack]]
                to.store(k, self.epilogue, plane + p, pixels[v], sums)
