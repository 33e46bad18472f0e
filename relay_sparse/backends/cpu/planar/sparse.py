"""1x1 convolution that skips zero weights."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, as_index, ceil_div, round_up
from ....layers.product import Convolution
from ..machine import Machine
from ..packing import Constants
from ..tiles import sparse_step
from .layout import Destination, View
from .pointwise import Pointwise

_TILE_PLANES = 96
_AHEAD = 512  # how many words of the stream are prefetched
_SUMS = 12  # independent ones keep the multiply-add units busy
# A weight times this vanishes in rounding when the weight itself is added next.
_NEGLIGIBLE = np.float32(2**-48)


class SparsePointwise(Pointwise):
    """The input planes are taken in blocks whose strips fit the L1 cache.

    A few rows of about equal length advance together as a group. For a group of rows a and b, the
    stream holds a header, and then one (column, weight) of each row per step:

        ~a 0 ~b 0 | column weight column weight | column weight column weight | ~c 0 ~d 0 | ...
    """

    def __init__(
        self,
        layer: Convolution,
        machine: Machine,
        constants: Constants,
        pixels: int,
        matrices: Sequence[np.ndarray | scipy.sparse.csr_array],
        threads: int,
    ) -> None:
        super().__init__(layer, machine, constants, pixels)
        compressed, pack = [*map(scipy.sparse.csr_array, matrices)], self.arithmetic.pack
        self.rows, depth = compressed[0].shape
        self.widest, self.blocks = self._cheapest(compressed[0])
        narrowest = self.vectors // self.strips
        roomy = (machine.registers - 3) // self.widest
        self.group = pack if pack > 1 else min(ceil_div(_SUMS, narrowest), roomy, 4)
        wanted = round_up(ceil_div(self.planes, _TILE_PLANES), threads) if threads else 1
        self.tiles = max(1, min(wanted, self.planes // 4))

        # Threads share tiles, so a row must be in the same tile in every block.
        tiles = np.array_split(np.arange(self.rows).reshape(-1, pack), self.tiles)
        edges = np.arange(self.blocks + 1) * depth // self.blocks
        parts = [
            self._stream(block, rows, first)
            for matrix in compressed
            for first, stop in itertools.pairwise(edges)
            for block in [matrix[:, first:stop].sorted_indices()]
            for rows in tiles
        ]
        self.starts = constants.weights.add(np.cumsum([0, *(part.size for part in parts)]))
        stream = np.concatenate([*parts, np.full(1, -1, np.int32)], axis=None)
        self.stream = constants.weights.add(stream, is_ragged=True)

    def _cheapest(self, matrix: scipy.sparse.csr_array) -> tuple[int, int]:
        """(vectors in a strip, blocks)"""
        machine, (rows, depth) = self.arithmetic.machine, matrix.shape
        most = min(
            machine.sparse_vectors, machine.registers * 3 // 4 // self.arithmetic.pack, self.vectors
        )

        def missing(planes: float, vectors: int) -> float:
            return max(0, 1 - machine.l1_bytes / (planes * vectors * self.lanes * 4))

        def cost(plan: tuple[int, int]) -> float:
            (widest, blocks), strips = plan, ceil_div(self.vectors, plan[0])
            loads = (
                self.vectors * (1 + machine.costs.l1_miss * missing(depth / blocks, widest))
                + strips
            )
            carried = 2 * self.vectors * (blocks - 1) * (1 + missing(rows + depth / blocks, widest))
            return matrix.nnz * loads + rows * (
                blocks * strips * machine.costs.sparse_row + carried
            )

        widths = {ceil_div(self.vectors, ceil_div(self.vectors, v)) for v in range(1, most + 1)}
        fitting = ceil_div(depth * most * self.lanes * 4, machine.l1_bytes)
        return min(itertools.product(sorted(widths), range(1, fitting + 1)), key=cost)

    def _stream(
        self, block: scipy.sparse.csr_array, rows: np.ndarray, first_column: int
    ) -> np.ndarray:
        """The groups of one tile and block; `rows` has a line for each plane."""
        lengths = np.diff(block.indptr)
        groups = rows if self.arithmetic.pack > 1 else self._grouped(rows.ravel(), lengths)
        groups = groups[np.argsort(lengths[groups].max(axis=1), kind="stable")]
        steps = lengths[groups].max(axis=1)
        headers = np.cumsum(steps + 1) - steps - 1
        stream = np.zeros((int((steps + 1).sum()), self.group, 2), np.int32)
        stream[headers, :, 0] = ~groups
        owner = np.repeat(np.arange(len(groups)), steps)
        at = np.delete(np.arange(len(stream)), headers)
        step, own = (at - headers[owner] - 1)[:, None], lengths[groups][owner]
        entry = np.maximum(block.indptr[groups][owner] + np.minimum(step, own - 1), 0)
        # A short row repeats its last column, and gives the real weight at the group's last step.
        weights = block.data[entry]
        is_filler = (step >= own - 1) & ((step < steps[owner, None] - 1) | (own == 0))
        weights = np.where(is_filler, _filler(weights), weights)
        stream[at, :, 0] = block.indices[entry] + first_column
        stream[at, :, 1] = weights.view(np.int32)
        return stream

    def _grouped(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Empty rows keep to themselves, and a group that is short of rows repeats one."""
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
        kinds = [kind for kind in (rows[lengths[rows] > 0], rows[lengths[rows] == 0]) if kind.size]
        filled = [np.pad(kind, (0, -kind.size % self.group), "edge") for kind in kinds]
        return np.concatenate(filled).reshape(-1, self.group)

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
        pack, lanes, dtype = self.arithmetic.pack, self.lanes, self.arithmetic.dtype
        shape = [self.rows, len(pixels) * lanes]
        partial = k.scratch(shape, dtype, "partial") if self.blocks > 1 else None

        def group(block: Expr) -> None:
            rows = [k.let(as_index(~self.stream[at.value + 2 * r])) for r in range(self.group)]
            initial = [k.let(self.epilogue.initial(row, lanes)) for row in rows]
            totals = [[k.cell(value) for _ in pixels] for value in initial]
            places = list(np.ndindex(self.group, len(pixels)))
            if partial:
                with k.when(block > 0):
                    for r, v in places:
                        totals[r][v].value = partial.load((rows[r], v * lanes), lanes)
            at.value += 2 * self.group
            with k.repeat_while(self.stream[at.value] >= 0):
                self.stream.prefetch(at.value + _AHEAD)
                for r, cells in enumerate(totals):
                    column = as_index(self.stream[at.value + 2 * r])
                    sparse_step(
                        k,
                        cells,
                        column * source.planes.pitch,
                        self.stream.load(at.value + 2 * r + 1, dtype=dtype),
                        lambda offset, v: source.load(0, pixels[v] + offset, lanes),
                        self.arithmetic.mac,
                    )
                at.value += 2 * self.group

            def finish() -> None:
                for r, v in places:
                    if r % pack == 0:
                        sums = [cells[v].value for cells in totals[r : r + pack]]
                        to.store(k, self.epilogue, rows[r] // pack, pixels[v], sums)

            def carry() -> None:
                assert partial
                for r, v in places:
                    partial[rows[r], v * lanes] = totals[r][v].value

            k.branch(block == self.blocks - 1 if partial else True, finish, carry)

        with k.loop(self.blocks) as block:
            tile = (matrix * self.blocks + block) * self.tiles
            at = k.cell(as_index(self.starts[tile + first]), "at")
            end = k.let(as_index(self.starts[tile + stop]))
            with k.repeat_while(at.value < end):
                group(block)


def _filler(weights: np.ndarray) -> np.ndarray:
    """Weights that add nothing. A float zero would turn an infinite input into NaN."""
    if weights.dtype.kind != "f":
        return np.zeros_like(weights)
    smallest = np.finfo(np.float32).smallest_subnormal
    return np.copysign(np.maximum(np.abs(weights) * _NEGLIGIBLE, smallest), weights) * (
        weights != 0
    )
