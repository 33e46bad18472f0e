"""Float convolutions and matrix products over NHWC tensors, with their steps fused."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from tvm import te, tirx

from ...kernels.builder import Array
from ...kernels.csr import Csr, Product
from ...kernels.scalars import (
    Expr,
    ceil_div,
    estimate,
    floor_power_of_two,
    product,
    round_up,
    smaller,
    unravel,
)
from ...layers.layer import Weighted
from ..epilogue import apply_steps, row_major_element
from . import csr
from .launch import WARP, DeviceKernel, Team, add_fields, load_lanes, store_lanes
from .offload import extern

_LANES = 4
_THREADS = 128
# With fewer threads than this, a layer waits on memory latency more than it computes.
_BUSY_THREADS = 1 << 16
_MAX_UNROLLED_TAPS = 49

# Receives a pixel, a channel, and the sums for that channel and the next few.
Finish = Callable[[Expr, Expr, Sequence[Expr]], None]


@dataclass(frozen=True)
class LayerKernel:
    """`body(kernel, layer, finish, output_pixels, source, *weights)` computes the sums."""

    name: str
    weights: Sequence[np.ndarray]
    body: Callable[..., None]


def per_channel_constants(layer: Weighted) -> list[np.ndarray]:
    values = [layer.bias, *(step.per_channel for step in layer.steps)]
    return [np.ascontiguousarray(value, np.float32) for value in values if value is not None]


def compute(
    layer: Weighted, kernel: LayerKernel, shape: Sequence[Expr], tensors: Sequence[te.Tensor]
) -> te.Tensor:
    """`tensors` are the source, the weights, `per_channel_constants` and the layer's operands."""
    own = 1 + len(kernel.weights)

    def body(k: DeviceKernel, *arrays: Array) -> None:
        *extras, out = arrays[own:]
        count = len(extras) - len(layer.step_tensors)
        finish = _finisher(k, layer, extras[:count], extras[count:], out)
        kernel.body(k, layer, finish, out.size // layer.output.channels, *arrays[:own])

    return extern(kernel.name, tensors, [(shape, "float32")], body)[0]


def _finisher(
    k: DeviceKernel,
    layer: Weighted,
    constants: Sequence[Array],
    operands: Sequence[Array],
    out: Array,
) -> Finish:
    channels = layer.output.channels

    remaining, tensors = iter(constants), dict(zip(layer.reads[1:], operands, strict=True))
    bias = None if layer.bias is None else next(remaining)
    per_channel = {
        n: next(remaining) for n, step in enumerate(layer.steps) if step.per_channel is not None
    }

    def apply(pixel: Expr, channel: Expr, total: Expr) -> Expr:
        value = total if bias is None else total + bias[channel]
        element = row_major_element(layer, tensors, pixel, channel)
        return apply_steps(k, layer, value, lambda n: per_channel[n][channel], element)

    def finish(pixel: Expr, channel: Expr, sums: Sequence[Expr]) -> None:
        lanes = len(sums)
        if channels % lanes == 0:
            values = [apply(pixel, channel + lane, total) for lane, total in enumerate(sums)]
            store_lanes(k, out, pixel * (channels // lanes) + channel // lanes, k.hold(values))
            return
        for lane, total in enumerate(sums):
            with k.when(channel + lane < channels):
                out[pixel * channels + channel + lane] = apply(pixel, channel + lane, total)

    return finish


def _window_load(
    k: DeviceKernel, layer: Weighted, source: Array, pixel: Expr, tap: Expr, group: Expr, lanes: int
) -> list[Expr]:
    """Channels `group * lanes` onward of what an output pixel sees at a tap; padding is zero."""
    window, before, after = layer.window, layer.input, layer.output
    groups = before.channels // lanes
    if window.is_pointwise:
        return load_lanes(k, source, pixel * groups + group, lanes)
    image, *at = unravel(pixel, [after.batch, after.height, after.width])
    y, x = (
        at[axis] * window.strides[axis] + offset * window.dilation[axis] - window.padding[axis]
        for axis, offset in enumerate(unravel(tap, window.size))
    )
    if not any(window.padding):
        place = (image * before.height + y) * before.width + x
        return load_lanes(k, source, place * groups + group, lanes)
    # Loading from the nearest pixel, and not branching, lets all of a window's loads overlap.
    row, column = (
        tirx.max(smaller(index, extent - 1), 0)
        for index, extent in ((y, before.height), (x, before.width))
    )
    place = (image * before.height + row) * before.width + column
    inside = tirx.all(y >= 0, y < before.height, x >= 0, x < before.width)
    zero = tirx.const(0, "float32")
    return [
        tirx.Select(inside, value, zero)
        for value in load_lanes(k, source, place * groups + group, lanes)
    ]


def dense(layer: Weighted) -> LayerKernel:
    padding = -len(layer.weights) % _LANES
    weights = np.ascontiguousarray(np.pad(layer.weights, [(0, padding), (0, 0)]).T)
    return LayerKernel(layer.name, [weights], _dense)


def dense_tile(pixels: int, groups: int, steps: int) -> tuple[int, int]:
    """Pixels per thread, and threads per sum."""
    most_splits = min(floor_power_of_two(steps // 2), _THREADS // 8)
    for height in (8, 4, 2, 1):
        threads = ceil_div(pixels, height) * groups
        splits = min(floor_power_of_two(_BUSY_THREADS // threads), most_splits)
        enough = _BUSY_THREADS if height == 8 else _BUSY_THREADS // 2
        if height <= pixels and threads * (1 if height == 8 else splits) >= enough:
            break
    return height, splits


def _dense(
    k: DeviceKernel, layer: Weighted, finish: Finish, pixels: Expr, source: Array, weights: Array
) -> None:
    """A thread sums four channels of a few pixels, over its share of the window."""
    depth = math.gcd(layer.input.channels, _LANES)
    groups, per_tap = weights.shape[1] // _LANES, layer.input.channels // depth
    steps = layer.window.taps * per_tap
    height, splits = dense_tile(estimate(pixels), groups, steps)
    tasks, teams = ceil_div(pixels, height) * groups, _THREADS // splits
    with k.launch(ceil_div(tasks, teams), _THREADS) as (block, thread):
        team = Team(thread, _THREADS, splits, teams)
        task = block * teams + team.number
        first, group = task // groups * height, task % groups
        sums = [k.cells([tirx.const(0, "float32")] * _LANES) for _ in range(height)]

        def add(step: Expr) -> None:
            rows = [
                load_lanes(k, weights, (step * depth + i) * groups + group, _LANES)
                for i in range(depth)
            ]
            for offset, totals in enumerate(sums):
                pixel = smaller(first + offset, pixels - 1)
                xs = _window_load(k, layer, source, pixel, step // per_tap, step % per_tap, depth)
                for x, row in zip(xs, rows, strict=True):
                    for total, weight in zip(totals, row, strict=True):
                        total.value += x * weight

        with k.when(task < tasks):
            with k.loop(steps // splits) as turn:
                add(turn * splits + team.member)
            if steps % splits:
                with k.when(team.member < steps % splits):
                    add(steps // splits * splits + team.member)
        k.gather([total for totals in sums for total in totals], add_fields, team)
        for offset, totals in enumerate(sums):
            with k.when(tirx.all(team.member == 0, first + offset < pixels)):
                finish(first + offset, group * _LANES, [total.value for total in totals])


def depthwise(layer: Weighted) -> LayerKernel:
    return LayerKernel("depthwise", [np.ascontiguousarray(layer.weights.T)], _depthwise)


def _depthwise(
    k: DeviceKernel, layer: Weighted, finish: Finish, pixels: Expr, source: Array, weights: Array
) -> None:
    channels, taps = layer.output.channels, layer.window.taps
    multiplier = channels // layer.input.channels
    lanes = math.gcd(channels, _LANES) if multiplier == 1 else 1
    groups = channels // lanes
    with k.grid(pixels * groups, _THREADS) as task:
        pixel, group = task // groups, task % groups
        sums = k.cells([tirx.const(0, "float32")] * lanes)
        with k.unrolled(taps) if taps <= _MAX_UNROLLED_TAPS else k.loop(taps) as tap:
            xs = _window_load(k, layer, source, pixel, tap, group // multiplier, lanes)
            row = load_lanes(k, weights, tap * groups + group, lanes)
            for total, x, weight in zip(sums, xs, row, strict=True):
                total.value += x * weight
        finish(pixel, group * lanes, [total.value for total in sums])


def wants_channel_major(layer: Weighted) -> bool:
    """Whether `sparse` takes its source from `channel_major`."""
    return estimate(layer.input.batch, layer.input.pixels) >= csr.WIDE


def channel_major(source: te.Tensor) -> te.Tensor:
    """[channels, pixels], with the pixels padded to whole vectors."""
    pixels, channels = product(source.shape[:-1]), source.shape[-1]

    def body(k: DeviceKernel, source: Array, out: Array) -> None:
        matrix = Array(k, source.buffer, [product(source.shape[:-1]), source.shape[-1]])
        csr.pack(k, matrix, Product(dense_transposed=True), out)

    shape = [channels, round_up(pixels, _LANES)]
    return extern("channel_major", [source], [(shape, "float32")], body)[0]


def sparse(layer: Weighted) -> LayerKernel:
    """For a pointwise layer."""
    matrix = scipy.sparse.csr_array(layer.weights)
    parts = [matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)]
    return LayerKernel("sparse_product", parts, _sparse)


def _sparse(
    k: DeviceKernel, layer: Weighted, finish: Finish, pixels: Expr, source: Array, *parts: Array
) -> None:
    matrix, depth = Csr(*parts), layer.input.channels

    def store(channel: Expr, pixel: Expr, sums: Sequence[Expr]) -> None:
        for offset, total in enumerate(sums):
            with k.when(pixel + offset < pixels):
                finish(pixel + offset, channel, [total])

    def load_one(channel: Expr, pixel: Expr, _width: int) -> list[Expr]:
        return k.hold([source[pixel * depth + channel]])

    rows, entries = matrix.rows, matrix.indices.size
    if wants_channel_major(layer):
        load, tile = csr.row_loader(k, source), csr.wide_tile(rows, entries, estimate(pixels), 4)
    else:
        splits = min(floor_power_of_two(entries // (rows * 4)), WARP)
        load, tile = load_one, csr.Tile(splits=splits, threads=_THREADS)
    csr.multiply(k, csr.Operands(matrix, depth, pixels, load, store, is_trusted=True), tile)
