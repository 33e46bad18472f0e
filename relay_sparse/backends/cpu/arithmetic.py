"""What a 32-bit lane holds: one float32, or neighbouring channels of a quantised tensor.

One kernel source serves every kind. A quantised value is stored less an origin.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ...kernels.builder import Array
from ...kernels.scalars import Expr, lanes_of, round_up, splat, vector_dtype
from ...layers.layer import Layer
from .machine import Machine
from .tiles import multiply_add

_PAIR_MULTIPLY = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


@dataclass(frozen=True)
class Arithmetic:
    """float32."""

    machine: Machine

    pack = 1  # channels in a lane
    dtype = "float32"
    part_dtype = "float32"  # of one channel

    def mac(self, total: Expr, activations: Expr, weights: Expr) -> Expr:
        """`total` plus the products of the channels in each lane."""
        return multiply_add(total, activations, weights)

    def join(self, channels: Sequence[Expr]) -> Expr:
        return channels[0]

    def split(self, word: Expr) -> list[Expr]:
        return [word]

    def word(self, parts: Array, number: Expr, lanes: int = 1) -> Expr:
        """The words from `number` on, of an array of `part_dtype`."""
        loaded = parts.load(number * self.pack, lanes * self.pack)
        words = vector_dtype(self.dtype, lanes)
        return loaded if self.pack == 1 else tirx.reinterpret(words, loaded)

    def words(self, weights: np.ndarray) -> np.ndarray:
        """Pack the last axis into lanes."""
        return weights

    def origin(self, zero_point: Expr) -> Expr:
        return zero_point

    def stored_zero(self, layer: Layer) -> int:
        """What a real zero of the layer's input is stored as."""
        zero_point = layer.quantized.input_zero_point if layer.quantized else 0
        return zero_point - self.origin(zero_point)

    def zero(self, lanes: int) -> Expr:
        return splat(tirx.const(0, self.dtype), lanes)

    def padded(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """With zeros added, so that the channels along `axis` fill whole lanes."""
        widths = [(0, 0)] * values.ndim
        widths[axis] = (0, round_up(values.shape[axis], self.pack) - values.shape[axis])
        return np.pad(values, widths) if widths[axis][1] else values


class PairArithmetic(Arithmetic):
    """Two int16, centred on the zero point."""

    pack = 2
    dtype = "int32"
    part_dtype = "int16"

    def mac(self, total: Expr, activations: Expr, weights: Expr) -> Expr:
        lanes = lanes_of(total)
        if not (self.machine.multiplies_pairs and lanes in _PAIR_MULTIPLY):
            (a0, a1), (b0, b1) = self.split(activations), self.split(weights)
            return total + a0 * b0 + a1 * b1
        # Where the CPU has VNNI, LLVM joins the multiply and the add into vpdpwssd.
        halves = [
            tirx.reinterpret(vector_dtype("int16", 2 * lanes), word)
            for word in (activations, weights)
        ]
        return total + tirx.call_llvm_pure_intrin(
            vector_dtype("int32", lanes), _PAIR_MULTIPLY[lanes], *halves
        )

    def join(self, channels: Sequence[Expr]) -> Expr:
        return (channels[0] & 0xFFFF) | (channels[1] << 16)

    def split(self, word: Expr) -> list[Expr]:
        return [(word << 16) >> 16, word >> 16]

    def words(self, weights: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.padded(weights, -1), np.int16).view(np.int32)


class QuadArithmetic(Arithmetic):
    """Four unsigned bytes, which VNNI multiplies by four signed weights at once."""

    pack = 4
    dtype = "int32"
    part_dtype = "uint8"

    def mac(self, total: Expr, activations: Expr, weights: Expr) -> Expr:
        lanes = lanes_of(total)
        return tirx.call_llvm_pure_intrin(
            vector_dtype("int32", lanes),
            f"llvm.x86.avx512.vpdpbusd.{32 * lanes}",
            total,
            tirx.reinterpret(vector_dtype("uint8", 4 * lanes), activations),
            tirx.reinterpret(vector_dtype("int8", 4 * lanes), weights),
        )

    def join(self, channels: Sequence[Expr]) -> Expr:
        # TVM refuses to fold a constant into the sign bit of a signed integer.
        lanes = lanes_of(channels[0])
        a, b, c, d = (part.astype(vector_dtype("uint32", lanes)) for part in channels)
        return tirx.reinterpret(vector_dtype("int32", lanes), (a | b << 8) | (c << 16 | d << 24))

    def split(self, word: Expr) -> list[Expr]:
        return [(word >> shift) & 0xFF for shift in (0, 8, 16, 24)]

    def words(self, weights: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.padded(weights, -1), np.int8).view(np.int32)

    def origin(self, zero_point: Expr) -> Expr:
        return -128


class SignedQuadArithmetic(QuadArithmetic):
    """Four signed bytes, for Arm's `sdot`."""

    part_dtype = "int8"

    def mac(self, total: Expr, activations: Expr, weights: Expr) -> Expr:
        quads = (tirx.reinterpret("int8x16", word) for word in (activations, weights))
        return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, *quads)

    def join(self, channels: Sequence[Expr]) -> Expr:
        return super().join([part & 0xFF for part in channels])

    def split(self, word: Expr) -> list[Expr]:
        return [(byte ^ 0x80) - 0x80 for byte in super().split(word)]

    def origin(self, zero_point: Expr) -> Expr:
        return 0


def arithmetic_of(layer: Layer, machine: Machine) -> Arithmetic:
    if layer.quantized is None:
        return Arithmetic(machine)
    if not (layer.quantized.is_int8 and machine.quad_dtype):
        return PairArithmetic(machine)
    return (SignedQuadArithmetic if machine.quad_dtype == "int8" else QuadArithmetic)(machine)
