"""What the kernels know of each instruction set. Tile sizes and thresholds live here as data."""

import functools
from dataclasses import dataclass

from tvm.target import Target, codegen

from ...targets import architecture, resolve_target


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    dense_tile: tuple[int, int]  # rows and vectors of a dense product's accumulators
    sparse_vectors: int  # the most accumulators that one nonzero feeds
    sparse_below: float  # the density under which skipping zeros wins, with many columns
    gather_below: float  # the same with one column, where each nonzero is a scalar load
    pair_multiply: str | None  # the LLVM intrinsic that multiplies and adds pairs of int16
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10


AVX512 = Isa(
    "avx512", 16, 32, (6, 4), 8, 0.55, 0.15, "llvm.x86.avx512.pmaddw.d.512", 32 << 10, 1 << 20
)
AVX2 = Isa("avx2", 8, 16, (4, 3), 12, 0.55, 0.2, "llvm.x86.avx2.pmadd.wd")
NEON = Isa("neon", 4, 32, (6, 4), 16, 0.45, 0.2, None)
SSE2 = Isa("sse2", 4, 16, (4, 2), 8, 0.55, 0.2, "llvm.x86.sse2.pmadd.wd")
GENERIC = Isa("generic", 4, 16, (4, 2), 8, 0.5, 0.2, None)


def current_isa() -> Isa:
    """The table for the target being built, or for this CPU outside a build."""
    target = Target.current(allow_none=True)
    on_cpu = target is not None and target.kind.name == "llvm"
    return _isa_of(str(target if on_cpu else resolve_target("llvm")))


@functools.cache
def _isa_of(description: str) -> Isa:
    target = Target(description)
    if architecture(target) == "aarch64":
        return NEON
    if architecture(target) != "x86_64":
        return GENERIC
    if codegen.target_has_features("avx512bw", target):
        return AVX512
    return AVX2 if codegen.target_has_features("avx2", target) else SSE2
