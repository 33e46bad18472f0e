"""Dense convolutions three rows tall, by Winograd's F(4, 3) down the columns.

Four output rows come from six products, where unfolding needs twelve. Vectors still run along rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, ceil_div, round_up, smaller
from ....layers.kinds import Image, Layer
from ..arithmetic import FLOATS
from ..constants import Constants
from ..epilogue import Epilogue
from ..isa import current_isa
from .layout import Destination, Planes, View, pitch_for, window_lanes
from .plan import Body, Tensors, each_share, work_of
from .pointwise import DensePointwise
from .window import Reader

_ROWS, _POINTS = 4, 6
# The filter's three rows at the points 0, 1, -1, 2, -2 and infinity.
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_MIN_CHANNELS = 8  # with fewer, the transforms cost more than they save


def suits(layer: Layer) -> bool:
    window, out = layer.window, layer.output
    return (
        layer.quantization is None
        and (window.size[0], window.strides, window.dilation[0]) == (3, (1, 1), 1)
        and min(layer.input.channels, out.channels) >= _MIN_CHANNELS
        and ceil_div(out.height, _ROWS) * out.width >= current_isa().lanes * 3 // 4
    )


def _spread(d: Sequence[Expr]) -> list[Expr]:
    even, odd = d[2] * -4.0 + d[4], d[1] * -4.0 + d[3]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    return [
        d[0] * 4.0 + (d[2] * -5.0 + d[4]),
        even + odd,
        even - odd,
        far_odd * 2.0 + far_even,
        far_odd * -2.0 + far_even,
        d[1] * 4.0 + (d[3] * -5.0 + d[5]),
    ]


def _gather(m: Sequence[Expr]) -> list[Expr]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        far_odd * 2.0 + odd,
        far_even * 4.0 + even,
        far_odd * 8.0 + (odd + m[5]),
    ]


def _groups_per_band(layer: Layer, depth: int) -> int:
    """A group is four output rows."""
    isa, width, total = current_isa(), layer.output.width, ceil_div(layer.output.height, _ROWS)
    if width < window_lanes(width):
        return total  # Such rows are stored past their end, into another band.

    def cost(groups: int) -> float:
        pixels = groups * width
        computed = ceil_div(total, groups) * round_up(pixels, isa.lanes) / (total * width)
        held = 4 * _POINTS * (depth + layer.output.channels) * pixels / isa.l2_bytes
        return computed * (1 + isa.lanes / pixels + 0.2 * held)

    return min(range(1, total + 1), key=cost)


def winograd_kernel(layer: Layer, constants: Constants) -> Body:
    image, channels, wide = layer.output, layer.input.channels, layer.window.size[1]
    depth, width = channels * wide, image.width
    groups = _groups_per_band(layer, depth)
    bands = ceil_div(image.height, groups * _ROWS)
    covered = replace(layer, output=replace(image, height=bands * groups * _ROWS))
    reader, epilogue = Reader(covered, constants, natural_order=True), Epilogue(layer, constants)
    filters = layer.weights.reshape(image.channels, 3, wide, channels)
    weights = np.einsum("py,oyxc->pocx", _FILTER, filters).reshape(_POINTS, image.channels, depth)
    product = DensePointwise(
        replace(layer, bias=None, steps=()), constants, groups * width, list(weights)
    )
    pitch = pitch_for(groups * width + reader.lanes)

    def scratch(k: Kernel, planes: int) -> View:
        """One image for each point."""
        layout = Planes(Image(_POINTS, groups, width, planes), FLOATS, pitch)
        return View(k.scratch([layout.size], "float32", "points"), layout)

    def spread(k: Kernel, source: View, top: Expr, points: View) -> None:
        with k.loop(channels) as plane, k.loop(groups) as group:
            first = top + group * _ROWS
            rows = [[*map(k.let, reader.row(first + y, True))] for y in range(_POINTS)]
            with k.loop(reader.column_tiles) as tile:
                left = reader.left(k, tile)
                for dx in range(wide):
                    mask, values = reader.column_mask(k, tile, dx), []
                    for row, row_mask in rows:
                        (vector,) = reader.taps(k, source, plane, row, left, [dx])
                        values.append(reader.masked(vector, [mask, row_mask]))
                    for point, value in enumerate(_spread(k.hold(values))):
                        points.of_image(point).store(plane * wide + dx, group * width + left, value)

    def gather(k: Kernel, sums: View, top: Expr, to: Destination, plane: Expr) -> None:
        with k.loop(groups) as group, k.loop(reader.column_tiles) as tile:
            left = reader.left(k, tile)
            at = (plane, group * width + left, reader.lanes)
            terms = [sums.of_image(point).load(*at) for point in range(_POINTS)]
            terms[1] += epilogue.initial(plane, reader.lanes)  # It counts once in every row.
            for y, total in enumerate(k.hold(_gather(k.hold(terms)))):
                row = top + group * _ROWS + y
                with k.when(row < image.height if covered.output != image else True):
                    to.store(k, epilogue, plane, row * width + left, [total])

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        def run(first: Expr, stop: Expr) -> None:
            points, sums = scratch(k, depth), scratch(k, image.channels)
            with each_share(k, first, stop, product.tiles) as (task, share):
                number, top = k.let(task // bands), k.let(task % bands * groups * _ROWS)
                spread(k, source.of_image(number), top, points)
                with k.loop(_POINTS) as point, k.loop(product.strips) as strip:
                    to = Destination(sums.of_image(point), 0, {})
                    product.cover(
                        k,
                        strip,
                        product.vectors * product.lanes,
                        lambda at: product.strip(k, points.of_image(point), to, at, *share, point),
                    )
                planes = [smaller(tile * product.tile_planes, image.channels) for tile in share]
                with k.loop(*planes) as plane:
                    gather(k, sums, top, Destination(out.of_image(number), number, tensors), plane)

        k.threaded(source.batch * bands * product.tiles, work_of(source.batch, layer), run)

    return body
