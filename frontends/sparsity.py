"""Decodes TFLite's sparse tensor format with whole-array operations."""

from __future__ import annotations

import math
from typing import NoReturn

import numpy as np
import scipy.sparse

from relay_sparse.errors import InvalidModelError

from .model import Sparsity, Tensor


def densify(tensor: Tensor) -> np.ndarray:
    """The dense array of a sparse tensor. Absent entries are raw 0, whatever the zero point."""
    positions, values = _entries(tensor)
    dense = np.zeros(math.prod(tensor.shape), values.dtype)
    dense[positions] = values
    return dense.reshape(tensor.shape)


def compressed_rows(tensor: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sparse matrix as (data, indices, indptr): BSR if it has blocks, otherwise CSR."""
    positions, values = _entries(tensor)
    matrix = scipy.sparse.csr_array((values, np.divmod(positions, tensor.shape[1])), tensor.shape)
    block = _block_shape(tensor)
    if block != [1, 1]:
        matrix = matrix.tobsr(tuple(block))
    return matrix.data, matrix.indices.astype("int32"), matrix.indptr.astype("int32")


def _refuse(tensor: Tensor, problem: str) -> NoReturn:
    raise InvalidModelError(f"{tensor} has inconsistent sparsity metadata: {problem}")


def _parts(tensor: Tensor) -> tuple[Sparsity, np.ndarray]:
    if tensor.sparsity is None or tensor.data is None:
        raise InvalidModelError(f"{tensor} is not a sparse constant")
    return tensor.sparsity, tensor.data


def _block_shape(tensor: Tensor) -> list[int]:
    """The block's extent along each dimension, after checking how the levels are arranged."""
    sparsity, _ = _parts(tensor)
    rank, order, block_map = len(tensor.shape), sparsity.traversal_order, sparsity.block_map
    depth = rank + len(block_map)
    if len(sparsity.levels) != depth or sorted(order) != list(range(depth)):
        _refuse(tensor, f"expected {depth} levels and a traversal order that names each once")
    if len(set(block_map)) != len(block_map) or not set(block_map) <= set(range(rank)):
        _refuse(tensor, f"block map {list(block_map)} does not name distinct dimensions")
    block = [1] * rank
    for position, axis in enumerate(block_map):
        block[axis] = sparsity.levels[order.index(rank + position)].dense_size
        if block[axis] < 1 or tensor.shape[axis] % block[axis]:
            _refuse(tensor, f"blocks of {block[axis]} do not tile {tensor.shape[axis]} elements")
    return block


def _entries(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The row-major position of each stored value, and those values."""
    sparsity, values = _parts(tensor)
    block = _block_shape(tensor)
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(block))]
    # The (extent, stride) of each level: whole blocks first, then the offsets inside one.
    axes = [(n // b, s * b) for n, b, s in zip(tensor.shape, block, strides, strict=True)]
    axes += [(block[axis], strides[axis]) for axis in sparsity.block_map]
    levels = list(zip(sparsity.levels, (axes[i] for i in sparsity.traversal_order), strict=True))

    # Count before expanding, so that no array is larger than one that the file holds.
    count = 1
    for level, (extent, _) in levels:
        if level.segments is None or level.indices is None:
            if level.dense_size != extent:
                _refuse(tensor, f"a dense level has size {level.dense_size}, not {extent}")
            count *= extent
            continue
        segments = level.segments.astype("int64")
        if segments.size != count + 1:
            _refuse(tensor, f"a level has {segments.size} segment bounds for {count} segments")
        if segments[0] or segments[-1] != level.indices.size or (np.diff(segments) < 0).any():
            _refuse(tensor, f"segments must rise from 0 to the {level.indices.size} indices")
        if ((level.indices < 0) | (level.indices >= extent)).any():
            _refuse(tensor, f"an index is outside its dimension of size {extent}")
        count = level.indices.size
    if values.size < count:
        _refuse(tensor, f"it lists {count} values, but the buffer holds {values.size}")
    if count == 0:
        return np.empty(0, "int64"), values[:0]

    positions = np.zeros(1, "int64")
    for level, (extent, stride) in levels:
        if level.segments is None or level.indices is None:
            positions = np.add.outer(positions, np.arange(extent) * stride).ravel()
        else:
            lengths = np.diff(level.segments.astype("int64"))
            positions = np.repeat(positions, lengths) + level.indices.astype("int64") * stride
    return positions, values[:count]
