"""Hash tables that are built from constants, and looked up at run time.

The keys are sorted by bucket, and bucket b holds those from starts[b] to starts[b + 1]. A key is an
integer, or a string's row of bytes as `runtime.strings` lays it out.
"""

from typing import Any

import numpy as np
from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import INDEX, Expr, as_index, next_power_of_two, smaller

_BITS = 31
_MASK = (1 << _BITS) - 1
_GOLDEN_RATIO = 0x4F1BBCDD  # times 2^31


def _mixed(state: Any, word: Any) -> Any:
    """One step of the hash, for NumPy and TVM alike. No product passes 2^62, and 0 stays 0."""
    return (((state ^ (state >> 15)) + word) & _MASK) * _GOLDEN_RATIO & _MASK


def _integer_hash(key: Any) -> Any:
    return _mixed(_mixed(key >> _BITS & _MASK, 0), key & _MASK)


def _column_weight(column: Any) -> Any:
    """A string hashes as a weighted sum: no byte waits for the last, and padding adds nothing."""
    return _mixed((column + 1) * _GOLDEN_RATIO & _MASK, 0)


def build(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order in which to store `keys`, and the buckets' starts. Equal keys keep their order."""
    if keys.ndim == 2:
        keys = np.einsum("kc,c->k", keys, _column_weight(np.arange(keys.shape[1], dtype=INDEX)))
    hashes = _integer_hash(keys.astype(INDEX))
    count = next_power_of_two(len(keys))
    buckets = hashes * count >> _BITS
    starts = np.concatenate([[0], np.bincount(buckets, minlength=count).cumsum()])
    return np.argsort(buckets, kind="stable"), starts.astype("int32")


def same_string(k: Kernel, a: Array, row_a: Expr, b: Array, row_b: Expr) -> Expr:
    """Equal in the columns that both have, and only padding in the rest."""
    shared = k.let(smaller(a.shape[-1], b.shape[-1]))
    difference = k.cell(tirx.const(0, "uint8"))
    with k.loop(shared) as column:
        difference.value |= a[row_a * a.shape[-1] + column] ^ b[row_b * b.shape[-1] + column]
    for rows, row in ((a, row_a), (b, row_b)):
        with k.loop(rows.shape[-1] - shared) as column:
            difference.value |= rows[row * rows.shape[-1] + shared + column]
    return tirx.EQ(difference.value, tirx.const(0, "uint8"))


def _hash(k: Kernel, queries: Array, query: Expr, is_string: bool) -> Expr:
    if not is_string:
        return _integer_hash(k.let(as_index(queries[query])))
    total, width = k.cell(0), queries.shape[-1]
    with k.loop(width) as column:
        total.value += as_index(queries[query * width + column]) * _column_weight(as_index(column))
    return _integer_hash(total.value)


def find(queries: te.Tensor, keys: te.Tensor, starts: te.Tensor) -> te.Tensor:
    """The place of the first key that equals each query, or -1."""
    is_string = keys.ndim == 2

    def body(k: Kernel, queries: Array, keys: Array, starts: Array, out: Array) -> None:
        def look_up(query: Expr) -> None:
            bucket = k.let(_hash(k, queries, query, is_string) * (starts.size - 1) >> _BITS)
            found, last = k.cell(-1), k.let(as_index(starts[bucket + 1]) - 1)
            with k.loop(last + 1 - as_index(starts[bucket])) as back:
                place = k.let(last - back)
                if is_string:
                    is_equal = same_string(k, queries, query, keys, place)
                else:
                    is_equal = queries[query] == keys[place]
                found.value = tirx.Select(is_equal, place, found.value)
            out[query] = found.value

        k.each(out.size, out.size * 4, look_up)

    shape = list(queries.shape)[: queries.ndim - is_string]
    return extern("hash_find", [queries, keys, starts], [(shape, INDEX)], body)[0]
