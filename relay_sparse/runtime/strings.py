"""String tensors as compiled code sees them: uint8, with one more axis than the model declares.

Each row along that axis holds a string's bytes, then END, then zeros:

    [b"ab", b""]  ->  [[97, 98, 1], [1, 0, 0]]

So the axis may have any length that fits, and strings may contain or end in zero bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

STRING = "string"
STORAGE = "uint8"
END = b"\x01"
_END_ARRAY = np.array(END)


def encode(strings: Any) -> np.ndarray:
    """The rows of an array or nested list of bytes or str. A str becomes UTF-8."""
    if not isinstance(strings, np.ndarray):
        strings = np.array(strings, object)
    if strings.dtype.kind == "S":
        ended = np.add(strings.ravel(), _END_ARRAY)
    else:
        values = strings.ravel().tolist()
        ended = np.array([(x if type(x) is bytes else _as_bytes(x)) + END for x in values], "S")
    return np.ndarray((*strings.shape, ended.itemsize), np.uint8, ended)


def encoder_into(rows: np.ndarray) -> Callable[[np.ndarray], Any]:
    """Overwrites `rows` from a bytes array with the dtype and shape of the one they encode."""
    ended = rows.view(f"S{rows.shape[-1]}")[..., 0]
    return lambda strings: np.add(strings, _END_ARRAY, ended)


def decode(rows: np.ndarray) -> np.ndarray:
    """An array of bytes objects."""
    ended = np.ascontiguousarray(rows).view(f"S{rows.shape[-1]}").ravel().tolist()
    return np.array([each[:-1] for each in ended], object).reshape(rows.shape[:-1])


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, bytes):
        raise TypeError(f"a string must be bytes or str, not {type(value).__name__}")
    return value
