"""What a 32-bit lane holds: one float32, or two neighbouring channels of a quantised tensor.

Quantised values are kept as int16 with the zero point taken off, so padding is zero in both cases
and one kernel source serves both.
"""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from ..layers import Layer
from ..scalars import Expr, lanes_of, round_up, splat, vector_dtype
from .isa import current_isa
from .tiles import multiply_add

_PAIR_MULTIPLY = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


class Arithmetic:
    """float32."""

    pack = 1  # channels in a lane
    dtype = "float32"

    def mac(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """`total` plus the products of the channels in each lane."""
        return multiply_add(total, a, b)

    def join(self, channels: Sequence[Expr]) -> Expr:
        return channels[0]

    def split(self, word: Expr) -> list[Expr]:
        return [word]

    def words(self, values: np.ndarray) -> np.ndarray:
        """Pack the last axis into lanes."""
        return values

    def zero(self, lanes: int) -> Expr:
        return splat(tirx.const(0, self.dtype), lanes)

    def padded(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """With zeros added, so that the channels along `axis` fill whole lanes."""
        widths = [(0, 0)] * values.ndim
        widths[axis] = (0, round_up(values.shape[axis], self.pack) - values.shape[axis])
        return np.pad(values, widths) if widths[axis][1] else values


class PairArithmetic(Arithmetic):
    pack = 2
    dtype = "int32"

    def mac(self, total: Expr, a: Expr, b: Expr) -> Expr:
        lanes = lanes_of(total)
        if not (current_isa().multiplies_pairs and lanes in _PAIR_MULTIPLY):
            (a0, a1), (b0, b1) = self.split(a), self.split(b)
            return total + a0 * b0 + a1 * b1
        # Where the CPU has VNNI, LLVM joins the multiply and the add into vpdpwssd.
        halves = [tirx.reinterpret(vector_dtype("int16", 2 * lanes), word) for word in (a, b)]
        return total + tirx.call_llvm_pure_intrin(
            vector_dtype("int32", lanes), _PAIR_MULTIPLY[lanes], *halves
        )

    def join(self, channels: Sequence[Expr]) -> Expr:
        return (channels[0] & 0xFFFF) | (channels[1] << 16)

    def split(self, word: Expr) -> list[Expr]:
        return [(word << 16) >> 16, word >> 16]

    def words(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.padded(values, -1), np.int16).view(np.int32)


FLOATS, PAIRS = Arithmetic(), PairArithmetic()


def arithmetic_of(layer: Layer) -> Arithmetic:
    return FLOATS if layer.quantization is None else PAIRS
