"""The CPU that kernels are planned for: its vectors, caches, threads and costs.

It follows from the target and the number of threads, which are both in the build cache's key.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tvm.target import Target, codegen

from ...kernels.scalars import next_power_of_two
from ..targets import architecture


@dataclass(frozen=True)
class Costs:
    """What the planners compare. All come from an AMD Zen 5, and serve every CPU."""

    # Break-evens, from timing the sparse and the dense kernel on one layer as its density rises.
    # Each is the share of nonzero weights below which skipping zeros wins.
    sparse_with_many_pixels: float = 0.58
    sparse_with_one_row: float = 0.13  # The dense weights come from beyond the L2 cache.
    sparse_with_one_cached_row: float = 0.06
    sparse_with_one_row_of_blocks: float = 0.35  # The nonzeros come in runs of 4 or more.

    # The rest are fitted: set for the least total time of the models that were tuned on.
    # In vector loads, the unit of a sparse kernel's time:
    dense_weight: float = 0.7  # one weight of the dense kernel, per vector of pixels
    l1_miss: float = 0.55  # what a load adds when it misses the L1 cache
    sparse_row: float = 6  # starting and ending a row of weights
    # In dense weights of the same type, which is the unit of a strip's time:
    strip_nonzero: float = 2.4
    strip_line: float = 8  # transposing one channel into a strip, or out of it
    layout_change: float = 16  # converting one channel between planes and rows
    # As a share of a band's arithmetic:
    band_weights: float = 8  # reading the weights, for a band of one pixel
    band_halo: float = 0.3  # loading the rows that a depthwise window shares, for a band of one row
    band_in_l2: float = 0.1  # per L2 cache of scratch memory
    band_past_l2: float = 0.3  # the same again, for what exceeds `l2_share`
    l2_share: float = 0.6  # of the L2 cache, that scratch memory can count on
    # In element visits, the unit of `Kernel.threaded`'s work:
    planar_product: float = 1 / 2  # high, since a lone thread would read other cores' caches
    planar_word: int = 16  # moving a word between planes, high for the same reason
    row_product: float = 1 / 8
    # A ratio: row-major wins once vectors across pixels are this much emptier than across channels.
    planar_fill: float = 0.82


@dataclass(frozen=True)
class Machine:
    name: str
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    # The rows and vectors of a dense product's accumulators, by the channels in a lane.
    planar_tiles: Mapping[int, tuple[int, int]]
    row_tiles: Mapping[int, tuple[int, int]]
    # The vectors in a line of a strip and the output channels in a group, likewise.
    strip_tiles: Mapping[int, tuple[int, int]]
    sparse_vectors: int  # the most accumulators that one nonzero feeds
    multiplies_pairs: bool  # whether one instruction multiplies and adds pairs of int16
    quad_dtype: str = ""  # of the bytes that one multiplies and adds in fours, if any does
    # A target does not tell its caches, so these are the smallest in common use.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    threads: int = 1  # to plan for; the code runs on any number
    costs: Costs = Costs()

    def lanes_for(self, count: int) -> int:
        """The length of the shortest vector that holds `count` words, or else of the longest."""
        return min(self.lanes, max(4, next_power_of_two(count)))


AVX2 = Machine(
    "avx2",
    lanes=8,
    registers=16,
    planar_tiles={1: (4, 3), 2: (4, 2), 4: (4, 3)},
    row_tiles={1: (6, 2), 2: (4, 2), 4: (6, 2)},
    strip_tiles={1: (4, 2), 2: (2, 2), 4: (1, 2)},
    sparse_vectors=12,
    multiplies_pairs=True,
)
AVX512 = Machine(
    "avx512",
    lanes=16,
    registers=32,
    planar_tiles={1: (6, 4), 2: (6, 4), 4: (8, 3)},
    row_tiles={1: (6, 4), 2: (6, 4), 4: (6, 4)},
    strip_tiles={1: (4, 3), 2: (2, 2), 4: (1, 2)},
    sparse_vectors=8,
    multiplies_pairs=True,
)
NEON = Machine(
    "neon",
    lanes=4,
    registers=32,
    planar_tiles={1: (6, 4), 2: (4, 4), 4: (8, 3)},
    row_tiles={1: (6, 4), 2: (4, 4), 4: (6, 4)},
    strip_tiles={1: (8, 2), 2: (4, 2), 4: (2, 2)},
    sparse_vectors=16,
    multiplies_pairs=False,
)
_SMALL_TILES = {1: (4, 2), 2: (4, 2)}
SSE2 = replace(AVX2, name="sse2", lanes=4, planar_tiles=_SMALL_TILES, row_tiles=_SMALL_TILES)
GENERIC = replace(SSE2, name="generic", multiplies_pairs=False)


@functools.lru_cache(maxsize=8)
def machine_for(target: Target, threads: int = 1) -> Machine:
    """`target` is an LLVM target."""

    def has(feature: str) -> bool:
        return bool(codegen.target_has_features(feature, target))

    if architecture(target) == "aarch64":
        machine = replace(NEON, quad_dtype="int8" * has("dotprod"))
    elif architecture(target) != "x86_64":
        machine = GENERIC
    elif has("avx512bw"):
        machine = replace(AVX512, quad_dtype="uint8" * has("avx512vnni"))
    else:
        machine = replace(AVX2, quad_dtype="uint8" * has("avxvnni")) if has("avx2") else SSE2
    return replace(machine, threads=threads)
