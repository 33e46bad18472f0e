"""Pruned convolutions and products on row-major tensors, with zeros at any places.

A strip of pixels is transposed to a line of values per input channel. In 8 or 16 bits, any four
or two nonzeros of an output channel then share one multiply, once their lines are interleaved:

    a0 a1 a2 ..   b0 b1 b2 ..   c0 c1 c2 ..   d0 d1 d2 ..   ->   a0 b0 c0 d0 | a1 b1 c1 d1 | ..
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
from tvm import relax, tirx

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    estimate,
    lanes_of,
    round_up,
    shuffle,
    smaller,
    splat,
    vector_dtype,
)
from ....layers.product import Convolution
from ...rules import Lowering
from ..arithmetic import Arithmetic, arithmetic_of
from ..packing import Constants, coarse
from ..site import Site
from ..sparsity import strips_win
from ..tiles import each_share, each_vector, transposed
from .calls import Body, refusal, row_major
from .results import Results, Store
from .source import Windows, padded_image, stored_source

_CHUNK = 256  # output channels whose sums are kept at a time
_LANE_WORDS = 4  # Shuffles are cheapest within 128 bits.


def lower(layer: Convolution, site: Site) -> Lowering | str:
    arithmetic = arithmetic_of(layer, site.machine)
    if estimate(layer.output.batch, layer.output.pixels) == 1:
        return "one row fills no strip"
    wins, reason = strips_win(layer, site)
    if not wins:
        return reason
    if Windows(layer, arithmetic).length < _LANE_WORDS or (
        layer.dynamic and layer.dynamic.blocks > 1
    ):
        return "zeros cannot be skipped: it has too few channels, or scales per block"

    def write(constants: Constants) -> Body:
        return kernel.plan(constants).body

    def prepare(builder: relax.BlockBuilder) -> list[relax.Expr]:
        return [relax.const(kernel.offsets), *stored_source(layer, arithmetic, site, builder)]

    kernel = _Strips(layer, arithmetic)
    lowering = row_major(layer, "sparse_strips", write, prepare)
    return refusal(layer) or replace(lowering, is_sparse=True, reason=reason)


def _unpacked(pair: Sequence[Expr], dtype: str) -> list[Expr]:
    """Within each 128 bits, the low and the high halves of two vectors, interleaved as `dtype`."""
    a, b = pair
    count, per_lane = lanes_of(a) * 4 // np.dtype(dtype).itemsize, 16 // np.dtype(dtype).itemsize
    sides = [tirx.reinterpret(vector_dtype(dtype, count), x) for x in (a, b)]
    halves = np.arange(2 * count).reshape(2, -1, 2, per_lane // 2).transpose(2, 1, 3, 0)
    return [tirx.reinterpret(a.ty, shuffle(sides, half.ravel().tolist())) for half in halves]


class _Strips:
    """The weights are cut by chunks of output channels, and by blocks of lines that fit the L1
    cache. In a block, channels with about equally many nonzeros advance together as a group."""

    def __init__(self, layer: Convolution, arithmetic: Arithmetic) -> None:
        self.layer, self.arithmetic, self.windows = layer, arithmetic, Windows(layer, arithmetic)
        machine, pack, channels = arithmetic.machine, arithmetic.pack, layer.output.channels
        self.lanes = machine.lanes
        self.vectors, self.group = machine.strip_tiles[pack]  # in a line, and in channels
        self.line = self.vectors * self.lanes  # in words
        self.pixels = self.line * pack
        self.depth = layer.window.taps * padded_image(layer, arithmetic).channels
        self.blocks = ceil_div(self.depth * self.line * 4, machine.l1_bytes)
        self.block = ceil_div(self.depth, self.blocks)
        self.chunks = ceil_div(channels, _CHUNK)
        self.chunk = min(round_up(ceil_div(channels, self.chunks), self.lanes), channels)
        self.groups = ceil_div(self.chunk, self.group)

    def _first_channel(self, chunk: Expr) -> Expr:
        """The last chunk overlaps the one before it."""
        return smaller(chunk * self.chunk, self.layer.output.channels - self.chunk)

    def plan(self, constants: Constants) -> "_Strips":
        weights = self.layer.weights
        if not self.layer.is_stored_sparse:
            by_tap = weights.reshape(len(weights), self.layer.window.taps, -1)
            weights = self.arithmetic.padded(by_tap, -1).reshape(len(weights), -1)
        matrix = scipy.sparse.csr_array(weights)
        parts = [
            self._part(matrix[first : first + self.chunk, start : start + self.block], start)
            for first in map(self._first_channel, range(self.chunks))
            for start in range(0, self.blocks * self.block, self.block)
        ]
        members, steps, offsets, values = map(np.concatenate, zip(*parts, strict=True))
        self.members = constants.weights.add(members)
        self.starts = constants.weights.add(np.cumsum([0, *steps]))
        self.values = constants.weights.add(self.arithmetic.words(values), is_ragged=True)
        self.offsets = np.resize(offsets.astype(np.uint16), coarse(offsets.size + 1))
        self.results = Results(self.layer, self.arithmetic, constants)
        self.work = (
            int(coarse(values.size) * self.arithmetic.machine.costs.row_product) + self.depth
        )
        return self

    def _part(self, matrix: scipy.sparse.csr_array, start: int) -> tuple[np.ndarray, ...]:
        """Each group's channels and number of steps; each step's lines and weights, by channel.

        A short channel is filled up with zero weights on a line of zeros after the block.
        """
        pack, lengths = self.arithmetic.pack, np.diff(matrix.indptr)
        order = np.argsort(lengths, kind="stable")
        members = np.pad(order, (0, -len(order) % self.group), "edge").reshape(-1, self.group)
        steps = ceil_div(lengths[members].max(axis=1), pack)
        owner = np.repeat(np.arange(len(members)), steps)
        step = np.arange(len(owner)) - (np.cumsum(steps) - steps)[owner]
        within = step[:, None, None] * pack + np.arange(pack)
        channels = members[owner][..., None]
        entry = np.where(within < lengths[channels], matrix.indptr[channels] + within, matrix.nnz)
        lines = np.append(matrix.indices, self.block)[entry]
        return (
            members,
            steps,
            lines * self.line,
            np.append(matrix.data, matrix.dtype.type(0))[entry],
        )

    def body(
        self,
        k: Kernel,
        rows: Expr,
        tensors: Mapping[Var, Array],
        out: Array,
        offsets: Array,
        *sources: Array,
    ) -> None:
        store, dtype = self.results.store(k, tensors, out, sources), self.arithmetic.dtype

        def run(first: Expr, stop: Expr) -> None:
            lines = k.scratch([self.blocks, self.block + 1, self.line], dtype, "lines")
            sums = k.scratch([round_up(self.chunk, self.lanes), self.pixels], dtype, "sums")
            with k.loop(self.blocks) as block, k.loop(self.vectors) as v:
                lines[block, self.block, v * self.lanes] = self.arithmetic.zero(self.lanes)
            with each_share(k, first, stop, self.chunks) as (strip, share):
                top = k.let(strip * self.pixels)
                self._transpose_in(k, sources[0], top, rows, lines)
                with k.loop(*share) as chunk:
                    with k.loop(self.blocks) as block:
                        self._multiply(k, offsets, lines, chunk, block, sums)
                    self._transpose_out(k, sums, top, rows, self._first_channel(chunk), store)

        k.threaded(ceil_div(rows, self.pixels) * self.chunks, rows * self.work, run)

    def _transpose_in(self, k: Kernel, source: Array, top: Expr, rows: Expr, lines: Array) -> None:
        """Pixels go to the places from which interleaving puts them in order again."""
        arithmetic, windows, pack = self.arithmetic, self.windows, self.arithmetic.pack
        side, quarters = _LANE_WORDS * pack, self.lanes // _LANE_WORDS
        starts = k.scratch([self.pixels], "int64", "starts")
        with k.loop(self.pixels) as pixel:
            starts[pixel] = windows.start(k.let(smaller(top + pixel, rows - 1)))

        def gathered(v: Expr, place: int, word: Expr) -> Expr:
            first = (v * pack + place // _LANE_WORDS) * self.lanes + place % _LANE_WORDS
            pieces = [
                arithmetic.word(source, starts[first + quarter * _LANE_WORDS] + word, _LANE_WORDS)
                for quarter in range(quarters)
            ]
            return shuffle(pieces, range(self.lanes))

        with (
            k.loop(self.vectors) as v,
            k.loop(windows.runs[0]) as dy,
            k.loop(windows.runs[1]) as dx,
            k.loop(ceil_div(windows.length, _LANE_WORDS)) as number,
        ):
            word = k.let(smaller(number * _LANE_WORDS, windows.length - _LANE_WORDS))
            at = k.let(windows.run_start(dy, dx) + word)
            square = k.hold([gathered(v, place, at) for place in range(side)])
            for _ in range(side.bit_length() - 1):
                pairs = zip(square[: side // 2], square[side // 2 :], strict=True)
                square = k.hold(
                    [x for pair in pairs for x in _unpacked(pair, arithmetic.part_dtype)]
                )
            first = k.let(((dy * windows.runs[1] + dx) * windows.length + word) * pack)
            for n, vector in enumerate(square):
                # Each block is followed by its line of zeros.
                skipped = (first + n) // self.block if self.blocks > 1 else 0
                lines[(first + n + skipped) * self.line + v * self.lanes] = vector

    def _interleaved(self, k: Kernel, vectors: Sequence[Expr]) -> Sequence[Expr]:
        """From `pack` lines of a vector each, `pack` vectors with a word per pixel."""
        if len(vectors) == 1:
            return vectors
        pairs = [
            k.hold(_unpacked(vectors[n : n + 2], self.arithmetic.part_dtype))
            for n in range(0, len(vectors), 2)
        ]
        if len(pairs) == 1:
            return pairs[0]
        return k.hold(
            [x for halves in zip(*pairs, strict=True) for x in _unpacked(halves, "int16")]
        )

    def _multiply(
        self, k: Kernel, offsets: Array, lines: Array, chunk: Expr, block: Expr, sums: Array
    ) -> None:
        arithmetic, pack, lanes = self.arithmetic, self.arithmetic.pack, self.lanes
        base = k.let(block * (self.block + 1) * self.line)
        with k.loop(self.groups) as number:
            group = k.let((chunk * self.blocks + block) * self.groups + number)
            members = [
                k.let(as_index(self.members[group * self.group + g])) for g in range(self.group)
            ]
            places = list(itertools.product(range(self.group), range(self.vectors * pack)))
            totals = {place: k.cell(arithmetic.zero(lanes)) for place in places}
            if self.blocks > 1:
                with k.when(block > 0):
                    for g, v in places:
                        totals[g, v].value = sums.load((members[g], v * lanes), lanes)
            with k.loop(*(as_index(self.starts[group + end]) for end in (0, 1))) as step:
                for g in range(self.group):
                    word = step * self.group + g
                    weight = k.let(splat(self.values[word], lanes))
                    starts = [k.let(base + as_index(offsets[word * pack + n])) for n in range(pack)]
                    for v in range(self.vectors):
                        loaded = k.hold([lines.load(start + v * lanes, lanes) for start in starts])
                        for n, vector in enumerate(self._interleaved(k, loaded)):
                            total = totals[g, v * pack + n]
                            total.value = arithmetic.mac(total.value, vector, weight)
            for g, v in places:
                sums[members[g], v * lanes] = totals[g, v].value

    def _transpose_out(
        self, k: Kernel, sums: Array, top: Expr, rows: Expr, first: Expr, store: Store
    ) -> None:
        lanes, machine = self.lanes, self.arithmetic.machine
        turned = k.scratch([lanes, sums.shape[0]], sums.dtype, "turned")
        with k.loop(ceil_div(smaller(rows - top, self.pixels), lanes)) as v:
            with k.loop(sums.shape[0] // lanes) as number:
                square = [sums.load((number * lanes + n, v * lanes), lanes) for n in range(lanes)]
                for n, vector in enumerate(transposed(k, square)):
                    turned[n, number * lanes] = vector
            with k.loop(smaller(rows - top - v * lanes, lanes)) as n:
                row = k.let(top + v * lanes + n)
                each_vector(
                    k,
                    machine,
                    self.chunk,
                    lambda at, count: store(row, first + at, turned.load((n, at), count)),
                )
