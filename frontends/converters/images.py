"""Pooling and resizing of NHWC images."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import relax, te, tirx

from relay_sparse.kernels import fixed_point
from relay_sparse.kernels.scalars import Expr, as_index

from .. import arrays, quantization
from ..delegation import on_xnnpack
from ..graph import Graph, Value
from ..node import Input, Node
from ..symbolic import all_of, clamp, divisor, is_static, maximum, minimum, require
from ..table import register_operator
from .windows import SlidingWindow, sliding_window

_WEIGHT_BITS = 11  # Fraction bits of the weights in XNNPACK's 8-bit bilinear resize.


def _pool_window(node: Node, data: Input) -> tuple[SlidingWindow, list[Expr]]:
    data.expect("float32", "int8", "uint8", "int16")
    batch, *image, channels = data.shape
    size = [node.options["filter_height"], node.options["filter_width"]]
    window = sliding_window(node.options, image, size)
    return window, node.graph.settle([batch, *window.output_size(image), channels])


def _clamp_stored(node: Node, data: Input, value: Value) -> Value:
    """Pooling never rescales: it works on stored values, and applies the activation to them."""
    if not data.is_quantized:
        return quantization.activate(node, value)
    limits, (low, high) = np.iinfo(data.dtype), quantization.bounds(node)
    return value if (low, high) == (limits.min, limits.max) else relax.op.clip(value, low, high)


@register_operator("MAX_POOL_2D")
def max_pool_2d(node: Node, data: Input) -> Value:
    window, _ = _pool_window(node, data)
    image, padding = data.expr, window.padding
    if not is_static(*padding):
        lowest = -np.inf if data.dtype == "float32" else int(np.iinfo(data.dtype).min)
        image = arrays.pad(node.graph, image, [(0, 0), *window.widths, (0, 0)], lowest)
        padding = [0] * 4
    pooled = relax.op.nn.max_pool2d(image, window.size, window.strides, padding, layout="NHWC")
    return _clamp_stored(node, data, pooled)


@register_operator("AVERAGE_POOL_2D")
def average_pool_2d(node: Node, data: Input) -> Value:
    window, shape = _pool_window(node, data)
    return _clamp_stored(node, data, _average(node.graph, data.expr, window, shape))


@register_operator("L2_POOL_2D")
def l2_pool_2d(node: Node, data: Input) -> Value:
    data.expect("float32")
    mean_square = _average(node.graph, relax.op.square(data.expr), *_pool_window(node, data))
    return quantization.activate(node, relax.op.sqrt(mean_square))


def _average(graph: Graph, image: Value, window: SlidingWindow, shape: list[Expr]) -> Value:
    """The mean of the taps inside the image. Integers round halves away from zero."""
    dtype, extents = graph.dtype(image), graph.shape(image)[1:3]
    if dtype == "float32" and is_static(*window.padding):
        return relax.op.nn.avg_pool2d(
            image, window.size, window.strides, window.padding, layout="NHWC"
        )
    wide = dtype if dtype == "float32" else "int32"
    padded = arrays.pad(graph, image, [(0, 0), *window.widths, (0, 0)], 0)

    def build(source: te.Tensor) -> te.Tensor:
        dy, dx = (te.reduce_axis((as_index(0), as_index(n))) for n in window.size)

        def total(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
            tap = source(n, y * window.strides[0] + dy, x * window.strides[1] + dx, c)
            return te.sum(tap.astype(wide), [dy, dx])

        return te.compute([as_index(n) for n in shape], total, "window_sum")

    def mean(index: list[Expr], sums: te.Tensor) -> Expr:
        count = as_index(1)
        for axis, position in enumerate(index[1:3]):
            start = position * window.strides[axis] - window.widths[axis][0]
            count *= minimum(start + window.size[axis], extents[axis]) - maximum(start, 0)
        total, count = sums(*index), as_index(divisor(count)).astype(wide)
        if dtype == "float32":
            return total / count
        half = tirx.Select(total > 0, count // 2, -(count // 2))
        return tirx.truncdiv(total + half, count).astype(dtype)

    return graph.generate(shape, mean, graph.kernel(build, padded))


def _resized(node: Node, data: Input, size: Input) -> tuple[list[Expr], list[Expr]]:
    """The output's shape, and the float32 step in the input for each of its rows and columns."""
    batch, *image, channels = data.shape
    height, width = size.integers()
    rule = all_of(*(n > 0 for n in (height, width, *image))), "the image sizes must be positive"
    shape = node.graph.settle([batch, height, width, channels], rule)
    steps = []
    for old, new in zip(image, shape[1:3], strict=True):
        corner = minimum(new - 1, 1) if node.options["align_corners"] else 0
        spans = (as_index(n - corner).astype("float32") for n in (old, new))
        steps.append(next(spans) / next(spans))
    return shape, steps


def _places(
    graph: Graph, shape: list[Expr], steps: list[Expr], place: Callable[..., Expr]
) -> list[Value]:
    """`place(position, step)` for the rows and for the columns of the output.

    They are computed as tensors of their own: TVM fails on a common subexpression that multiplies
    a loop variable by a symbolic step.
    """
    return [
        graph.generate([size], lambda at, step=step: place(at[0].astype("float32"), step))
        for size, step in zip(shape[1:3], steps, strict=True)
    ]


