"""A kernel's build-time data, packed into one tensor of 32-bit words."""

import numpy as np
from tvm import tirx

from ...kernels.builder import Array
from ...kernels.scalars import Expr, round_up, vector_dtype

_LINE_WORDS = 16


class Constants:
    """Filled while a kernel is planned; `array` is set when its statements are written."""

    array: Array

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = [np.zeros(_LINE_WORDS, np.int32)]
        self._size = _LINE_WORDS

    def add(self, values: np.ndarray) -> "Table":
        dtype = "float32" if values.dtype.kind == "f" else "int32"
        words = np.ascontiguousarray(values, dtype).reshape(-1).view(np.int32)
        table = Table(self, self._size, dtype)
        padded = round_up(words.size, _LINE_WORDS)
        self._parts += [words, np.zeros(padded - words.size, np.int32)]
        self._size += padded
        return table

    def packed(self) -> np.ndarray:
        return np.concatenate(self._parts)


class Table:
    def __init__(self, constants: Constants, start: int, dtype: str) -> None:
        self._constants, self._start, self._dtype = constants, start, dtype

    def load(self, position: Expr, lanes: int = 1, dtype: str | None = None) -> Expr:
        words = self._constants.array.load(position + self._start, lanes)
        dtype = dtype or self._dtype
        return words if dtype == "int32" else tirx.reinterpret(vector_dtype(dtype, lanes), words)

    __getitem__ = load

    def prefetch(self, position: Expr) -> None:
        self._constants.array.prefetch(position + self._start)
