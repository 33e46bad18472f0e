"""Between NHWC and the channel-major layout, at the edges of a region."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from ....kernels.builder import Array, Kernel
from ....kernels.scalars import (
    Expr,
    ceil_div,
    floor_power_of_two,
    lanes_of,
    smaller,
    splat,
    vector_dtype,
)
from ..tiles import transposed
from .layout import View

_MAX_SQUARE = 8
_RUN_PIXELS = 512


def to_planes(k: Kernel, source: Array, view: View) -> None:
    planes, channels = view.planes, view.planes.image.channels

    def words(position: Expr, lanes: int) -> Expr:
        if planes.arithmetic.pack == 1:
            return source.load(position, lanes)
        count = planes.arithmetic.pack * lanes
        parts = source.load(position, count).astype(
            vector_dtype(planes.arithmetic.part_dtype, count)
        )
        return tirx.reinterpret(vector_dtype("int32", lanes), parts - _origin(view, count))

    def square(image: View, start: Expr, plane: Expr, pixel: Expr, side: int) -> None:
        rows = [
            words(start + (pixel + row) * channels + plane * planes.arithmetic.pack, side)
            for row in range(side)
        ]
        for row, vector in enumerate(transposed(k, rows)):
            image.store(plane + row, pixel, vector)

    def single(image: View, start: Expr, plane: Expr, pixel: Expr) -> None:
        pack = planes.arithmetic.pack
        values = [
            source[start + pixel * channels + smaller(plane * pack + part, channels - 1)]
            for part in range(pack)
        ]
        if pack > 1:
            values = [value.astype("int32") - planes.origin for value in values]
        image.store(plane, pixel, planes.arithmetic.join(values))

    _walk(k, view, square, single)


def from_planes(k: Kernel, view: View, out: Array) -> None:
    planes, channels = view.planes, view.planes.image.channels
    pack = planes.arithmetic.pack

    def raw(words: Expr) -> Expr:
        if pack == 1:
            return words
        count = pack * lanes_of(words)
        parts = tirx.reinterpret(vector_dtype(planes.arithmetic.part_dtype, count), words)
        return (parts + _origin(view, count)).astype(vector_dtype(out.dtype, count))

    def square(image: View, start: Expr, plane: Expr, pixel: Expr, side: int) -> None:
        rows = [image.load(plane + row, pixel, side) for row in range(side)]
        for row, vector in enumerate(transposed(k, rows)):
            out[start + (pixel + row) * channels + plane * pack] = raw(vector)

    def single(image: View, start: Expr, plane: Expr, pixel: Expr) -> None:
        for part, value in enumerate(planes.arithmetic.split(image.load(plane, pixel))):
            with k.when(plane * pack + part < channels):
                value = (value + planes.origin).astype(out.dtype) if pack > 1 else value
                out[start + pixel * channels + plane * pack + part] = value

    _walk(k, view, square, single)


def _origin(view: View, lanes: int) -> Expr:
    dtype = view.planes.arithmetic.part_dtype
    return splat(tirx.const(int(np.int32(view.planes.origin).astype(dtype)), dtype), lanes)


def _walk(k: Kernel, view: View, square: Callable[..., None], single: Callable[..., None]) -> None:
    """Cover the tensor with squares to transpose, and the planes left over one word at a time."""
    planes, image = view.planes, view.planes.image
    whole = image.channels // planes.arithmetic.pack
    side = floor_power_of_two(
        min(_MAX_SQUARE, planes.arithmetic.machine.lanes, whole, image.pixels)
    )
    squared = whole if side >= 4 else 0
    run = min(_RUN_PIXELS if not squared else 4 * side, image.pixels)
    runs = ceil_div(image.pixels, run)

    def task(number: Expr) -> None:
        picture, start = (
            view.of_image(number // runs),
            number // runs * (image.pixels * image.channels),
        )
        first = k.let(smaller(number % runs * run, image.pixels - run))
        if squared:
            with k.loop(ceil_div(squared, side)) as down, k.loop(ceil_div(run, side)) as across:
                plane, pixel = (
                    smaller(down * side, squared - side),
                    first + smaller(across * side, run - side),
                )
                square(picture, start, k.let(plane), k.let(pixel), side)
        if planes.count - squared > 4:
            with k.loop(first, first + run) as pixel, k.loop(squared, planes.count) as plane:
                single(picture, start, plane, pixel)
        elif planes.count > squared:
            # LLVM vectorises this loop over pixels, with shuffles to split the channels.
            with k.loop(first, first + run) as pixel:
                for plane in range(squared, planes.count):
                    single(picture, start, plane, pixel)

    k.each(image.batch * runs, image.batch * image.pixels * planes.count, task)
