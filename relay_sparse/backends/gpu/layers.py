"""Float convolutions and matrix products over NHWC tensors, with their steps fused."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse
from tvm import relax, te, tirx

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
from ...layers.product import Convolution
from ...layers.window import Depthwise
from ..epilogue import apply_steps, row_major_element
from ..rules import Lowering
from . import csr
from .launch import DeviceKernel, Team, add_fields, load_lanes, store_lanes
from .machine import Machine
from .offload import extern

_LANES = 4
_THREADS = 128
_MAX_UNROLLED_TAPS = 49

# Receives a pixel, a channel, and the sums for that channel and the next few.
Finish = Callable[[Expr, Expr, Sequence[Expr]], None]


_FLOATS_ONLY = "the GPU has tuned kernels only for float layers"


def lower_sparse(layer: Convolution, machine: Machine) -> Lowering | str:
    if layer.quantized is not None:
        return _FLOATS_ONLY
    reason = "the weights are stored sparse"
    if not layer.is_stored_sparse:
        weights = math.prod(layer.weights.shape)
        products = weights * estimate(layer.output.batch, layer.output.pixels)
        if layer.density > machine.sparse_density:
            return f"more than {machine.sparse_density:.0%} of the weights are nonzero"
        if not layer.window.is_pointwise:
            return "only 1x1 convolutions and matrix products have a sparse kernel"
        if products < machine.sparse_products and weights < machine.sparse_weights:
            return "the layer is too small to gain from skipping zeros on a GPU"
        reason = f"at most {machine.sparse_density:.0%} of the weights are nonzero"
    matrix = scipy.sparse.csr_array(layer.weights)
    parts = [matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)]
    call = _call(layer, machine, "sparse_product", parts, _sparse)

    def emit(builder: relax.BlockBuilder) -> relax.Expr:
        if not _wants_channel_major(layer):
            return call(builder)
        source = builder.emit_te(
            lambda x: _channel_major(x, machine), layer.source, primfunc_name_hint="channel_major"
        )
        return call(builder, source)

    return Lowering(replacements={layer.result: emit}, is_sparse=True, reason=reason)


def lower_dense(layer: Convolution, machine: Machine) -> Lowering | str:
    if layer.quantized is not None:
        return _FLOATS_ONLY
    padding = -len(layer.weights) % _LANES
    weights = np.ascontiguousarray(np.pad(layer.weights, [(0, padding), (0, 0)]).T)
    call = _call(layer, machine, layer.name, [weights], _dense)
    return Lowering(replacements={layer.result: call})


def lower_depthwise(layer: Depthwise, machine: Machine) -> Lowering | str:
    if layer.quantized is not None:
        return _FLOATS_ONLY
    call = _call(layer, machine, "depthwise", [np.ascontiguousarray(layer.weights.T)], _depthwise)
    return Lowering(replacements={layer.result: call})


def _call(
    layer: Weighted,
    machine: Machine,
    name: str,
    weights: Sequence[np.ndarray],
    sums: Callable[..., None],
) -> Callable[..., relax.Expr]:
    """Emits the kernel whose sums are `sums(k, layer, finish, output_pixels, source, *weights)`."""
    own = 1 + len(weights)
    per_channel = [
        np.ascontiguousarray(values, np.float32)
        for values in [layer.bias, *(step.per_channel for step in layer.steps)]
        if values is not None
    ]

    def body(k: DeviceKernel, *arrays: Array) -> None:
        *extras, out = arrays[own:]
        finish = _finisher(k, layer, extras[: len(per_channel)], extras[len(per_channel) :], out)
        sums(k, layer, finish, out.size // layer.output.channels, *arrays[:own])

    def compute(shape: Sequence[Expr], *tensors: te.Tensor) -> te.Tensor:
        return extern(name, tensors, [(shape, "float32")], body, machine)[0]

    def emit(builder: relax.BlockBuilder, source: relax.Expr = layer.source) -> relax.Expr:
        tensors = [source, *map(relax.const, [*weights, *per_channel]), *layer.reads[1:]]
        shape = list(layer.result.ty.shape.values)
        return builder.call_te(compute, shape, *tensors, primfunc_name_hint=name)

    return emit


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
    # In the padding, load the nearest pixel and discard it: without a branch, loads can overlap.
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


def _dense_tile(pixels: int, groups: int, steps: int, machine: Machine) -> tuple[int, int]:
    """Pixels per thread, and threads per sum."""
    busy = machine.busy_dense_threads
    most_splits = min(floor_power_of_two(steps // 2), _THREADS // 8)
    for height in (8, 4, 2, 1):
        threads = ceil_div(pixels, height) * groups
        splits = min(floor_power_of_two(busy // threads), most_splits)
        enough = busy if height == 8 else busy // 2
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
    height, splits = _dense_tile(estimate(pixels), groups, steps, k.machine)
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


def _wants_channel_major(layer: Weighted) -> bool:
    """Whether `_sparse` takes its source from `_channel_major`."""
    return estimate(layer.input.batch, layer.input.pixels) >= csr.WIDE


def _channel_major(source: te.Tensor, machine: Machine) -> te.Tensor:
    """[channels, pixels], with the pixels padded to whole vectors."""
    pixels, channels = product(source.shape[:-1]), source.shape[-1]

    def body(k: DeviceKernel, source: Array, out: Array) -> None:
        matrix = Array(k, source.buffer, [product(source.shape[:-1]), source.shape[-1]])
        csr.pack(k, matrix, Product(dense_transposed=True), out)

    shape = [channels, round_up(pixels, _LANES)]
    return extern("channel_major", [source], [(shape, "float32")], body, machine)[0]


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
    if _wants_channel_major(layer):
        load = csr.row_loader(k, source)
        tile = csr.wide_tile(rows, entries, estimate(pixels), _LANES, k.machine)
    else:
        splits = min(floor_power_of_two(entries // (rows * 4)), k.machine.warp_threads)
        load, tile = load_one, csr.Tile(splits=splits, threads=_THREADS)
    csr.multiply(k, csr.Operands(matrix, depth, pixels, load, store, is_trusted=True), tile)
