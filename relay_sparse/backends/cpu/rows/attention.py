"""Attention for a few queries at a time, so that their scores never leave the cache.

A head's keys and values are packed once per thread, as far as some query looks. Keys come in
panels of two vectors, and the panels at either end that the mask removes whole are skipped.
"""

import math
import operator
from collections.abc import Iterator, Sequence

from tvm import relax, tirx

from ....ir.graph import extents_of
from ....kernels.builder import Array, Cell, Kernel
from ....kernels.scalars import (
    Expr,
    ceil_div,
    floor_power_of_two,
    larger,
    smaller,
    splat,
    static,
)
from ....layers.attention import Attention
from ....layers.strides import Run, Strided, offset
from ...rules import Lowering
from ..calls import call_kernel
from ..loops.transcendental import exp_up_to_zero
from ..machine import Machine
from ..site import Site
from ..tiles import dense_tile, each_share, each_vector, fold_lanes, maximum, transposed

_VECTORS = 2  # in a panel
# A key with a mask this low has no weight, if the query's best score is above a tenth of it.
_REMOVED = -1e9


def lower(layer: Attention, site: Site) -> Lowering | str:
    operands = [layer.queries, layer.keys, layer.values, *filter(None, [layer.mask]), layer.out]
    # A kernel has its own copy of each symbolic variable, so every size travels as an extent.
    sizes = [layer.output.batch, layer.output.width, layer.keys.columns.extent]
    sizes += [n for x in operands for run in (*x.batch, *x.rows, x.columns) for n in run]

    def body(k: Kernel, *arguments: Expr) -> None:
        own, arrays = iter(arguments[: len(sizes)]), arguments[len(sizes) :]
        heads, count, length = next(own), next(own), next(own)
        matrices = [_rebuilt(x, array, own) for x, array in zip(operands, arrays, strict=True)]
        block = _block_rows(layer, site.machine)
        blocks = ceil_div(count, block)

        def run(first: Expr, stop: Expr) -> None:
            worker = _Worker(k, layer, site.machine, matrices, count, length)
            with each_share(k, first, stop, larger(blocks, 1)) as (head, share):
                worker.start(head)
                with k.loop(*share) as number:
                    worker.attend(k.let(number * block))

        work = heads * count * length * ceil_div(layer.input.channels + layer.output.channels, 8)
        k.threaded(heads * blocks, work, run)

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        tensors, shape = [x.tensor for x in operands[:-1]], extents_of(layer.result) or []
        return call_kernel(builder, "attention", tensors, shape, "float32", body, *sizes)

    return Lowering(replacements={layer.result: replacement}, reason="it is a part of attention")


def _rebuilt(matrix: Strided, array: Array, sizes: Iterator[Expr]) -> Strided:
    def runs(old: Sequence[Run]) -> list[Run]:
        return [Run(next(sizes), next(sizes)) for _ in old]

    return Strided(array, runs(matrix.batch), runs(matrix.rows), *runs([matrix.columns]))


def _block_rows(layer: Attention, machine: Machine) -> int:
    most, count = machine.registers * 3 // 4 // _VECTORS, static(layer.output.width)
    return ceil_div(count, ceil_div(count, most)) if count else most


