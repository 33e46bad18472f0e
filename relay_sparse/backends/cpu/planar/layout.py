"""The channel-major layout: per image, a plane of pixels for each channel (or lane of channels)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, ceil_div, lanes_of, smaller, splat
from ....layers.kinds import Image, Layer, Step, Var
from ..arithmetic import Arithmetic, arithmetic_of
from ..epilogue import Epilogue
from ..isa import current_isa

# Unused words at both ends of a tensor, so that no vector read near an edge leaves it.
MARGIN = 320
_LINE_WORDS = 16


def pitch_for(words: int) -> int:
    """An odd number of cache lines, so that one pixel's channels spread over all cache sets."""
    return (ceil_div(words, _LINE_WORDS) | 1) * _LINE_WORDS


@dataclass(frozen=True)
class Planes:
    image: Image
    arithmetic: Arithmetic
    pitch: int  # words from one plane to the next
    origin: int = 0  # what is taken off a quantised value to store it

    @staticmethod
    def of(image: Image, arithmetic: Arithmetic, zero_point: int = 0) -> "Planes":
        # Where rows are narrower than a vector, the last one is stored past the last pixel.
        rows, lanes = stacked_rows(image)
        stacked = (ceil_div(image.height, rows) - 1) * rows * image.width + lanes
        single = image.pixels - image.width + window_lanes(image.width)
        words = max(image.pixels, stacked, single)
        return Planes(image, arithmetic, pitch_for(words), arithmetic.origin(zero_point))

    def with_batch(self, batch: Expr) -> "Planes":
        return replace(self, image=replace(self.image, batch=batch))

    def is_stored_like(self, other: "Planes") -> bool:
        """Whether the same words mean the same elements; rows may be cut differently."""
        return all(
            getattr(self, name) == getattr(other, name)
            for name in ("arithmetic", "pitch", "count", "pixels")
        )

    @property
    def pixels(self) -> int:
        return int(self.image.pixels)

    @property
    def count(self) -> int:
        return ceil_div(self.image.channels, self.arithmetic.pack)

    @property
    def size(self) -> Expr:
        return self.image.batch * (self.count * self.pitch) + 2 * MARGIN


def window_lanes(width: int) -> int:
    """The vector length for walking rows of `width` pixels."""
    return min(current_isa().lanes, max(4, 1 << (width - 1).bit_length()))


def stacked_rows(image: Image) -> tuple[int, int]:
    """How many whole rows one vector can hold, at least 1, and the length of that vector."""
    rows = max(1, min(current_isa().lanes // image.width, image.height))
    return rows, window_lanes(rows * image.width)


def input_planes(layer: Layer) -> Planes:
    zero_point = layer.quantization.input_zero_point if layer.quantization else 0
    return Planes.of(layer.input, arithmetic_of(layer), zero_point)


def output_planes(layer: Layer) -> Planes:
    return Planes.of(layer.output, arithmetic_of(layer), layer.result_zero_point)


@dataclass(frozen=True)
class View:
    """One image's planes within an array."""

    array: Array
    planes: Planes
    base: Expr = MARGIN

    @property
    def batch(self) -> Expr:
        return self.planes.image.batch

    def of_image(self, number: Expr) -> "View":
        return replace(self, base=self.base + number * (self.planes.count * self.planes.pitch))

    def load(self, plane: Expr, pixel: Expr, lanes: int = 1) -> Expr:
        return self.array.load(self.base + plane * self.planes.pitch + pixel, lanes)

    def store(self, plane: Expr, pixel: Expr, value: Expr) -> None:
        self.array[self.base + plane * self.planes.pitch + pixel] = value


@dataclass(frozen=True)
class Destination:
    """Where a layer's results for one image go, and the tensors that its steps read."""

    view: View
    image_number: Expr
    tensors: Mapping[Var, View | Array]  # an `Array` is NHWC with one pixel

    def store(
        self, k: Kernel, epilogue: Epilogue, plane: Expr, pixel: Expr, totals: Sequence[Expr]
    ) -> None:
        """Finish and store the sums of a plane's channels."""
        planes, lanes = self.view.planes, lanes_of(totals[0])
        results = []
        for part, total in enumerate(totals):
            channel = plane * len(totals) + part
            value = epilogue.finish(
                k,
                total,
                channel,
                lambda step, part=part: self._operand(step, plane, part, pixel, lanes),  # type: ignore[misc]
            )
            results.append(value - planes.origin if planes.origin else value)
        self.view.store(plane, pixel, planes.arithmetic.join(results))

    def _operand(self, step: Step, plane: Expr, part: int, pixel: Expr, lanes: int) -> Expr:
        tensor, own = self.tensors[step.tensor], self.view.planes
        if isinstance(tensor, Array):
            return splat(tensor[self.image_number * own.count + plane], lanes)
        planes = tensor.planes
        is_narrower = planes.count < own.count
        word = tensor.of_image(self.image_number).load(
            smaller(plane, planes.count - 1) if is_narrower else plane, pixel, lanes
        )
        value = planes.arithmetic.split(word)[part]
        value = value + planes.origin if planes.origin else value
        return (
            tirx.Select(plane < planes.count, value, planes.arithmetic.zero(lanes))
            if is_narrower
            else value
        )
