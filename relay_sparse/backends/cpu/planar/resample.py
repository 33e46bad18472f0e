"""Channel-major kernels without weights: elementwise steps, resize, depth to space and the mean."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import relax, te

from ....ir.graph import extents_of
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
from ....layers.elementwise import Elementwise
from ....layers.layer import Layer
from ....layers.resample import DepthToSpace, GlobalMean, Resize
from ...rules import Lowering
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import Constants
from ..site import Site
from ..tiles import blend, each_share
from .layout import MARGIN, Destination, Planes, Tensors, View, input_planes
from .plan import Body, Plan, Planar

_ROW_MAJOR = "its input is row-major"
_MAX_RESIZE_TILES = 64  # each is a copy of the code
_SMALL_PIXELS = 256

# row_body(kernel, one image's source, its destination, plane, step)
_RowBody = Callable[[Kernel, View, Destination, Expr, Expr], None]


def lower_elementwise(layer: Elementwise, site: Site) -> Planar | str:
    write = partial(_elementwise_kernel, layer)
    return Planar(layer=layer, write=write) if site.follows_planes else _ROW_MAJOR


def lower_depth_to_space(layer: DepthToSpace, site: Site) -> Planar | str:
    write = partial(_depth_to_space_kernel, layer)
    return Planar(layer=layer, write=write) if site.follows_planes else _ROW_MAJOR


def lower_resize(layer: Resize, site: Site) -> Planar | str:
    width = layer.output.width
    if not site.follows_planes:
        return _ROW_MAJOR
    if not (site.readers or layer.step_tensors) and layer.output.channels >= 4:
        return "its result is row-major, and the smaller image is cheaper to convert"
    # When enlarging, one vector of outputs needs only a few neighbouring inputs.
    if not layer.input.width <= width <= _MAX_RESIZE_TILES * site.machine.lanes_for(width):
        return "its rows shrink, or are too long"
    return Planar(layer=layer, write=partial(_resize_kernel, layer))


def lower_mean(layer: GlobalMean, site: Site) -> Lowering | str:
    """From planes to a row-major result."""

    def replacement(builder: relax.BlockBuilder) -> relax.Expr:
        words, planes = site.regions.planes_of(
            builder, layer.source, input_planes(layer, site.machine)
        )
        mean = builder.emit_te(
            lambda x, batch: _global_mean(x, planes, batch),
            words,
            as_index(layer.input.batch),
            primfunc_name_hint="global_mean",
        )
        site.regions.origins.stand_ins[mean] = layer.result
        return relax.op.reshape(mean, extents_of(layer.result))

    return Lowering(replacements={layer.result: replacement}) if site.follows_planes else _ROW_MAJOR


def _threaded(
    layer: Layer, machine: Machine, steps: int, row_body: _RowBody, is_narrow: bool = False
) -> Body:
    """Threads split a large image by rows, as its neighbours' bands do; a small one by channel."""
    image = layer.output
    by_channel = is_narrow or image.pixels <= _SMALL_PIXELS

    def body(k: Kernel, source: View, out: View, tensors: Tensors) -> None:
        def run(first: Expr, stop: Expr) -> None:
            with each_share(k, first, stop, tiles) as (number, share):
                to = Destination(out.of_image(number), number, tensors)
                planes, rows = (share, (steps,)) if by_channel else ((image.channels,), share)
                with k.loop(*planes) as plane, k.loop(*rows) as step:
                    row_body(k, source.of_image(number), to, plane, step)

        tiles = image.channels if by_channel else steps
        k.threaded(
            source.batch * tiles,
            source.batch * image.channels * image.pixels * machine.costs.planar_word,
            run,
        )

    return body


def _elementwise_kernel(layer: Elementwise, constants: Constants, plan: Plan) -> Body:
    epilogue, lanes = Epilogue(layer, Arithmetic(plan.machine), constants), plan.machine.lanes

    def vector(k: Kernel, source: View, to: Destination, plane: Expr, number: Expr) -> None:
        pixel = number * lanes
        to.store(k, epilogue, plane, pixel, [k.let(source.load(plane, pixel, lanes))])

    return _threaded(layer, plan.machine, ceil_div(layer.output.pixels, lanes), vector)


def _resize_kernel(layer: Resize, constants: Constants, plan: Plan) -> Body:
    machine, width = plan.machine, layer.output.width
    epilogue, lanes = Epilogue(layer, Arithmetic(machine), constants), machine.lanes_for(width)
    left, right, across = layer.columns.low, layer.columns.high, layer.columns.fraction
    source_rows = constants.tables.add(np.stack([layer.rows.low, layer.rows.high], axis=1))
    row_weights = constants.tables.add(layer.rows.fraction)
    firsts = np.minimum(np.arange(0, width, lanes), max(width - lanes, 0))
    tiles = np.minimum(firsts[:, None] + np.arange(lanes), width - 1)
    column_weights = constants.tables.add(across[tiles])

    def row(k: Kernel, source: View, to: Destination, plane: Expr, y: Expr) -> None:
        starts = [k.let(as_index(source_rows[2 * y + end]) * layer.input.width) for end in (0, 1)]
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

    return _threaded(layer, plan.machine, layer.output.height, row, is_narrow=width < lanes)


def _depth_to_space_kernel(layer: DepthToSpace, _constants: Constants, plan: Plan) -> Body:
    (tall, wide), before, after = layer.block, layer.input, layer.output
    lanes = min(plan.machine.lanes, floor_power_of_two(before.width))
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

    return _threaded(layer, plan.machine, before.height, row)


def _global_mean(words: te.Tensor, planes: Planes, batch: Expr) -> te.Tensor:
    """[batch, channels]; the pipeline's reduction schedule writes the loops."""
    pixel, pixels = te.reduce_axis((0, as_index(planes.image.pixels)), "pixel"), planes.image.pixels

    def total(image: Expr, plane: Expr) -> Expr:
        position = MARGIN + (image * planes.count + plane) * planes.pitch + pixel.var
        return reducers.SUM.reduce([words[position]], [pixel])[0]

    totals = te.compute((batch, planes.count), total, name="total")
    return te.compute(totals.shape, lambda *at: totals[at] / float(pixels), name="mean")
