"""Dense convolutions and matrix products with constant weights, on row-major tensors.

Windows are read in place from the padded image, so nothing is unfolded.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
from tvm import tirx

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.fixed_point import convert
from ....kernels.scalars import Expr, product
from ....layers.product import Convolution, MatrixProduct
from ...rules import Lowering
from ..arithmetic import Arithmetic, arithmetic_of
from ..packing import Constants
from ..site import Site
from ..tiles import dense_tile
from .calls import refusal, row_major
from .results import Results
from .source import Windows, stored_source
from .tiling import FEW_COLUMNS, MIN_COLUMNS, Tiling, Totals
from .weights import PackedWeights, is_one_row


def lower(layer: Convolution, site: Site) -> Lowering | str:
    arithmetic = arithmetic_of(layer, site.machine)
    if layer.output.channels < MIN_COLUMNS:
        return FEW_COLUMNS
    is_centred = layer.quantized and not layer.quantized.is_int8
    if isinstance(layer, MatrixProduct) and is_one_row(layer) and is_centred:
        return "one row takes as long as reading its weights, which 16 bits would double"
    blocks = layer.dynamic.blocks if layer.dynamic else 1
    if blocks > 1 and layer.input.channels // blocks % arithmetic.pack:
        return "a block of its weights is not whole words"
    return refusal(layer) or row_major(
        layer,
        "dense",
        lambda constants: _Product(layer, arithmetic, constants).body,
        functools.partial(stored_source, layer, arithmetic, site),
    )


class _Product:
    def __init__(self, layer: Convolution, arithmetic: Arithmetic, constants: Constants) -> None:
        self.layer, self.arithmetic, self.windows = layer, arithmetic, Windows(layer, arithmetic)
        image, depth = layer.output, self.windows.length * math.prod(self.windows.runs)
        self.tiling = Tiling.plan(
            product([image.batch, image.pixels]), image.channels, depth, arithmetic
        )
        self.blocks = layer.dynamic.blocks if layer.dynamic else 1
        self.block = self.windows.length // self.blocks  # in words
        self.weights = PackedWeights(layer, arithmetic, self.tiling, constants, self.block)
        self.is_streamed = 4 * self.weights.size > arithmetic.machine.l1_bytes
        self.results = Results(layer, arithmetic, constants)
        if layer.dynamic and self.blocks > 1:
            lefts = np.array([*map(self.tiling.column, range(self.tiling.all_vectors))])
            scales = layer.dynamic.scales[lefts[:, None] + np.arange(self.tiling.lanes)]
            excess = 2**self.weights.excess_bits
            self.block_scales = constants.weights.add(scales.transpose(0, 2, 1) / excess)

    def body(
        self, k: Kernel, rows: Expr, tensors: Mapping[Var, Array], out: Array, *sources: Array
    ) -> None:
        tiling, store = self.tiling, self.results.store(k, tensors, out, sources)
        zero = self.arithmetic.zero(tiling.lanes)
        zero, excess = (
            (convert(zero, "float32"), 0) if self.blocks > 1 else (zero, self.weights.excess_bits)
        )

        def task(number: Expr) -> None:
            first = k.let(tiling.first_vector(number % tiling.panels))
            lefts = [k.let(tiling.column(first + v)) for v in range(tiling.vectors)]
            tiling.each_tile(
                k,
                rows,
                k.let(number // tiling.panels),
                zero,
                functools.partial(self._multiply, k, sources[0], first),
                lambda row, v, total: store(row, lefts[v], total >> excess if excess else total),
            )

        # Reading the weights takes as long as about three more rows.
        work = (rows + 3) * int(self.weights.size * self.arithmetic.machine.costs.row_product)
        k.each(tiling.runs(rows) * tiling.panels, work, task)

    def _multiply(self, k: Kernel, source: Array, first: Expr, top: Expr, totals: Totals) -> None:
        """Rows from `top` on, times the vectors of columns from `first` on."""
        windows, weights, lanes = self.windows, self.weights, self.tiling.lanes
        starts = [k.let(windows.start(top + r)) for r in range(len(totals))]

        # While a panel's first tiles run, they fetch a vector of the next panel each.
        turn, vectors = top // self.tiling.rows % self.tiling.run_tiles, self.tiling.vectors
        ahead = k.let(first + tirx.if_then_else(turn < vectors, vectors + turn, 0))

        def load(word: Expr, v: int, field: int) -> Expr:
            if v == field == 0 and self.tiling.run_tiles > 1 and self.is_streamed:
                weights.prefetch(ahead, word)
            return weights.load(first + v, word, field)

        def add_words(sums: Totals, offset: Expr, done: Expr) -> None:
            """One block, which starts at `offset` in a window and `done` words into the depth."""
            share = weights.group // weights.fields
            with k.loop(self.block // weights.group) as group:
                at = k.let(offset + group * weights.group)
                stored = k.let(done // weights.fields + group * share)
                for field in range(weights.fields):
                    dense_tile(
                        k,
                        sums,
                        share,
                        lambda r, d, field=field: self.arithmetic.word(  # type: ignore[misc]
                            source, starts[r] + at + field * share + d
                        ),
                        lambda d, v, field=field: load(stored + d, v, field),  # type: ignore[misc]
                        lambda total, vector, word: self.arithmetic.mac(total, word, vector),
                    )

        if self.blocks == 1:
            with k.loop(windows.runs[0]) as dy, k.loop(windows.runs[1]) as dx:
                done = (dy * windows.runs[1] + dx) * windows.length
                add_words(totals, windows.run_start(dy, dx), done)
            return
        with k.loop(self.blocks) as block:
            sums = [[k.cell(self.arithmetic.zero(lanes)) for _ in row] for row in totals]
            add_words(sums, block * self.block, block * self.block)
            for v in range(self.tiling.vectors):
                position = ((first + v) * self.blocks + block) * lanes
                scale = k.let(self.block_scales.load(position, lanes))
                for row, own in zip(totals, sums, strict=True):
                    row[v].value += convert(own[v].value, "float32") * scale
