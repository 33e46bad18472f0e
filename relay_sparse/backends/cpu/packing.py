"""A kernel's build-time data, packed into tensors of 32-bit words."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, tirx

from ...kernels.builder import Array, Kernel
from ...kernels.scalars import Expr, floor_power_of_two, round_up, vector_dtype
from .calls import call_kernel

LINE_WORDS = 16  # in a cache line


def coarse(size: int) -> int:
    """`size` rounded up by at most an eighth. Layers that differ only in where their zeros are
    then get the same code, which is compiled once."""
    return round_up(size, floor_power_of_two(size // 8))


class Packed:
    """Filled while a kernel is planned; `array` is set when its statements are written."""

    array: Array

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self.size = 0

    def add(self, values: np.ndarray, is_ragged: bool = False) -> "Table":
        """The length of a ragged table follows from the values, as a sparse matrix's does."""
        dtype = "float32" if values.dtype.kind == "f" else "int32"
        words = np.ascontiguousarray(values, dtype).reshape(-1).view(np.int32)
        table = Table(self, self.size, dtype)
        padded = round_up(max(coarse(words.size) if is_ragged else words.size, 1), LINE_WORDS)
        self._parts += [words, np.zeros(padded - words.size, np.int32)]
        self.size += padded
        return table

    def tensor(self) -> relax.Expr:
        return relax.const(np.concatenate(self._parts))


class Table:
    def __init__(self, packed: Packed, start: int, dtype: str) -> None:
        self._packed, self._start, self._dtype = packed, start, dtype

    def load(self, position: Expr, lanes: int = 1, dtype: str | None = None) -> Expr:
        words = self._packed.array.load(position + self._start, lanes)
        dtype = dtype or self._dtype
        return words if dtype == "int32" else tirx.reinterpret(vector_dtype(dtype, lanes), words)

    __getitem__ = load

    def prefetch(self, position: Expr) -> None:
        self._packed.array.prefetch(position + self._start)


class Constants:
    """`weights` holds what the model gives, and `tables` what follows from the input's size.

    TVM stores equal constants once, so builds of a layer for several sizes share its weights.
    """

    def __init__(self) -> None:
        self.weights, self.tables = Packed(), Packed()

    def call(
        self,
        builder: relax.BlockBuilder,
        name: str,
        inputs: Sequence[relax.Expr],
        shape: Sequence[Expr],
        dtype: str,
        body: Callable[..., None],
        *extents: Expr,
    ) -> relax.Call:
        """As `call_kernel`, for a `body` that reads these constants."""
        used = [packed for packed in (self.weights, self.tables) if packed.size]

        def with_constants(k: Kernel, *arguments: Expr) -> None:
            arrays = arguments[len(extents) :]
            for packed, array in zip(used, arrays, strict=False):
                packed.array = array
            body(k, *arguments[: len(extents)], *arrays[len(used) :])

        tensors = [*(packed.tensor() for packed in used), *inputs]
        return call_kernel(builder, name, tensors, shape, dtype, with_constants, *extents)
