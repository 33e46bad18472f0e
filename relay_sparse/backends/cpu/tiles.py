"""The register tiles at the heart of every CPU product, sparse or dense."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...kernels.builder import Cell, Kernel
from ...kernels.scalars import (
    Expr,
    ceil_div,
    element_dtype,
    floor_power_of_two,
    lanes_of,
    larger,
    shuffle,
    smaller,
    splat,
)
from .machine import Machine

# mac(total, a loaded vector, a broadcast scalar) -> total
MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]

# Two multiply-add units with a latency of four need this many independent sums.
_CHAINS = 8


def multiply_add(total: Expr, a: Expr, b: Expr) -> Expr:
    return a * b + total


def maximum(total: Expr, value: Expr) -> Expr:
    """NaN if either is. `Max` gives its second argument when they do not compare."""
    return tirx.Select(tirx.isnan(value), value, tirx.Max(value, total))


def blend(a: Expr, b: Expr, fraction: Expr) -> Expr:
    return (b - a) * fraction + a


def each_vector(k: Kernel, machine: Machine, count: int, body: Callable[[Expr, int], None]) -> None:
    """Cover `count` elements by `body(first, lanes)`. The last vector overlaps the one before."""
    lanes = min(machine.lanes, floor_power_of_two(count))
    with k.loop(count // lanes) as number:
        body(number * lanes, lanes)
    if count % lanes:
        body(count - lanes, lanes)


def fold_lanes(k: Kernel, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """The scalar that combines all lanes."""
    while (half := lanes_of(vector) // 2) > 0:
        (vector,) = k.hold([vector])
        vector = combine(shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return vector


def sparse_step(
    k: Kernel,
    totals: Sequence[Cell],
    offset: Expr,
    weight: Expr,
    load: Callable[[Expr, int], Expr],
    mac: MultiplyAdd = multiply_add,
) -> None:
    """totals[v] += weight * load(offset, v): one nonzero times its vectors of the dense side."""
    offset, weight = k.let(offset), k.let(splat(weight, lanes_of(totals[0].value)))
    for v, cell in enumerate(totals):
        cell.value = mac(cell.value, load(offset, v), weight)


def sparse_row(
    k: Kernel,
    totals: Sequence[Cell],
    span: Sequence[Expr],
    nonzero: Callable[[Expr], Sequence[tuple[Expr, Expr]]],
    load: Callable[[Expr, int], Expr],
) -> None:
    """Add to `totals` each nonzero in `range(*span)` times its vectors of the dense side.

    `nonzero(entry)` lists (offset, weight) pairs; `load(offset, v)` is the vector for `totals[v]`.
    """
    lanes = lanes_of(totals[0].value)

    def step(cells: Sequence[Cell], entry: Expr) -> None:
        for offset, weight in nonzero(entry):
            sparse_step(k, cells, offset, weight, load)

    start, stop = map(k.let, span)
    copies = min(4, floor_power_of_two(_CHAINS // len(totals)))
    if copies > 1:
        zero = splat(tirx.const(0, element_dtype(totals[0].value)), lanes)
        spares = [[k.cell(zero) for _ in totals] for _ in range(copies - 1)]
        rounds = k.let((stop - start) // copies)
        with k.loop(rounds) as number:
            for copy, cells in enumerate([totals, *spares]):
                step(cells, start + number * copies + copy)
        for total, *others in zip(totals, *spares, strict=True):
            total.value = sum((other.value for other in others), total.value)
        start = start + rounds * copies
    with k.loop(start, stop) as entry:
        step(totals, entry)


def dense_tile(
    k: Kernel,
    totals: Sequence[Sequence[Cell]],
    depth: Expr,
    scalar: Callable[[int, Expr], Expr],
    vector: Callable[[Expr, int], Expr],
    mac: MultiplyAdd = multiply_add,
) -> None:
    """totals[r][v] += sum over d of scalar(r, d) * vector(d, v)."""
    lanes = lanes_of(totals[0][0].value)
    with k.loop(depth) as d:
        vectors = [k.let(vector(d, v)) for v in range(len(totals[0]))]
        for r, row in enumerate(totals):
            factor = k.let(splat(scalar(r, d), lanes))
            for cell, value in zip(row, vectors, strict=True):
                cell.value = mac(cell.value, value, factor)


def transposed(k: Kernel, rows: Sequence[Expr]) -> list[Expr]:
    """Transpose a square of vectors, by swapping ever smaller off-diagonal blocks."""
    lanes, rows = len(rows), [k.let(row) for row in rows]
    distance = lanes // 2
    while distance:
        low = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
        high = [pick + distance for pick in low]
        for upper in (row for row in range(lanes) if not row & distance):
            pair = rows[upper], rows[upper + distance]
            rows[upper], rows[upper + distance] = k.hold([shuffle(pair, low), shuffle(pair, high)])
        distance //= 2
    return rows


@contextmanager
def each_share(
    k: Kernel, first: Expr, stop: Expr, tiles: int
) -> Iterator[tuple[Expr, tuple[Expr, Expr]]]:
    """Walk a run of (task, tile) pairs: each task, with the range of its tiles in the run."""
    with k.loop(first // tiles, ceil_div(stop, tiles)) as task:
        start, end = (k.let(smaller(larger(x - task * tiles, 0), tiles)) for x in (first, stop))
        yield task, (start, end)
