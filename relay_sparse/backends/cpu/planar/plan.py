"""What the channel-major kernels are told, and how they size and share their work."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ....ir.graph import Var
from ....kernels.builder import Kernel
from ....kernels.scalars import Expr, round_up, static
from ....layers.layer import Image, Layer, Weighted, Window, Windowed
from ....layers.product import Convolution
from ...rules import Lowering
from ..machine import Machine
from ..packing import Constants
from .layout import Tensors, View
from .pointwise import DensePointwise, Pointwise, weight_words
from .sparse import SparsePointwise

_Kind = TypeVar("_Kind", bound=Windowed)

# body(kernel, source, output, the tensors that steps read)
Body = Callable[[Kernel, View, View, Tensors], None]


@dataclass(frozen=True)
class Plan:
    """What is decided only once every layer has its rule."""

    machine: Machine
    sparse: set[Var] = field(default_factory=set)  # the anchors of layers that skip zeros
    # Threads split these tensors by channel, and others by pixel. A tensor's producer and its
    # consumer split it alike, since reading from another core's cache is slow.
    split_by_channel: set[Var] = field(default_factory=set)

    def product(
        self,
        layer: Convolution,
        constants: Constants,
        pixels: int,
        threads: int = 0,
        parts: int = 1,
    ) -> Pointwise:
        """`threads` may divide the output channels among them. With `parts`, the input channels
        are cut into that many runs, and each is a matrix of its own."""
        words = weight_words(layer, self.machine)
        depth = words.shape[1] // parts
        matrices = [words[:, part * depth : (part + 1) * depth] for part in range(parts)]
        if layer.anchor in self.sparse:
            return SparsePointwise(layer, self.machine, constants, pixels, matrices, threads)
        return DensePointwise(layer, self.machine, constants, pixels, matrices)

    def work(self, batch: Expr, *layers: Windowed) -> Expr:
        """In element visits."""

        def products(layer: Windowed) -> int:
            depth = layer.weights.shape[1] if isinstance(layer, Weighted) else layer.window.taps
            return layer.output.pixels * layer.output.channels * depth

        return batch * int(sum(map(products, layers)) * self.machine.costs.planar_product)


@dataclass(frozen=True, kw_only=True)
class Planar(Lowering):
    """A kernel from planes to planes. The planner calls `write`, unless a block takes the layer."""

    layer: Layer
    write: Callable[[Constants, Plan], Body]
    prefix: str = ""

    @property
    def name(self) -> str:
        return self.prefix + self.layer.name


def rows_are_fuller(layer: Layer, machine: Machine) -> bool:
    """Whether vectors across channels would be much fuller than vectors across pixels."""
    lanes, image = machine.lanes, layer.output
    if layer.quantized or image.pixels == 1:
        return image.pixels == 1
    by_pixel, by_channel = (n / round_up(n, lanes) for n in (image.pixels, image.channels))
    return by_pixel < machine.costs.planar_fill * by_channel and image.channels >= lanes


def column_as_row(layer: _Kind) -> _Kind:
    """An image one pixel wide is the same memory as one a pixel tall, and vectors walk rows."""
    window = layer.window
    widths = static(layer.input.width), static(layer.output.width), window.size[1]
    if widths != (1, 1, 1) or window.padding[1]:
        return layer

    def turned(image: Image) -> Image:
        return replace(image, height=1, width=image.height)

    padding = (0, window.padding[0], 0, window.padding[2])
    window = Window(window.size[::-1], (1, window.strides[0]), window.dilation[::-1], padding)
    return replace(layer, input=turned(layer.input), output=turned(layer.output), window=window)
