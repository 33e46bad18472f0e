"""CSR arrays, and their placeholders for tensor expressions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import tvm
from tvm import te, tirx

from ..kernels.csr import Csr
from ..kernels.scalars import INDEX
from ..runtime.threads import Backoff, resolve_threads
from . import csr_products

# One per number of threads, so that a new array knows what the last one learnt about the load.
_backoff = functools.cache(Backoff)


class CSRNDArray:
    """A CSR matrix on a device. Unsorted and repeated columns mean what they mean in SciPy."""

    stype = "csr"
    __array_ufunc__ = None  # `x @ A` is then a TypeError, not an array of objects.

    def __init__(
        self, source_array: Any, device: Any = None, shape: Sequence[int] | None = None
    ) -> None:
        parts, self.shape = _parts(source_array, shape)
        _validate(parts, self.shape)
        self.device = tvm.cpu() if device is None else device
        self.data, self.indices, self.indptr = (
            tvm.runtime.tensor(part, self.device) for part in parts
        )
        self.dtype = str(parts.data.dtype)
        self._index_dtype = str(parts.indices.dtype)
        self._default_threads = resolve_threads(None)
        self._on_cpu = self.device == tvm.cpu()

    @property
    def nnz(self) -> int:
        return int(self.data.shape[0])

    def to_scipy(self) -> scipy.sparse.csr_array:
        parts = (self.data.numpy(), self.indices.numpy(), self.indptr.numpy())
        return scipy.sparse.csr_array(parts, shape=self.shape)

    def numpy(self) -> np.ndarray:
        """The dense matrix."""
        dense = np.zeros(self.shape, self.dtype)  # SciPy has no float16.
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.indptr.numpy()))
        np.add.at(dense, (rows, self.indices.numpy()), self.data.numpy())
        return dense

    asnumpy = numpy

    def dot(self, other: Any, threads: int | None = None) -> np.ndarray:
        """The product with a vector or a matrix, in the dtype that NumPy would choose."""
        x = other.numpy() if isinstance(other, tvm.runtime.Tensor) else np.asarray(other)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(
                f"cannot multiply a matrix of shape {self.shape} by an array of shape {x.shape}"
            )
        dtype, working = _product_dtypes(self.dtype, x.dtype)
        if not x.size * self.shape[0]:  # NumPy gives an empty array strides that TVM refuses.
            return np.zeros((self.shape[0], *x.shape[1:]), dtype)
        data = (
            self.data
            if working == self.dtype
            else tvm.runtime.tensor(self.data.numpy().astype(working), self.device)
        )
        # DLPack cannot share a read-only array.
        x = x if x.flags.carray and x.dtype == working else np.array(x, working, order="C")
        if not self._on_cpu:
            columns = tvm.runtime.tensor(x if x.ndim == 2 else x[:, None], self.device)
            kernel = csr_products.on_gpu(self.device, working, self._index_dtype)
            result = kernel(data, self.indices, self.indptr, columns).numpy()
            return result.reshape(self.shape[0], *x.shape[1:]).astype(dtype, copy=False)
        kernel = csr_products.on_cpu(working, self._index_dtype, x.ndim)
        result = np.empty((self.shape[0], *x.shape[1:]), working)
        backoff = _backoff(self._default_threads if threads is None else resolve_threads(threads))
        backoff.run(kernel, data, self.indices, self.indptr, x, result)
        return result.astype(dtype, copy=False)

    __matmul__ = dot

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, dtype={self.dtype}, nnz={self.nnz}, device={self.device}"
        return f"CSRNDArray({fields})"


def array(
    source_array: Any, device: Any = None, shape: Sequence[int] | None = None, stype: str = "csr"
) -> CSRNDArray:
    """From a dense matrix, any SciPy sparse matrix, or `(data, indices, indptr)` with `shape`."""
    _check_stype(stype)
    return CSRNDArray(source_array, device, shape)


class CSRPlaceholder:
    """`te` placeholders for a CSR matrix. `data` may be replaced by a tensor computed from it."""

    stype = "csr"

    def __init__(
        self, shape: Sequence[Any], nonzeros: Any, dtype: str, name: str, index_dtype: str
    ) -> None:
        if len(shape) != 2:
            raise ValueError(f"a CSR matrix has two extents, not {len(shape)}")
        self.shape, self.dtype, self.name = tuple(shape), dtype, name
        self.data = te.placeholder((nonzeros,), dtype, f"{name}_data")
        self.indices = te.placeholder((nonzeros,), index_dtype, f"{name}_indices")
        self.indptr = te.placeholder((shape[0] + 1,), index_dtype, f"{name}_indptr")


def placeholder(
    shape: Sequence[Any],
    nonzeros: Any = None,
    dtype: str | None = None,
    name: str = "placeholder",
    stype: str | None = None,
    index_dtype: str = "int32",
) -> CSRPlaceholder:
    """Extents may be symbolic; without `nonzeros`, the count of stored entries is."""
    _check_stype(stype or "csr")
    count = tirx.Var("nonzeros", INDEX) if nonzeros is None else nonzeros
    return CSRPlaceholder(shape, count, dtype or "float32", name, index_dtype)


def _check_stype(stype: str) -> None:
    if stype != "csr":
        raise NotImplementedError(f'stype must be "csr", not {stype!r}')


def _as_numpy(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)


def _parts(source: Any, shape: Sequence[int] | None) -> tuple[Csr, tuple[int, ...]]:
    if isinstance(source, tuple):
        if len(source) != 3 or shape is None:
            raise ValueError("give (data, indices, indptr) together with shape=(rows, columns)")
        parts, found = [*map(_as_numpy, source)], shape
    elif isinstance(source, CSRNDArray) or scipy.sparse.issparse(source):
        matrix = source if isinstance(source, CSRNDArray) else source.tocsr()
        parts, found = [_as_numpy(getattr(matrix, field)) for field in Csr._fields], matrix.shape
    else:
        dense = _as_numpy(source)
        if dense.ndim != 2:
            raise ValueError(f"a CSR matrix has two extents, not shape {dense.shape}")
        rows, columns = np.nonzero(dense)
        index = np.int32 if max(*dense.shape, rows.size) < 1 << 31 else np.int64
        indptr = np.searchsorted(rows, np.arange(len(dense) + 1))
        parts, found = (
            [dense[rows, columns], columns.astype(index), indptr.astype(index)],
            dense.shape,
        )
    if shape is not None and tuple(shape) != tuple(found):
        raise ValueError(f"shape is {tuple(shape)} but the matrix has shape {tuple(found)}")
    data, indices, indptr = parts
    for label, part in (("indices", indices), ("indptr", indptr)):
        if part.size and part.dtype.kind not in "iu":
            raise ValueError(f"{label} must hold integers, not {part.dtype}")
    index = np.int32 if all(np.can_cast(part.dtype, np.int32) for part in parts[1:]) else np.int64
    return Csr(data, indices.astype(index, copy=False), indptr.astype(index, copy=False)), tuple(
        map(int, found)
    )


def _validate(parts: Csr, shape: tuple[int, ...]) -> None:
    data, indices, indptr = parts
    if len(shape) != 2 or min(shape) < 0:
        raise ValueError(f"shape must be two extents of zero or more, not {shape}")
    if data.dtype.kind not in "biuf":
        raise ValueError(f"data must hold real numbers, not {data.dtype}")
    for label, part in zip(Csr._fields, parts, strict=True):
        if part.ndim != 1:
            raise ValueError(f"{label} must be a vector, not of shape {part.shape}")
    if len(data) != len(indices):
        raise ValueError(f"data has {len(data)} entries but indices has {len(indices)}")
    if len(indptr) != shape[0] + 1:
        raise ValueError(
            f"indptr has {len(indptr)} entries but {shape[0]} rows need {shape[0] + 1}"
        )
    if indptr[0] != 0 or indptr[-1] != len(data):
        raise ValueError(
            f"indptr must run from 0 to {len(data)}, not from {indptr[0]} to {indptr[-1]}"
        )
    if (drops := np.flatnonzero(indptr[1:] < indptr[:-1])).size:
        raise ValueError(f"indptr decreases at row {drops[0]}")
    if (strays := np.flatnonzero((indices < 0) | (indices >= shape[1]))).size:
        raise ValueError(
            f"indices[{strays[0]}] is {indices[strays[0]]}, outside the {shape[1]} columns"
        )


@functools.cache
def _product_dtypes(sparse: str, dense: np.dtype) -> tuple[np.dtype, str]:
    """The result's dtype, and the one of at least 32 bits that it is summed in."""
    result = np.result_type(sparse, dense)
    if result.kind not in "biuf":
        raise TypeError(f"cannot multiply by an array of {dense}")
    return result, str(
        result if result.itemsize >= 4 else "float32" if result.kind == "f" else "int32"
    )
