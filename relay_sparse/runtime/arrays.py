"""Checks and conversions for the arrays that users pass in."""

from typing import TYPE_CHECKING, Any

import numpy as np

from . import strings
from .manifest import COMPLEX, COMPLEX_BITS, TensorSpec, describe

if TYPE_CHECKING:
    from tvm.runtime import Tensor


def checked(value: Any, spec: TensorSpec, key: str) -> Any:
    """`value` as an array or TVM tensor that fits `spec`.

    Python numbers and lists have no dtype of their own, so they are converted. Arrays are not.
    """
    if spec.dtype == strings.STRING:
        return _checked_strings(value, spec, key)
    if not hasattr(value, "dtype"):
        value = convert_safely(np.asarray(value), spec.dtype, key)
    elif not hasattr(value, "copyto"):  # As a TVM tensor has.
        value = np.asarray(value)
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
    problem = None
    if not spec.accepts(value.shape):
        problem = ValueError
    elif str(value.dtype) != spec.dtype:
        problem = DtypeError
    if problem:
        found = describe(value.dtype, value.shape)
        raise problem(f"input {key!r} must be {spec.describe()}, got {found}")
    return value.view(COMPLEX_BITS) if spec.dtype == COMPLEX else value


def _checked_strings(value: Any, spec: TensorSpec, key: str) -> np.ndarray:
    try:
        rows = strings.encode(value.numpy() if isinstance(value, StringTensor) else value)
    except TypeError as error:
        raise DtypeError(f"input {key!r} must be {spec.describe()}: {error}") from None
    if not spec.accepts(rows.shape[:-1]):
        found = describe(spec.dtype, rows.shape[:-1])
        raise ValueError(f"input {key!r} must be {spec.describe()}, got {found}")
    return rows


class StringTensor:
    """Stands in for a TVM tensor of strings."""

    dtype = strings.STRING

    def __init__(self, rows: "Tensor") -> None:
        self.rows = rows
        self.shape = tuple(rows.shape)[:-1]

    def numpy(self) -> np.ndarray:
        return strings.decode(self.rows.numpy())


class ComplexTensor:
    """Stands in for a TVM tensor of complex numbers."""

    dtype = COMPLEX

    def __init__(self, bits: "Tensor") -> None:
        self.bits = bits
        self.shape = bits.shape

    def numpy(self) -> np.ndarray:
        return self.bits.numpy().view(COMPLEX)

    def copyto(self, target: Any) -> "ComplexTensor":
        return ComplexTensor(self.bits.copyto(target))


class DtypeError(TypeError, ValueError):
    """An array holds the wrong kind of number."""


def convert_safely(array: np.ndarray, dtype: str, key: str) -> np.ndarray:
    """Convert between float widths, or from Python's or NumPy's default integers, without loss.

    Floats may round but not overflow. Conversions that suggest a missing step, such as raw uint8
    pixels for a float input or real numbers for a quantised one, are refused.
    """
    if dtype == strings.STRING:
        rows = _checked_strings(array, TensorSpec(key, None, None, dtype), key)
        return array if array.dtype.kind == "S" else strings.decode(rows)
    wanted = np.dtype(dtype)
    if array.dtype.name == dtype or (array.size == 0 and array.dtype.kind in "iuf"):
        return array.astype(wanted, copy=False)
    refusal = f"input {key!r} must be {dtype}, got {array.dtype.name}"
    kinds = array.dtype.kind + wanted.kind
    if kinds not in ("ff", "cc", "fc", "ii", "iu", "ui", "uu") and array.dtype.name != "int64":
        hint = "; quantise or round it first" if kinds in ("fi", "fu") else "; convert it first"
        raise DtypeError(refusal + hint)
    if array.dtype.itemsize == wanted.itemsize == 1:
        raise DtypeError(f"{refusal}; the two have different zero points, so convert it first")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(wanted)
        if array.dtype.kind in "fc":
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = (converted.real.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if lost.any():
        raise DtypeError(f"{refusal} with a value that does not fit: {array[lost].flat[0]}")
    return converted
