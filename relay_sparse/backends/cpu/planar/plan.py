"""What the channel-major kernels are told, and how they size and share their work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, ceil_div, larger, smaller
from ....layers.kinds import Layer, Var
from ..constants import Constants
from .layout import View
from .pointwise import DensePointwise, Pointwise, weight_words
from .sparse import SparsePointwise

Tensors = Mapping[Var, View | Array]
# body(kernel, source, output, the tensors that steps read)
Body = Callable[[Kernel, View, View, Tensors], None]

# Threads pay off early here: a kernel left to one would fetch its input from the others' caches.
WORK_PER_WORD = 16
_PRODUCTS_PER_WORK = 2


@dataclass(frozen=True)
class Plan:
    threads: int
    sparse: set[Var] = field(default_factory=set)  # layers, by anchor
    # Tensors of which each thread makes or reads a run of planes, where others go by pixels.
    # Their other layers do the same, since reading from another core's cache is slow.
    by_plane: set[Var] = field(default_factory=set)

    def is_sparse(self, layer: Layer) -> bool:
        return layer.anchor in self.sparse

    def product(
        self,
        layer: Layer,
        constants: Constants,
        pixels: int,
        source_pitch: int,
        sharers: int = 0,
        parts: int = 1,
    ) -> Pointwise:
        """`sharers` threads may divide the output planes. Each of `parts` runs of the input
        planes is a matrix of its own."""
        words = weight_words(layer)
        depth = words.shape[1] // parts
        matrices = [words[:, part * depth : (part + 1) * depth] for part in range(parts)]
        if self.is_sparse(layer):
            return SparsePointwise(layer, constants, pixels, matrices, source_pitch, sharers)
        return DensePointwise(layer, constants, pixels, matrices)


def work_of(batch: Expr, *layers: Layer) -> Expr:
    def products(layer: Layer) -> int:
        depth = layer.window.taps if layer.weights is None else layer.weights.shape[1]
        return layer.output.pixels * layer.output.channels * depth

    return batch * (sum(map(products, layers)) // _PRODUCTS_PER_WORK)


@contextmanager
def each_share(
    k: Kernel, first: Expr, stop: Expr, tiles: int
) -> Iterator[tuple[Expr, tuple[Expr, Expr]]]:
    """Walk a run of (task, tile) pairs: each task, with the range of its tiles in the run."""
    with k.loop(first // tiles, ceil_div(stop, tiles)) as task:
        start, end = (k.let(smaller(larger(x - task * tiles, 0), tiles)) for x in (first, stop))
        yield task, (start, end)
