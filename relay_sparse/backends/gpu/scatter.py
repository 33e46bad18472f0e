"""Parallel bodies for the serial kernels of `kernels.scatter` and `kernels.csr`.

Each output element gathers its own entries in their order, so results are those of the CPU on
every run, and any dtype and combining step works.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from ...kernels import named
from ...kernels.builder import Array
from ...kernels.csr import MALFORMED, Csr
from ...kernels.grouping import bisect
from ...kernels.scalars import (
    Expr,
    as_index,
    estimate,
    in_range,
    larger,
    product,
    ravel,
    smaller,
    static,
    substitute,
    unravel,
)
from .grouping import Members, group_by, scan, sort_by
from .launch import DeviceKernel


def _members(
    k: DeviceKernel, count: Expr, groups: Expr, width: Expr, key: Callable[[Expr], Expr]
) -> Members:
    """Few entries are searched by every output element, which saves the launches of a sort."""
    tests = estimate(count, groups, width)
    if estimate(count) > k.machine.searched_entries or tests > k.machine.searched_tests:
        return group_by(k, count, groups, key)
    keys = k.scratch([larger(count, 1)], "int64", "keys")
    with k.grid(count) as entry:
        keys[entry] = as_index(key(entry))

    @contextmanager
    def members(group: Expr) -> Iterator[Expr]:
        with k.loop(count) as entry, k.when(keys[entry] == group):
            yield entry

    return members


@contextmanager
def _elements(k: DeviceKernel, out: Array, width: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A thread for each element: its position, its slice, and its place in the slice."""
    with k.grid(out.size) as position:
        yield position, position // larger(width, 1), position % larger(width, 1)


def scatter(
    kernel: named.Scatter, k: DeviceKernel, indices: Array, updates: Array, out: Array
) -> None:
    depth, step = static(indices.shape[-1]) or 0, kernel.step
    extents, width = out.shape[:depth], product(out.shape[depth:])

    def key(entry: Expr) -> Expr:
        place = k.hold([as_index(indices[entry * depth + axis]) for axis in range(depth)])
        found = k.cell(as_index(product(extents)))
        valid = tirx.all(tirx.const(True), *map(in_range, place, extents))
        with (
            k.when(place[0] >= 0 if kernel.drop_negative else True),
            k.checked(valid, "scatter: an index is outside the output"),
        ):
            found.value = ravel(place, extents)
        return found.value

    members = _members(k, product(indices.shape[:-1]), product(extents), width, key)
    with _elements(k, out, width) as (position, group, offset):
        total = k.cell(step.identity_element[0])
        with members(group) as entry:
            (update,) = k.hold([updates[entry * width + offset]])
            operands = {step.lhs[0]: total.value, step.rhs[0]: update}
            total.value = substitute(step.result[0], operands)
        out[position] = total.value


def embedding_bags(kernel: named.EmbeddingBags, k: DeviceKernel, *arrays: Array) -> None:
    ids, indices, weights, table, out = arrays
    depth, power = indices.shape[1] - 1, int(kernel.norm_power)
    extents, width = out.shape[:depth], product(table.shape[1:])

    def key(entry: Expr) -> Expr:
        place = k.hold([as_index(indices[entry, axis]) for axis in range(depth)])
        found = k.cell(as_index(product(extents)))
        valid = tirx.all(in_range(ids[entry], table.shape[0]), *map(in_range, place, extents))
        with k.checked(valid, "embedding lookup: an id or an index is out of range"):
            found.value = ravel(place, extents)
        return found.value

    members = _members(k, ids.size, product(extents), width, key)
    with _elements(k, out, width) as (position, bag, offset):
        total, norm = k.cells([tirx.const(0, "float32")] * 2)
        following = k.cell(-1)

        def close_run() -> None:
            """As in LiteRT, each run of consecutive entries is normalised on its own."""
            if power:
                with k.when(following.value >= 0):
                    total.value *= 1 / (tirx.sqrt(norm.value) if power == 2 else norm.value)
                norm.value = 0

        with members(bag) as entry:
            with k.when(entry != following.value):
                close_run()
            following.value = entry + 1
            (weight,) = k.hold([weights[entry]])
            norm.value += weight * weight if power == 2 else weight
            total.value += table[as_index(ids[entry]) * width + offset] * weight
        close_run()
        out[position] = total.value


def count_segments(_: named.CountSegments, k: DeviceKernel, ids: Array, out: Array) -> None:
    with k.launch(1, 1):
        k.clear_error()
        out[0] = 0
    with k.grid(ids.size) as i:
        previous = tirx.if_then_else(i > 0, as_index(ids[i - 1]), as_index(-1))
        follows = tirx.all(ids[i] >= 0, in_range(as_index(ids[i]) - previous, 2))
        with (
            k.checked(follows, "segment ids must start at 0 and rise by 0 or 1"),
            k.when(i == ids.size - 1),
        ):
            out[0] = as_index(ids[i]) + 1


def true_coordinates(_: named.TrueCoordinates, k: DeviceKernel, mask: Array, out: Array) -> None:
    def write(position: Expr, found: Expr) -> None:
        with k.when(mask[position]):
            for axis, coordinate in enumerate(unravel(position, mask.shape)):
                out[found, axis] = as_index(coordinate)

    scan(k, mask.size, mask.load, write)


def sparse_transpose(_: named.SparseTranspose, k: DeviceKernel, *arrays: Array) -> None:
    source, result = Csr(*arrays[:3]), Csr(*arrays[3:])
    indptr, rows, columns = source.indptr, source.rows, result.indptr.size - 1
    stored = source.indices.size
    with k.grid(indptr.size) as row:
        start, end = as_index(indptr[row]), as_index(indptr[smaller(row + 1, rows)])
        with k.when(tirx.any(start < 0, end < start, end > stored)):
            k.fail(MALFORMED)

    def key(entry: Expr) -> Expr:
        found = k.cell(as_index(columns))
        with (
            k.when(tirx.all(entry >= indptr[0], entry < indptr[rows])),
            k.checked(in_range(source.indices[entry], columns), MALFORMED),
        ):
            found.value = as_index(source.indices[entry])
        return found.value

    entry_at, starts = sort_by(k, stored, columns, key)
    with k.grid(columns + 1) as column:
        result.indptr[column] = starts[column].astype(indptr.dtype)
    with k.grid(stored) as place:
        result.data[place], result.indices[place] = 0, 0
        with k.when(place < starts[columns]):
            (entry,) = k.hold([entry_at(place)])
            row = bisect(k, rows, lambda row: indptr[row + 1] <= entry)
            result.data[place] = source.data[entry]
            result.indices[place] = row.astype(result.indices.dtype)