def _repeats_pixels(data: Input, shape: list[Expr], offset: float) -> bool:
    """Whether the resize only repeats pixels. A float32 step can round down to the wrong pixel."""
    if data.dtype not in ("float32", "int8", "uint8", "int16"):
        return False
    return all(
        is_static(old, new)
        and new % old == 0
        and new <= 2**20
        and (offset or (new // old).bit_count() == 1)
        for old, new in zip(data.shape[1:3], shape[1:3], strict=True)
    )


@register_operator("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(node: Node, data: Input, size: Input) -> Value:
    shape, steps = _resized(node, data, size)
    offset = 0.5 if node.options["half_pixel_centers"] else 0.0
    if not node.options["align_corners"] and _repeats_pixels(data, shape, offset):
        return relax.op.image.resize2d(
            data.expr,
            shape[1:3],
            layout="NHWC",
            method="nearest_neighbor",
            coordinate_transformation_mode="asymmetric",
            rounding_method="floor",
        )
    rounded = fixed_point.round_half_away if node.options["align_corners"] else tirx.floor

    def element(index: list[Expr], image: te.Tensor, *places: te.Tensor) -> Expr:
        y, x = (
            clamp(as_index(rounded(place(position))), 0, extent - 1)
            for position, place, extent in zip(index[1:3], places, data.shape[1:3], strict=True)
        )
        return image(index[0], y, x, index[3])

    places = _places(node.graph, shape, steps, lambda position, step: (position + offset) * step)
    return node.graph.generate(shape, element, data.expr, *places)


@register_operator("RESIZE_BILINEAR")
def resize_bilinear(node: Node, data: Input, size: Input) -> Value:
    data.expect("float32", "int8", "uint8", "int16")
    shape, steps = _resized(node, data, size)
    aligned, half_pixel = node.options["align_corners"], node.options["half_pixel_centers"]
    require(not (aligned and half_pixel), "align_corners and half_pixel_centers are both set")
    # Relax's resize fails on an open size, and divides by zero when it aligns a single row.
    is_plain = is_static(*shape[1:3], *data.shape[1:3]) and not (aligned and 1 in shape[1:3])
    if data.dtype == "float32" and is_plain:
        mode = "align_corners" if aligned else "half_pixel" if half_pixel else "asymmetric"
        return relax.op.image.resize2d(
            data.expr, shape[1:3], layout="NHWC", coordinate_transformation_mode=mode
        )
    is_delegated = on_xnnpack(node)
    if data.dtype in ("int8", "int16") and not is_delegated:
        return _resize_in_ten_bits(node, data, shape)
    offset = 0.5 if half_pixel else 0.0

    def neighbours(place: Expr, axis: int) -> tuple[Expr, Expr, Expr]:
        last = as_index(data.shape[axis + 1] - 1)
        place = tirx.max(tirx.min(place, last.astype("float32")), 0.0)
        low = minimum(as_index(place), last)
        return low, minimum(low + 1, last), place - as_index(low).astype("float32")

    def element(index: list[Expr], image: te.Tensor, ys: te.Tensor, xs: te.Tensor) -> Expr:
        top, bottom, down = neighbours(ys(index[1]), 0)
        left, right, across = neighbours(xs(index[2]), 1)
        wide = "int32" if is_delegated else "float32"
        mix: Callable[[Expr, Expr, Expr], Expr] = _mix_fixed if wide == "int32" else _mix

        def row(y: Expr) -> Expr:
            a, b = (image(index[0], y, x, index[3]).astype(wide) for x in (left, right))
            return mix(a, b, across)

        value = mix(row(top), row(bottom), down)
        if wide == "int32":
            value = (value + (1 << (2 * _WEIGHT_BITS - 1))) >> (2 * _WEIGHT_BITS)
        elif data.dtype == "uint8":
            value = value + 0.5
        return value.astype(data.dtype)

    places = _places(
        node.graph, shape, steps, lambda at, step: at * step + (offset * step - offset)
    )
    return node.graph.generate(shape, element, data.expr, *places)


def _resize_in_ten_bits(node: Node, data: Input, shape: list[Expr]) -> Value:
    one = 2**10

    def taps(position: Expr, old: Expr, new: Expr) -> list[tuple[Expr, Expr]]:
        corner = minimum(new - 1, 1) if node.options["align_corners"] else 0
        step = (one * (old - corner) + (new - corner) // 2) // divisor(new - corner)
        place = position * step + (
            step // 2 - one // 2 if node.options["half_pixel_centers"] else 0
        )
        low, high = (clamp(n // one, 0, old - 1) for n in (place, place + one - 1))
        return [(low, one - (place - low * one)), (high, place - low * one)]

    def element(index: list[Expr], image: te.Tensor) -> Expr:
        rows, columns = map(taps, index[1:3], data.shape[1:3], shape[1:3])
        total = sum(
            as_index(image(index[0], y, x, index[3])) * a * b for y, a in rows for x, b in columns
        )
        return fixed_point.shift_half_away(total, 20).astype(data.dtype)

    return node.graph.generate(shape, element, data.expr)


def _mix(a: Expr, b: Expr, fraction: Expr) -> Expr:
    return a + (b - a) * fraction


def _mix_fixed(a: Expr, b: Expr, fraction: Expr) -> Expr:
    weight = tirx.nearbyint(fraction * (1 << _WEIGHT_BITS)).astype("int32")
    return a * (1 << _WEIGHT_BITS) + (b - a) * weight
