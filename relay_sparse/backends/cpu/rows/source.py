"""A layer's input as row-major kernels read it: padded, and in the arithmetic's type."""

import functools
import operator
from collections.abc import Callable

from tvm import relax, te, tirx, topi

from ....kernels import qnn
from ....kernels.builder import Array, Kernel
from ....kernels.fixed_point import convert
from ....kernels.scalars import (
    Expr,
    ceil_div,
    floor_power_of_two,
    lanes_of,
    round_up,
    smaller,
    splat,
    static,
    unravel,
)
from ....layers.layer import Image, Windowed
from ....layers.product import MatrixProduct
from ..arithmetic import Arithmetic
from ..calls import call_with_outputs
from ..site import Site
from ..tiles import each_share, each_vector, fold_lanes

# An image is scanned and quantised in pieces of about this many floats, which threads share.
_PIECE = 1 << 13


def padded_image(layer: Windowed, arithmetic: Arithmetic) -> Image:
    image, (top, left, bottom, right) = layer.input, layer.window.padding
    channels = round_up(image.channels, arithmetic.pack)
    return Image(image.batch, top + image.height + bottom, left + image.width + right, channels)


class Windows:
    """Where an output pixel's window lies in the padded source. It is read in contiguous runs.

    All positions and lengths are in words.
    """

    def __init__(self, layer: Windowed, arithmetic: Arithmetic) -> None:
        self._layer, self._image, window = layer, padded_image(layer, arithmetic), layer.window
        self._words = self._image.channels // arithmetic.pack
        joined = window.size[1] if window.dilation[1] == 1 else 1
        self.length, self.runs = joined * self._words, (window.size[0], window.size[1] // joined)

    def _offset(self, image: Expr, y: Expr, x: Expr) -> Expr:
        return ((image * self._image.height + y) * self._image.width + x) * self._words

    def start(self, pixel: Expr) -> Expr:
        window, out = self._layer.window, self._layer.output
        if window.is_pointwise:
            return pixel * self._words
        image, y, x = unravel(pixel, [out.batch, out.height, out.width])
        return self._offset(image, y * window.strides[0], x * window.strides[1])

    def run_start(self, dy: Expr, dx: Expr) -> Expr:
        dilation = self._layer.window.dilation
        return 0 if self.runs == (1, 1) else self._offset(0, dy * dilation[0], dx * dilation[1])


def stored_source(
    layer: Windowed, arithmetic: Arithmetic, site: Site, builder: relax.BlockBuilder
) -> list[relax.Expr]:
    """The `padded_image`, and if it is quantised now, a (scale, stored zero) per row or image."""
    if layer.dynamic:
        # Attention's three products each have a reshape of their own, but read the same rows.
        source = site.graph.unreshaped(layer.source)
        # Given the source, these settle the batch of an image and the rows of a matrix too.
        size = layer.input.height, static(layer.input.width), layer.input.channels
        key = source, layer.name, size, layer.window.padding, layer.dynamic.scheme
        if key not in site.shared:
            site.shared[key] = _quantized(builder, source, layer, arithmetic)
        return site.shared[key]
    if arithmetic.pack == 1 and not any(layer.window.padding):
        return [layer.source]
    return [
        builder.emit_te(
            lambda data: _padded(data, layer, arithmetic), layer.source, primfunc_name_hint="rows"
        )
    ]


def _padded(data: te.Tensor, layer: Windowed, arithmetic: Arithmetic) -> te.Tensor:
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


def _quantized(
    builder: relax.BlockBuilder, source: relax.Expr, layer: Windowed, arithmetic: Arithmetic
) -> list[relax.Expr]:
    quantizer, padded = _Quantizer(layer, arithmetic), padded_image(layer, arithmetic)
    if isinstance(layer, MatrixProduct):
        count, size, body = padded.width, padded.channels, quantizer.rows
    else:
        count, size, body = padded.batch, padded.pixels * padded.channels, quantizer.images
    outputs = [([count, size], arithmetic.part_dtype), ([count, 2], "float32")]
    both = builder.emit(call_with_outputs(builder, "quantize", [source], outputs, body, count))
    return [builder.emit(relax.TupleGetItem(both, number)) for number in (0, 1)]


class _Quantizer:
    def __init__(self, layer: Windowed, arithmetic: Arithmetic) -> None:
        assert layer.dynamic
        self._layer, self._arithmetic, self._scheme = layer, arithmetic, layer.dynamic.scheme
        self._machine, self._padded = arithmetic.machine, padded_image(layer, arithmetic)

    def rows(self, k: Kernel, count: Expr, data: Array, out: Array, ranges: Array) -> None:
        depth = self._layer.input.channels

        def row(number: Expr) -> None:
            ends = self._ends(k, lambda at, lanes: data.load(number * depth + at, lanes), depth)
            stored = self._converter(k, ends, ranges, number)
            self._pixels(k, stored, data, number * depth, out, number * self._padded.channels, 1)

        k.each(count, count * depth * 2, row)

    def images(self, k: Kernel, count: Expr, data: Array, out: Array, ranges: Array) -> None:
        image, padded = self._layer.input, self._padded
        size, (top, left, _, right) = image.pixels * image.channels, self._layer.window.padding
        piece = min(_PIECE, size)
        pieces = ceil_div(size, piece)
        partial = k.scratch([count, pieces, 2], "float32", "ends")

        def scan(task: Expr) -> None:
            start = k.let(task // pieces * size + smaller(task % pieces * piece, size - piece))
            ends = self._ends(k, lambda at, lanes: data.load(start + at, lanes), piece)
            partial[2 * task], partial[2 * task + 1] = ends

        k.each(count * pieces, count * size, scan)
        spans = ceil_div(image.width * image.channels, _PIECE)
        span = ceil_div(image.width, spans)  # pixels of a row
        per_image = padded.height * spans

        def write(number: Expr, stored: Callable[[Expr], Expr], task: Expr) -> None:
            y, x = k.let(task // spans), k.let(smaller(task % spans * span, image.width - span))
            row = k.let((number * padded.height + y) * padded.width * padded.channels)

            def zeros(first: Expr, pixels: int) -> None:
                def vector(at: Expr, lanes: int) -> None:
                    out[row + first * padded.channels + at] = splat(zero, lanes)

                if pixels:
                    each_vector(k, self._machine, pixels * padded.channels, vector)

            zero = k.let(stored(tirx.const(0, "float32")))
            with k.when(x == 0):
                zeros(0, left)
                zeros(left + image.width, right)
            with k.when(tirx.all(y >= top, y < top + image.height)):
                start = k.let(number * size + ((y - top) * image.width + x) * image.channels)
                self._pixels(k, stored, data, start, out, row + (left + x) * padded.channels, span)
            with k.otherwise():
                zeros(left + x, span)

        def run(first: Expr, stop: Expr) -> None:
            with each_share(k, first, stop, per_image) as (number, share):
                ends = self._ends(
                    k, lambda at, lanes: partial.load(2 * pieces * number + at, lanes), 2 * pieces
                )
                stored = self._converter(k, ends, ranges, number)
                with k.loop(*share) as task:
                    write(number, stored, task)

        k.threaded(count * per_image, count * size * 2, run)

    def _ends(self, k: Kernel, load: Callable[[Expr, int], Expr], count: int) -> list[Expr]:
        """The least and the greatest of `count` floats, or NaN twice if there is one among them."""
        lanes = min(self._machine.lanes, floor_power_of_two(count))
        chains = 4 if count >= 8 * lanes else 1  # Each waits for its last result.
        # Unlike the other two, the sum keeps a NaN.
        folds = (tirx.Min, tirx.Max, operator.add)
        zero = splat(tirx.const(0, "float32"), lanes)  # Every scheme's range includes zero.
        cells = [[k.cell(zero) for _ in range(chains)] for _ in folds]
        with k.loop(ceil_div(count, chains * lanes)) as number:
            first = k.let(smaller(number * chains * lanes, count - chains * lanes))
            for chain in range(chains):
                value = k.let(load(first + chain * lanes, lanes))
                for fold, row in zip(folds, cells, strict=True):
                    row[chain].value = fold(row[chain].value, value)
        low, high, total = k.hold(
            [
                fold_lanes(k, functools.reduce(fold, (cell.value for cell in row)), fold)
                for fold, row in zip(folds, cells, strict=True)
            ]
        )
        return k.hold([tirx.Select(tirx.isnan(total), total, end) for end in (low, high)])

    def _converter(
        self, k: Kernel, ends: list[Expr], ranges: Array, number: Expr
    ) -> Callable[[Expr], Expr]:
        """Record the range. The result takes floats to what the arithmetic stores."""
        multiplier, scale, zero_point = k.hold(qnn.dynamic_range(ends[0], ends[1], self._scheme))
        origin = self._arithmetic.origin(zero_point)
        ranges[2 * number] = scale
        ranges[2 * number + 1] = convert(zero_point - origin, "float32")

        def stored(value: Expr) -> Expr:
            factor, zero = (splat(x, lanes_of(value)) for x in (multiplier, zero_point))
            byte = qnn.quantize_dynamic(value, factor, zero, self._scheme)
            return convert(convert(byte, "int32") - origin, self._arithmetic.part_dtype)

        return stored

    def _pixels(
        self,
        k: Kernel,
        stored: Callable[[Expr], Expr],
        data: Array,
        source: Expr,
        out: Array,
        target: Expr,
        pixels: int,
    ) -> None:
        """The channels that fill a word's end are left as they are: their weights are zero."""
        channels, pitch = self._layer.input.channels, self._padded.channels
        runs, length = (1, pixels * channels) if channels == pitch else (pixels, channels)
        with k.loop(runs) as pixel:

            def vector(at: Expr, lanes: int) -> None:
                value = k.let(data.load(source + pixel * channels + at, lanes))
                out[target + pixel * pitch + at] = stored(value)

            each_vector(k, self._machine, length, vector)
