"""The weights of a row-major product, packed so that a tile of any shape can read them.

Each vector of columns is stored by itself, a word of input channels after another. Weights that
are narrower than the arithmetic's parts share them, as fields. For 4 bits in bytes and groups of 8:

    stored word      0  1  2  3 | 4  5  6  7 | ...
    field 0 (high)   0  1  2  3 | 8  9 10 11 |       the words of input channels
    field 1 (low)    4  5  6  7 |12 13 14 15 |
"""

import math

import numpy as np
from tvm import tirx

from ....kernels.scalars import Expr, estimate, vector_dtype
from ....layers.product import Convolution
from ..arithmetic import Arithmetic
from ..packing import Constants
from .tiling import Tiling

_GROUP = 32  # words; a group is read once per field, so it should stay in the L1 cache


class PackedWeights:
    """The depth is read in runs of `run` words, each made of whole groups of `group` words."""

    def __init__(
        self,
        layer: Convolution,
        arithmetic: Arithmetic,
        tiling: Tiling,
        constants: Constants,
        run: int,
    ) -> None:
        columns, self._lanes = layer.output.channels, tiling.lanes
        by_tap = layer.weights.reshape(columns, layer.window.taps, -1)
        words = arithmetic.words(by_tap).reshape(columns, -1)
        self.size, self._part_bits = words.size, 32 // arithmetic.pack
        self._bits = _field_bits(layer, arithmetic, run)
        self.fields = self._part_bits // self._bits
        self.group = math.gcd(run, _GROUP) if self.fields > 1 else run
        # A byte has no arithmetic shift, so its field stays in the high bits.
        self.excess_bits = self._part_bits - self._bits if arithmetic.pack == 4 else 0
        if self.fields > 1:
            words = self._joined(words)
        # An odd pitch keeps a tile's vectors in different cache sets.
        self._pitch = words.shape[1] | 1
        packed = np.zeros((tiling.all_vectors, self._pitch, tiling.lanes), words.dtype)
        for vector, left in enumerate(map(tiling.column, range(tiling.all_vectors))):
            packed[vector, : words.shape[1]] = words[left : left + tiling.lanes].T
        self._table = constants.weights.add(packed)

    def _joined(self, words: np.ndarray) -> np.ndarray:
        parts = words.view(f"uint{self._part_bits}") & (2**self._bits - 1)
        fields = parts.reshape(
            len(words), -1, self.fields, self.group // self.fields * 32 // self._part_bits
        )
        joined = np.zeros_like(fields[:, :, 0])
        for field in range(self.fields):
            joined |= fields[:, :, field] << (self._part_bits - self._bits * (field + 1))
        return joined.reshape(len(words), -1).view(np.int32)

    def prefetch(self, vector: Expr, stored_word: Expr) -> None:
        self._table.prefetch((vector * self._pitch + stored_word) * self._lanes)

    def load(self, vector: Expr, stored_word: Expr, field: int) -> Expr:
        """A word for each column; each weight in it is 2 ** `excess_bits` times too large."""
        lanes, words = self._lanes, vector_dtype("int32", self._lanes)
        stored = self._table.load((vector * self._pitch + stored_word) * lanes, lanes)
        if self.fields == 1:
            return stored
        raised = tirx.reinterpret(vector_dtype("uint32", lanes), stored) << (field * self._bits)
        if self.excess_bits:
            mask = tirx.const((0xFF00 >> self._bits & 0xFF) * 0x01010101, "uint32")
            return tirx.reinterpret(words, raised & mask)
        halves = tirx.reinterpret(vector_dtype("int16", 2 * lanes), raised)
        return tirx.reinterpret(words, halves >> tirx.const(16 - self._bits, "int16"))


def _field_bits(layer: Convolution, arithmetic: Arithmetic, run: int) -> int:
    """The narrowest fields that hold the weights, and of which a run fills whole words."""
    part_bits = 32 // arithmetic.pack
    if not (layer.quantized and layer.quantized.is_int8):
        return part_bits
    # Widening bytes to pairs in the loop pays only where reading them is the cost.
    if layer.quantized.weight_bits == 8 and not is_one_row(layer):
        return part_bits
    widths = (bits for bits in (2, 4, 8, 16) if bits >= layer.quantized.weight_bits)
    return next(bits for bits in widths if run % (part_bits // bits) == 0)


def is_one_row(layer: Convolution) -> bool:
    return estimate(layer.output.batch, layer.output.pixels) == 1
