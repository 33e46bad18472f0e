"""What the kernels know of each instruction set. Tile sizes and thresholds live here as data."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tvm.target import Target, codegen

from ..targets import architecture, resolve_target


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    # Rows and vectors of a dense product's accumulators: channel-major, by the channels in a
    # lane, and row-major.
    tiles: Mapping[int, tuple[int, int]]
    row_tile: tuple[int, int]
    sparse_vectors: int  # the most accumulators that one nonzero feeds
    sparse_below: float  # the density under which skipping zeros wins, with many columns
    multiplies_pairs: bool  # whether one instruction multiplies and adds pairs of int16
    multiplies_quads: bool = False  # the same for four bytes
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10


AVX2 = Isa(
    "avx2",
    lanes=8,
    registers=16,
    tiles={1: (4, 3), 2: (4, 2), 4: (4, 3)},
    row_tile=(6, 2),
    sparse_vectors=12,
    sparse_below=0.58,
    multiplies_pairs=True,
)
_ROOMY = replace(AVX2, registers=32, tiles={1: (6, 4), 2: (6, 4), 4: (8, 3)}, row_tile=(6, 4))
AVX512 = replace(_ROOMY, name="avx512", lanes=16, sparse_vectors=8)
NEON = replace(
    _ROOMY,
    name="neon",
    lanes=4,
    sparse_vectors=16,
    tiles={1: (6, 4), 2: (4, 4)},
    multiplies_pairs=False,
)
SSE2 = replace(AVX2, name="sse2", lanes=4, tiles={1: (4, 2), 2: (4, 2)}, row_tile=(4, 2))
GENERIC = replace(SSE2, name="generic", multiplies_pairs=False)


def current_isa() -> Isa:
    """The table for the target being built, or for this CPU outside a build."""
    target = Target.current(allow_none=True)
    on_cpu = target is not None and target.kind.name == "llvm"
    return _isa_of(target if on_cpu else resolve_target("llvm"))


@functools.lru_cache(maxsize=8)
def _isa_of(target: Target) -> Isa:
    if architecture(target) == "aarch64":
        return NEON
    if architecture(target) != "x86_64":
        return GENERIC
    if codegen.target_has_features("avx512bw", target):
        return replace(AVX512, multiplies_quads=codegen.target_has_features("avx512vnni", target))
    if codegen.target_has_features("avx2", target):
        return replace(AVX2, multiplies_quads=codegen.target_has_features("avxvnni", target))
    return SSE2