class _Worker:
    """One thread's scratch memory, and the steps for a block of queries."""

    def __init__(
        self,
        k: Kernel,
        layer: Attention,
        machine: Machine,
        matrices: Sequence[Strided],
        count: Expr,
        length: Expr,
    ) -> None:
        self.k, self.layer, self.machine, self.count, self.length = k, layer, machine, count, length
        self.matrices = matrices
        self.rows, self.lanes = _block_rows(layer, machine), machine.lanes
        self.depth, self.width = layer.input.channels, layer.output.channels
        self.panel = _VECTORS * self.lanes
        self.panels = ceil_div(length, self.panel)
        # Rows of the mask that are equal are staged once. With no mask, one row marks the end.
        varies = layer.mask and any(static(run.stride) != 0 for run in layer.mask.rows)
        self.mask_rows = self.rows if varies else 1
        room = larger(self.panels, 1)
        self.packed_keys = k.scratch([room, self.depth, self.panel], "float32", "keys")
        self.packed_values = k.scratch([room * self.panel, self.width], "float32", "values")
        self.scores = k.scratch([room, self.rows, self.panel], "float32", "scores")
        self.masks = k.scratch([room, self.mask_rows, self.panel], "float32", "masks")
        self.block = k.scratch([self.rows, self.depth], "float32", "queries")
        self.tops = k.scratch([self.rows, self.lanes], "float32", "tops")
        self.factors = k.scratch([self.rows], "float32", "factors")
        self.packed, self.first, self.stop = (k.cell(0) for _ in range(3))  # in panels

    def start(self, head: Expr) -> None:
        self.starts = [self.k.let(offset(x.batch, head)) for x in self.matrices]
        self.packed.value = 0
        if self.mask_rows == 1:
            self._stage_masks(0)

    def attend(self, top: Expr) -> None:
        k, queries = self.k, self.matrices[0]
        with k.loop(self.rows) as r:
            row = self._row(0, top + r)
            self._copy_row(queries, row, self.depth, self.block, r * self.depth)
        if self.mask_rows > 1:
            self._stage_masks(top)
        is_done = k.cell(0)
        with k.repeat_while(is_done.value == 0):
            self._pack()
            self._score()
            lowest = self._exponentiate()
            is_done.value = 1
            if self.layer.mask:
                # A query with every key masked weighs them all, so none may be skipped.
                is_trimmed = self.stop.value - self.first.value < self.panels
                with k.when(tirx.all(is_trimmed, lowest < _REMOVED / 10)):
                    self.first.value, self.stop.value, is_done.value = 0, self.panels, 0
        self._mix(top)

    def _row(self, matrix: int, row: Expr) -> Expr:
        """Where a query's row starts. Rows past the last repeat it."""
        runs = self.matrices[matrix].rows
        return self.k.let(self.starts[matrix] + offset(runs, smaller(row, self.count - 1)))

    def _copy_row(self, matrix: Strided, start: Expr, count: int, to: Array, at: Expr) -> None:
        if static(matrix.columns.stride) != 1:
            with self.k.loop(count) as column:
                to[at + column] = matrix.tensor[start + column * matrix.columns.stride]
            return

        def vector(column: Expr, lanes: int) -> None:
            to[at + column] = matrix.tensor.load(start + column, lanes)

        each_vector(self.k, self.machine, count, vector)

    def _vector(self, value: float) -> Expr:
        return splat(tirx.const(value, "float32"), self.lanes)

    def _stage_masks(self, top: Expr) -> None:
        """Copy the block's masks, with minus infinity past the last key, and find the panels."""
        k, mask = self.k, self.matrices[3] if self.layer.mask else None
        with k.loop(self.mask_rows) as r:
            row = self._row(3, top + r) if mask else 0
            with k.loop(self.length // self.panel) as panel:
                at = (panel * self.mask_rows + r) * self.panel
                if mask:
                    start = row + panel * self.panel * mask.columns.stride
                    self._copy_row(mask, start, self.panel, self.masks, at)
                else:
                    for v in range(_VECTORS):
                        self.masks[at + v * self.lanes] = self._vector(0)
            with k.loop(self.length // self.panel * self.panel, self.panels * self.panel) as key:
                at = key // self.panel, r, key % self.panel
                self.masks[at] = -math.inf
                with k.when(key < self.length):
                    self.masks[at] = mask.tensor[row + key * mask.columns.stride] if mask else 0
        self.first.value, self.stop.value = 0, self.panels
        if mask:
            self._trim(self.stop, -1)
            self._trim(self.first, 1)

    def _trim(self, end: Cell, step: int) -> None:
        k = self.k
        is_open = k.cell(1)
        with k.repeat_while(tirx.all(is_open.value == 1, self.first.value < self.stop.value)):
            start = k.let((end.value + min(step, 0)) * self.mask_rows * self.panel)
            highest = k.cell(self._vector(-math.inf))
            with k.loop(self.mask_rows * _VECTORS) as v:
                value = k.let(self.masks.load(start + v * self.lanes, self.lanes))
                highest.value = maximum(highest.value, value)
            with k.when(fold_lanes(k, highest.value, maximum) <= _REMOVED):
                end.value += step
            with k.otherwise():
                is_open.value = 0

    def _pack(self) -> None:
        k, (_, keys, values, *_), (_, key_start, value_start, *_) = (
            self.k,
            self.matrices,
            self.starts,
        )
        key_strides = keys.columns.stride, offset(keys.rows, 1)
        value_strides = offset(values.rows, 1), values.columns.stride
        with k.loop(self.packed.value * _VECTORS, self.stop.value * _VECTORS) as number:
            key = k.let(number * self.lanes)
            corner = number // _VECTORS * self.depth * self.panel + number % _VECTORS * self.lanes
            self._copy_keys(
                key,
                self.depth,
                keys.tensor,
                key_start,
                key_strides,
                self.packed_keys,
                corner,
                (1, self.panel),
            )
            self._copy_keys(
                key,
                self.width,
                values.tensor,
                value_start,
                value_strides,
                self.packed_values,
                key * self.width,
                (self.width, 1),
            )
        self.packed.value = larger(self.packed.value, self.stop.value)

    def _copy_keys(
        self,
        key: Expr,
        features: int,
        source: Array,
        start: Expr,
        source_strides: tuple[Expr, Expr],
        to: Array,
        corner: Expr,
        strides: tuple[int, int],
    ) -> None:
        """A vector's worth of keys, zero past the last. Strides are (by key, by feature)."""
        k, side = self.k, min(self.lanes, floor_power_of_two(features))
        along = [axis for axis in (0, 1) if static(source_strides[axis]) == 1]

        def read(i: Expr, j: Expr, lanes: int = 1) -> Expr:
            return source.load(start + (key + i) * source_strides[0] + j * source_strides[1], lanes)

        def by_elements() -> None:
            with k.loop(self.lanes) as i, k.loop(features) as j:
                value = tirx.if_then_else(key + i < self.length, read(i, j), 0.0)
                to[corner + i * strides[0] + j * strides[1]] = value

        def by_squares() -> None:
            def line(axis: int, n: int) -> tuple[Expr, Expr]:
                """The start of the square's nth vector along `axis`."""
                return (i * side, j + n) if axis == 0 else (i * side + n, j)

            written = strides.index(1)
            with k.loop(self.lanes // side) as i, k.loop(ceil_div(features, side)) as number:
                j = k.let(smaller(number * side, features - side))
                vectors = [read(*line(along[0], n), side) for n in range(side)]
                for n, vector in enumerate(
                    vectors if along[0] == written else transposed(k, vectors)
                ):
                    a, b = line(written, n)
                    to[corner + a * strides[0] + b * strides[1]] = vector

        has_tail = static(self.length % self.panel) != 0
        is_whole = key + self.lanes <= self.length if has_tail else True
        k.branch(is_whole if along else False, by_squares, by_elements)

    def _score(self) -> None:
        """scores = scale * queries @ keys + masks, and each row's largest, lane by lane."""
        k, lanes = self.k, self.lanes
        with k.loop(self.rows) as r:
            self.tops[r, 0] = self._vector(-math.inf)
        with k.loop(self.first.value, self.stop.value) as panel:
            totals = [[k.cell(self._vector(0)) for _ in range(_VECTORS)] for _ in range(self.rows)]
            dense_tile(
                k,
                totals,
                self.depth,
                lambda r, d: self.block[r, d],
                lambda d, v: self.packed_keys.load((panel, d, v * lanes), lanes),
            )
            for r, cells in enumerate(totals):
                top = self.tops.load((r, 0), lanes)
                for v, cell in enumerate(cells):
                    mask = self.masks.load((panel, r % self.mask_rows, v * lanes), lanes)
                    cell.value = cell.value * self.layer.scale + mask
                    self.scores[panel, r, v * lanes] = cell.value
                    top = tirx.Max(cell.value, top)
                self.tops[r, 0] = top

    def _exponentiate(self) -> Expr:
        """Turn the scores into weights that are not yet normalised. Gives the lowest row's top."""
        k, lanes = self.k, self.lanes
        lowest = k.cell(tirx.const(math.inf, "float32"))
        # Each fold has a loop of its own, so that one row's need not wait for another's.
        with k.loop(self.rows) as r:
            self.factors[r] = fold_lanes(k, self.tops.load((r, 0), lanes), tirx.Max)
            lowest.value = tirx.Min(self.factors[r], lowest.value)
            self.tops[r, 0] = self._vector(0)
        with k.loop(self.first.value, self.stop.value) as panel, k.loop(self.rows) as r:
            total = self.tops.load((r, 0), lanes)
            for at in ((panel, r, v * lanes) for v in range(_VECTORS)):
                below = self.scores.load(at, lanes) - splat(self.factors[r], lanes)
                (weight,) = k.hold([exp_up_to_zero(k, below)])
                self.scores[at], total = weight, total + weight
            self.tops[r, 0] = total
        with k.loop(self.rows) as r:
            self.factors[r] = 1 / fold_lanes(k, self.tops.load((r, 0), lanes), operator.add)
        return lowest.value

    def _mix(self, top: Expr) -> None:
        """The weighted sums of the values."""
        k, out = self.k, self.matrices[-1].tensor
        lanes = min(self.lanes, floor_power_of_two(self.width))
        vectors = min(_VECTORS, ceil_div(self.width, lanes))
        zero = splat(tirx.const(0, "float32"), lanes)
        with k.loop(ceil_div(self.width, vectors * lanes)) as number:
            lefts = [
                k.let(smaller((number * vectors + v) * lanes, self.width - lanes))
                for v in range(vectors)
            ]
            totals = [[k.cell(zero) for _ in lefts] for _ in range(self.rows)]
            with k.loop(self.first.value, self.stop.value) as panel:
                dense_tile(
                    k,
                    totals,
                    self.panel,
                    lambda r, d: self.scores[panel, r, d],
                    lambda d, v: self.packed_values.load((panel * self.panel + d, lefts[v]), lanes),
                )
            for r, cells in enumerate(totals):
                row, factor = self._row(-1, top + r), k.let(splat(self.factors[r], lanes))
                for left, cell in zip(lefts, cells, strict=True):
                    out[row + left] = cell.value * factor
