"""Channel-major kernels without weights: elementwise steps, resize, depth to space and the mean."""

from collections.abc import Callable

import numpy as np
from tvm import te

from ....kernels import reducers
from ....kernels.builder import Kernel
from ....kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    floor_power_of_two,
    shuffle,
    smaller,
    splat,
)
from ....layers.kinds import Layer
from ..constants import Constants
from ..epilogue import Epilogue
from ..isa import current_isa
from .layout import MARGIN, Destination, Planes, View, window_lanes
from .plan import WORK_PER_WORD, Body, Tensors, each_share

_MAX_RESIZE_TILES = 64  # each is a copy of the code
_SMALL_PIXELS = 256

# row_body(kernel, one image's source, its destination, plane, step)
_RowBody = Callable[[Kernel, View, Destination, Expr, Expr], None]


def _shared(layer: Layer, steps: int, row_body: _RowBody, is_narrow: bool = False) -> Body:
    """Threads take runs of the `steps` down a large image, as its neighbours' bands do."""
    image = layer.output
    by_plane = is_narrow or image.pixels <= _SMALL_PIXELS

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        def run(first: Expr, stop: Expr) -> None:
            with each_share(k, first, stop, tiles) as (number, share):
                to = Destination(out.of_image(number), number, tensors)
                planes, rows = (share, (steps,)) if by_plane else ((image.channels,), share)
                with k.loop(*planes) as plane, k.loop(*rows) as step:
                    row_body(k, source.of_image(number), to, plane, step)

        tiles = image.channels if by_plane else steps
        k.threaded(
            source.batch * tiles, source.batch * image.channels * image.pixels * WORK_PER_WORD, run
        )

    return body


def elementwise_kernel(layer: Layer, constants: Constants) -> Body:
    epilogue, lanes = Epilogue(layer, constants), current_isa().lanes

    def vector(k: Kernel, source: View, to: Destination, plane: Expr, number: Expr) -> None:
        pixel = number * lanes
        to.store(k, epilogue, plane, pixel, [k.let(source.load(plane, pixel, lanes))])

    return _shared(layer, ceil_div(layer.output.pixels, lanes), vector)


def resize_fits(layer: Layer) -> bool:
    """Enlarging, where one vector of output needs few neighbouring inputs."""
    width = layer.output.width
    return layer.input.width <= width <= _MAX_RESIZE_TILES * window_lanes(width)


def resize_kernel(layer: Layer, constants: Constants) -> Body:
    epilogue, width, source_width = (
        Epilogue(layer, constants),
        layer.output.width,
        layer.input.width,
    )
    lanes = window_lanes(width)
    (above, below, down), (left, right, across) = (
        (np.floor(at).astype(int), np.ceil(at).astype(int), at - np.floor(at))
        for at in layer.coordinates
    )
    row_starts = constants.add(np.stack([above, below], axis=1) * source_width)
    row_weights = constants.add(down)
    firsts = np.minimum(np.arange(0, width, lanes), max(width - lanes, 0))
    tiles = np.minimum(firsts[:, None] + np.arange(lanes), width - 1)
    column_weights = constants.add(across[tiles])

    def blend(a: Expr, b: Expr, weight: Expr) -> Expr:
        return (b - a) * weight + a

    def row(k: Kernel, source: View, to: Destination, plane: Expr, y: Expr) -> None:
        starts = [k.let(as_index(row_starts[2 * y + end])) for end in (0, 1)]
        for number, columns in enumerate(tiles):
            origin = int(left[columns[0]])
            reach = lanes if right[columns[-1]] - origin < lanes else 2 * lanes
            rows = [k.let(source.load(plane, start + origin, reach)) for start in starts]
            mixed = k.let(blend(rows[0], rows[1], splat(row_weights[y], reach)))
            a, b = (
                k.let(shuffle([mixed], (side[columns] - origin).tolist())) for side in (left, right)
            )
            value = k.let(blend(a, b, column_weights.load(number * lanes, lanes)))
            to.store(k, epilogue, plane, y * width + int(columns[0]), [value])

    return _shared(layer, layer.output.height, row, is_narrow=width < lanes)


def depth_to_space_kernel(layer: Layer, _constants: Constants) -> Body:
    (tall, wide), before, after = layer.window.size, layer.input, layer.output
    lanes = min(current_isa().lanes, floor_power_of_two(before.width))
    interleaved = np.arange(wide * lanes).reshape(wide, lanes).T.ravel().tolist()

    def row(k: Kernel, source: View, to: Destination, plane: Expr, y: Expr) -> None:
        with k.loop(tall) as dy, k.loop(ceil_div(before.width, lanes)) as tile:
            x = k.let(smaller(tile * lanes, before.width - lanes))
            phases = [
                source.load((dy * wide + dx) * after.channels + plane, y * before.width + x, lanes)
                for dx in range(wide)
            ]
            pixel = (y * tall + dy) * after.width + x * wide
            to.view.store(plane, pixel, shuffle(phases, interleaved))

    return _shared(layer, before.height, row)


def global_mean(words: te.Tensor, planes: Planes, batch: Expr) -> te.Tensor:
    """[batch, channels]; the pipeline's reduction schedule writes the loops."""
    pixel, pixels = te.reduce_axis((0, as_index(planes.image.pixels)), "pixel"), planes.image.pixels

    def total(image: Expr, plane: Expr) -> Expr:
        position = MARGIN + (image * planes.count + plane) * planes.pitch + pixel.var
        return reducers.SUM.reduce([words[position]], [pixel])[0]

    totals = te.compute((batch, planes.count), total, name="total")
    return te.compute(totals.shape, lambda *at: totals[at] / float(pixels), name="mean")
