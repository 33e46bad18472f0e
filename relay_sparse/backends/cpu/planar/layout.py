"""The channel-major layout: per image, a plane of pixels for each channel (or word of channels).

| margin | plane 0: pixels, slack | plane 1: pixels, slack | ... | next image ... | margin |
         |<------- pitch -------->|
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, ceil_div, lanes_of, smaller, splat
from ....layers.layer import Image, Layer, StepTensor
from ...epilogue import padded
from ..arithmetic import Arithmetic, arithmetic_of
from ..epilogue import Epilogue
from ..machine import Machine
from ..packing import LINE_WORDS

# Unused words at both ends of a tensor, so that no vector read near an edge leaves it.
MARGIN = 320


def pitch_for(words: int) -> int:
    """An odd number of cache lines, so that one pixel's channels spread over all cache sets."""
    return (ceil_div(words, LINE_WORDS) | 1) * LINE_WORDS


@dataclass(frozen=True)
class Planes:
    image: Image
    arithmetic: Arithmetic
    pitch: int  # words from one plane to the next
    origin: int = 0  # what is taken off a quantised value to store it

    @staticmethod
    def of(image: Image, arithmetic: Arithmetic, zero_point: int = 0) -> "Planes":
        # Where rows are narrower than a vector, the last one is stored past the last pixel.
        rows, lanes = stacked_rows(image, arithmetic.machine)
        stacked = (ceil_div(image.height, rows) - 1) * rows * image.width + lanes
        single = image.pixels - image.width + arithmetic.machine.lanes_for(image.width)
        words = max(image.pixels, stacked, single)
        return Planes(image, arithmetic, pitch_for(words), arithmetic.origin(zero_point))

    def with_batch(self, batch: Expr) -> "Planes":
        return replace(self, image=replace(self.image, batch=batch))

    def is_stored_like(self, other: "Planes") -> bool:
        """Whether the same words mean the same elements; rows may be cut differently."""
        return all(
            getattr(self, name) == getattr(other, name)
            for name in ("arithmetic", "pitch", "channels", "pixels")
        )

    @property
    def pixels(self) -> int:
        return int(self.image.pixels)

    @property
    def channels(self) -> int:
        return self.image.channels

    @property
    def image_words(self) -> int:
        return self.count * self.pitch

    @property
    def count(self) -> int:
        return ceil_div(self.image.channels, self.arithmetic.pack)

    @property
    def size(self) -> Expr:
        return self.image.batch * self.image_words + 2 * MARGIN


def stacked_rows(image: Image, machine: Machine) -> tuple[int, int]:
    """How many whole rows one vector can hold, at least 1, and the length of that vector."""
    rows = max(1, min(machine.lanes // image.width, image.height))
    return rows, machine.lanes_for(rows * image.width)


def input_planes(layer: Layer, machine: Machine) -> Planes:
    zero_point = layer.quantized.input_zero_point if layer.quantized else 0
    return Planes.of(layer.input, arithmetic_of(layer, machine), zero_point)


def output_planes(layer: Layer, machine: Machine) -> Planes:
    return Planes.of(layer.output, arithmetic_of(layer, machine), layer.result_zero_point)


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
        return replace(self, base=self.base + number * self.planes.image_words)

    def load(self, plane: Expr, pixel: Expr, lanes: int = 1) -> Expr:
        return self.array.load(self.base + plane * self.planes.pitch + pixel, lanes)

    def store(self, plane: Expr, pixel: Expr, value: Expr) -> None:
        self.array[self.base + plane * self.planes.pitch + pixel] = value


Tensors = Mapping[StepTensor, View | Array]  # An `Array` is NHWC with one pixel per image.


@dataclass(frozen=True)
class Destination:
    """Where a layer's results for one image go, and the tensors that its steps read."""

    view: View
    image_number: Expr
    tensors: Tensors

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
                lambda tensor, part=part: self._element(tensor, plane, part, pixel, lanes),  # type: ignore[misc]
            )
            results.append(value - planes.origin if planes.origin else value)
        self.view.store(plane, pixel, planes.arithmetic.join(results))

    def _element(self, tensor: StepTensor, plane: Expr, part: int, pixel: Expr, lanes: int) -> Expr:
        stored, own = self.tensors[tensor], self.view.planes
        channel = plane * own.arithmetic.pack + part
        if isinstance(stored, Array):
            # The last word may have room for more channels than there are.
            at = self.image_number * tensor.channels + smaller(channel, tensor.channels - 1)
            return splat(stored[at].astype(own.arithmetic.dtype), lanes)
        planes, is_padded = stored.planes, tensor.channels < own.image.channels
        plane = smaller(plane, planes.count - 1) if is_padded else plane
        word = stored.of_image(self.image_number).load(plane, pixel, lanes)
        value = planes.arithmetic.split(word)[part]
        value = value + planes.origin if planes.origin else value
        return padded(tensor, channel, value) if is_padded else value
