"""Dense convolutions and matrix products with constant weights, on row-major tensors.

Windows are read in place from the padded image, so nothing is unfolded.
"""

import functools
from collections.abc import Mapping

import numpy as np
from tvm import relax, te, tirx, topi

from ....ir.graph import Var
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, ceil_div, estimate, product, unravel, vector_dtype
from ....layers.product import Convolution, MatrixProduct
from ...epilogue import row_major_element
from ...rules import Lowering
from ..arithmetic import Arithmetic, arithmetic_of
from ..epilogue import Epilogue
from ..packing import Constants
from ..site import Site
from ..tiles import dense_tile
from .calls import Body, refusal, row_major
from .tiling import FEW_COLUMNS, MIN_COLUMNS, Tiling, Totals


def lower(layer: Convolution, site: Site) -> Lowering | str:
    arithmetic = arithmetic_of(layer, site.machine)
    if layer.output.channels < MIN_COLUMNS:
        return FEW_COLUMNS
    is_one_row = isinstance(layer, MatrixProduct) and estimate(layer.output.pixels) == 1
    if is_one_row and arithmetic.pack == 2:
        return "one row takes as long as reading its weights, which 16-bit pairs would double"

    def prepare(builder: relax.BlockBuilder) -> relax.Expr:
        if arithmetic.pack == 1 and not any(layer.window.padding):
            return layer.source
        return builder.emit_te(
            lambda data: _stored(data, layer, arithmetic), layer.source, primfunc_name_hint="rows"
        )

    write = functools.partial(_kernel, layer, arithmetic)
    return refusal(layer) or row_major(layer, "dense", write, prepare)


def _stored(data: te.Tensor, layer: Convolution, arithmetic: Arithmetic) -> te.Tensor:
    """The source as the arithmetic stores it, padded, and with channels to fill whole words."""
    if layer.quantized:
        origin, raw = arithmetic.origin(layer.quantized.input_zero_point), data
        data = te.compute(
            raw.shape,
            lambda *at: (raw(*at).astype("int16") - origin).astype(arithmetic.part_dtype),
            name="stored",
        )
    before, after = [0] * data.ndim, [0] * data.ndim
    if any(layer.window.padding):
        before[1], before[2], after[1], after[2] = layer.window.padding
    after[-1] = -layer.input.channels % arithmetic.pack
    fill = tirx.const(arithmetic.stored_zero(layer), arithmetic.part_dtype)
    return topi.nn.pad(data, before, after, fill) if any(before + after) else data


class _Windows:
    """Where an output pixel's window lies in the padded source. It is read in contiguous runs."""

    def __init__(self, layer: Convolution, arithmetic: Arithmetic) -> None:
        self._layer, window = layer, layer.window
        self._words = ceil_div(layer.input.channels, arithmetic.pack)
        joined = window.size[1] if window.dilation[1] == 1 else 1
        self.length, self.runs = joined * self._words, (window.size[0], window.size[1] // joined)
        if layer.covers_input and window.dilation == (1, 1):
            self.length, self.runs = window.taps * self._words, (1, 1)

    def _offset(self, image: Expr, y: Expr, x: Expr) -> Expr:
        source, (top, left, bottom, right) = self._layer.input, self._layer.window.padding
        row = image * (top + source.height + bottom) + y
        return (row * (left + source.width + right) + x) * self._words

    def start(self, pixel: Expr) -> Expr:
        window, out = self._layer.window, self._layer.output
        if window.is_pointwise:
            return pixel * self._words
        image, y, x = unravel(pixel, [out.batch, out.height, out.width])
        return self._offset(image, y * window.strides[0], x * window.strides[1])

    def run_start(self, dy: Expr, dx: Expr) -> Expr:
        dilation = self._layer.window.dilation
        return 0 if self.runs == (1, 1) else self._offset(0, dy * dilation[0], dx * dilation[1])


def _kernel(layer: Convolution, arithmetic: Arithmetic, constants: Constants) -> Body:
    columns, image, windows = layer.output.channels, layer.output, _Windows(layer, arithmetic)
    tiling = Tiling.plan(product([image.batch, image.pixels]), columns, arithmetic)
    lanes, by_tap = tiling.lanes, layer.weights.reshape(columns, layer.window.taps, -1)
    words = arithmetic.words(by_tap).reshape(columns, -1)
    # Each vector of columns is stored by itself, so that a tile of any shape can read the weights.
    # An odd pitch keeps a tile's vectors in different cache sets.
    depth, pitch = words.shape[1], words.shape[1] | 1
    packed = np.zeros((tiling.all_vectors, pitch, lanes), words.dtype)
    for vector, left in enumerate(map(tiling.column, range(tiling.all_vectors))):
        packed[vector, :depth] = words[left : left + lanes].T
    weights = constants.weights.add(packed)
    epilogue = Epilogue(layer, arithmetic, constants, across_channels=True)
    work_per_row = int(words.size * arithmetic.machine.costs.row_product)

    def body(
        k: Kernel, rows: Expr, source: Array, out: Array, tensors: Mapping[Var, Array]
    ) -> None:
        def task(number: Expr) -> None:
            first = k.let(tiling.first_vector(number % tiling.panels))
            lefts = [k.let(tiling.column(first + v)) for v in range(tiling.vectors)]

            def multiply(top: Expr, totals: Totals) -> None:
                starts = [k.let(windows.start(top + r)) for r in range(len(totals))]
                with k.loop(windows.runs[0]) as dy, k.loop(windows.runs[1]) as dx:
                    offset = k.let(windows.run_start(dy, dx))
                    done = k.let((dy * windows.runs[1] + dx) * windows.length)
                    dense_tile(
                        k,
                        totals,
                        windows.length,
                        lambda r, d: arithmetic.word(source, starts[r] + offset + d),
                        lambda d, v: weights.load(((first + v) * pitch + done + d) * lanes, lanes),
                        lambda total, vector, word: arithmetic.mac(total, word, vector),
                    )

            def store(row: Expr, v: int, total: Expr) -> None:
                element = row_major_element(layer, tensors, row, lefts[v], lanes)
                result = epilogue.finish(k, total, lefts[v], element)
                out[row * columns + lefts[v]] = result.astype(vector_dtype(out.dtype, lanes))

            def initial(v: int) -> Expr:
                return epilogue.initial(lefts[v], lanes)

            tiling.each_tile(k, rows, k.let(number // tiling.panels), initial, multiply, store)

        # Reading the weights takes as long as about three more rows.
        k.each(tiling.runs(rows) * tiling.panels, (rows + 3) * work_per_row, task)

    return body
