"""CSR products.

A group of threads takes one row and a strip of the dense side's columns. A block's rows share the
strip, so most of its loads hit the L1 cache. Rows far longer than the rest get a block each.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...kernels import named
from ...kernels.builder import Array, Cell
from ...kernels.csr import MALFORMED, Csr, Product, product_arguments
from ...kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    estimate,
    floor_power_of_two,
    larger,
    round_up,
    smaller,
    static,
)
from .launch import (
    DeviceKernel,
    Team,
    add_fields,
    load_lanes,
    store_lanes,
    vector_width,
)
from .machine import Machine

# Receives a row, a column, and the sums for that column and the next few.
Store = Callable[[Expr, Expr, Sequence[Expr]], None]

# With fewer columns than this, threads spread along a row's entries instead.
WIDE = 8
_ENTRIES_PER_LOAD = 4


@dataclass(frozen=True)
class Tile:
    threads: int  # per block
    lanes: int = 1  # threads across a strip
    width: int = 1  # columns per load
    loads: int = 1  # loads per thread and entry
    splits: int = 1  # threads along a row

    @property
    def columns(self) -> int:
        return self.lanes * self.width * self.loads

    @property
    def rows(self) -> int:
        return self.threads // (self.lanes * self.splits)


@dataclass(frozen=True)
class Operands:
    matrix: Csr
    depth: Expr
    columns: Expr
    # (depth, group, width) -> the dense side's columns from `group * width` on
    dense: Callable[[Expr, Expr, int], Sequence[Expr]]
    store: Store
    is_trusted: bool = False  # whether the indices were checked at build time


def product(kernel: named.CsrProduct, k: DeviceKernel, *arrays: Array) -> None:
    matrix, dense, bias, out, form = product_arguments(kernel, arrays)
    depth, columns = form.depth_and_columns(dense.shape)
    width = vector_width(k.machine, dense.dtype)

    def biased(row: Expr, sums: Sequence[Expr]) -> list[Expr]:
        return [(x if bias is None else x + bias[row]).astype(out.dtype) for x in sums]

    def store_each(row: Expr, column: Expr, sums: Sequence[Expr]) -> None:
        for offset, value in enumerate(biased(row, sums)):
            with k.when(column + offset < columns):
                out[form.out_at(row, column + offset)] = value

    def store_vector(row: Expr, column: Expr, sums: Sequence[Expr]) -> None:
        store_lanes(k, out, row * (columns // width) + column // width, biased(row, sums))

    def narrow() -> None:
        def load(at: Expr, column: Expr, _width: int) -> list[Expr]:
            return k.hold([dense[form.dense_at(at, column)]])

        operands = Operands(matrix, depth, columns, load, store_each)
        warp, threads = k.machine.warp_threads, k.machine.block_threads
        k.branch(
            matrix.indices.size < matrix.indptr.size * warp,
            lambda: _balanced(k, operands, Tile(threads, splits=2)),
            lambda: _balanced(k, operands, Tile(threads, splits=warp // 2)),
        )

    def wide(source: Array, store: Store) -> None:
        operands = Operands(matrix, depth, columns, row_loader(k, source), store)
        entries = estimate(matrix.indices.size)
        tile = wide_tile(estimate(matrix.rows), entries, estimate(columns), width, k.machine)
        _balanced(k, operands, tile)

    def packed() -> None:
        copy = k.scratch([depth, round_up(columns, width)], dense.dtype, "packed")
        pack(k, dense, form, copy)
        wide(copy, store_each)

    def direct() -> None:
        wide(dense, store_each if form.out_transposed else store_vector)

    is_direct = False if form.dense_transposed else columns % width == 0
    k.branch(columns < WIDE, narrow, lambda: k.branch(is_direct, direct, packed))


def row_loader(k: DeviceKernel, dense: Array) -> Callable[[Expr, Expr, int], list[Expr]]:
    """For a [depth, columns] array whose rows are whole vectors."""
    return lambda at, group, width: load_lanes(
        k, dense, at * (dense.shape[1] // width) + group, width
    )


def wide_tile(rows: int, entries: int, columns: int, width: int, machine: Machine) -> Tile:
    lanes = min(floor_power_of_two(ceil_div(columns, width)), 16)
    threads = max(rows, 1) * ceil_div(columns, width)
    splits = min(machine.busy_sparse_threads // threads, entries // (max(rows, 1) * 16), 8)
    return Tile(2 * machine.block_threads, lanes, width, 1, floor_power_of_two(splits))


def pack(k: DeviceKernel, dense: Array, form: Product, packed: Array) -> None:
    """Copy the dense side to [depth, columns] order, padded with zeros, through square tiles."""
    depth, columns = form.depth_and_columns(dense.shape)
    warp, threads = k.machine.warp_threads, k.machine.block_threads
    across = larger(ceil_div(packed.shape[1], warp), 1)
    with k.launch(ceil_div(depth, warp) * across) as (block, thread):
        # A column of padding avoids bank conflicts in reading down the tile.
        tile = k.shared([warp, warp + 1], dense.dtype)
        top, left = block // across * warp, block % across * warp
        with k.unrolled(warp * warp // threads) as step:
            y, x = form.dense_at(step * (threads // warp) + thread // warp, thread % warp)
            inside = tirx.all(top + y < depth, left + x < columns)
            value = dense[form.dense_at(top + y, left + x)]
            tile[y, x] = tirx.if_then_else(inside, value, tirx.const(0, dense.dtype))
        k.barrier()
        with k.unrolled(warp * warp // threads) as step:
            y, x = step * (threads // warp) + thread // warp, thread % warp
            with k.when(tirx.all(top + y < depth, left + x < packed.shape[1])):
                packed[top + y, left + x] = tile[y, x]


def multiply(
    k: DeviceKernel,
    operands: Operands,
    tile: Tile,
    defer: Callable[[Expr, Expr, Expr], Expr] | None = None,
) -> None:
    """Launch the product. `defer(row, entries, is_leader)` may take a row out of it."""
    rows = operands.matrix.rows
    bands = larger(ceil_div(rows, tile.rows), 1)
    strips = larger(ceil_div(operands.columns, tile.columns), 1)
    with k.launch(bands * strips, tile.threads) as (block, thread):
        team = Team(thread, tile.threads, tile.splits, tile.lanes)
        row, strip = block % bands * tile.rows + team.number // tile.lanes, block // bands
        is_mine, begin, end = k.cells([row < rows, as_index(0), as_index(0)])
        with k.when(is_mine.value):
            _find_entries(k, operands, row, begin, end)
            if defer is not None:
                is_leader = tirx.all(strip == 0, thread % (tile.lanes * tile.splits) == 0)
                with k.when(defer(row, end.value - begin.value, is_leader)):
                    is_mine.value, end.value = False, begin.value
        _row(k, operands, tile, team, row, strip, begin.value, end.value, is_mine.value)


def _balanced(k: DeviceKernel, operands: Operands, tile: Tile) -> None:
    """`multiply`, but rows far longer than the mean are listed, and get blocks of their own."""
    matrix, machine = operands.matrix, k.machine
    threads = machine.block_threads
    mean = matrix.indices.size // larger(matrix.indptr.size - 1, 1)
    limit = larger(machine.long_row_entries * tile.splits, machine.long_row_over_mean * mean)
    count = k.scratch([1], "int32", "long_row_count")
    long_rows = k.scratch([larger(matrix.rows, 1)], "int64", "long_rows")
    with k.launch(1, 1):
        k.clear_error()
        count[0] = 0

    def defer(row: Expr, entries: Expr, is_leader: Expr) -> Expr:
        with k.when(tirx.all(entries > limit, is_leader)):
            long_rows[k.take_ticket(count[0])] = as_index(row)
        return entries > limit

    multiply(k, operands, tile, defer)
    if static(as_index(matrix.indices.size) <= limit):
        return
    lanes = min(tile.lanes, 8)
    tile = dataclasses.replace(tile, lanes=lanes, loads=1, splits=threads // lanes, threads=threads)
    strips = larger(ceil_div(operands.columns, tile.columns), 1)
    blocks = smaller(machine.long_row_blocks, larger(matrix.rows, 1) * strips)
    with k.launch(blocks) as (block, thread):
        team = Team(thread, threads, tile.splits, tile.lanes)
        (tasks,) = k.hold([as_index(count[0]) * strips])
        with k.loop(ceil_div(tasks - block, blocks)) as turn:
            task = turn * blocks + block
            row, begin, end = k.cells([long_rows[task // strips], as_index(0), as_index(0)])
            _find_entries(k, operands, row.value, begin, end)
            _row(k, operands, tile, team, row.value, task % strips, begin.value, end.value, True)


def _find_entries(k: DeviceKernel, operands: Operands, row: Expr, begin: Cell, end: Cell) -> None:
    """Set the cells to the span of a row's entries; a malformed row has none."""
    matrix = operands.matrix
    band = row // matrix.block[0]
    begin.value, end.value = as_index(matrix.indptr[band]), as_index(matrix.indptr[band + 1])
    if operands.is_trusted:
        return
    stored = smaller(matrix.indices.size, matrix.data.shape[0])
    is_malformed = tirx.any(begin.value < 0, end.value < begin.value, end.value > stored)
    has_no_room = tirx.all(begin.value < end.value, as_index(operands.depth) < matrix.block[1])
    with k.when(tirx.any(is_malformed, has_no_room)):
        k.fail(MALFORMED)
        begin.value, end.value = 0, 0


def _row(
    k: DeviceKernel,
    operands: Operands,
    tile: Tile,
    team: Team,
    row: Expr,
    strip: Expr,
    begin: Expr,
    end: Expr,
    is_mine: Expr,
) -> None:
    """One team's sums. It has barriers, so every thread of the block must run it."""
    data, indices, _ = operands.matrix
    tall, wide = operands.matrix.block
    dtype = "float32" if data.dtype in ("float16", "bfloat16") else data.dtype
    sums = k.cells([tirx.const(0, dtype)] * (tile.loads * tile.width))
    first = strip * tile.lanes * tile.loads + team.number % tile.lanes
    groups = [first + load * tile.lanes for load in range(tile.loads)]
    last_group = ceil_div(operands.columns, tile.width) - 1
    # Threads past the last column load that column again, so the loop needs no branch.
    loaded_groups = [smaller(group, last_group) for group in groups]

    # An index is clamped for its load, and reported afterwards.
    unsigned = "u" + indices.dtype
    highest = larger(operands.depth // wide, 1) - 1
    highest = as_index(smaller(highest, tirx.max_value(indices.dtype))).astype(unsigned)
    widest = k.cell(tirx.const(0, unsigned))

    def add(entries: Sequence[tuple[Expr, Expr]]) -> None:
        """Add (index, value) pairs, with all their loads first."""
        terms = []
        for index, value in entries:
            index = index.astype(unsigned)
            if not operands.is_trusted:
                widest.value = tirx.max(widest.value, index)
                index = tirx.min(index, highest)
            for offset, weight in enumerate(value):
                at = as_index(index) * wide + offset
                loaded = [operands.dense(at, group, tile.width) for group in loaded_groups]
                terms.append((weight, [x for vector in loaded for x in vector]))
        for weight, elements in terms:
            for total, element in zip(sums, elements, strict=True):
                total.value += weight.astype(dtype) * element.astype(dtype)

    def one_by_one(start: Expr, stop: Expr) -> None:
        with k.loop(ceil_div(stop - start - team.member, tile.splits)) as step:
            entry = start + step * tile.splits + team.member
            values = [data[(entry * tall + row % tall) * wide + x] for x in range(wide)]
            add([(k.hold([indices[entry]])[0], k.hold(values))])

    def load_run(array: Array, run: Expr) -> list[Expr]:
        width = vector_width(k.machine, array.dtype)
        count = _ENTRIES_PER_LOAD // width
        return [x for i in range(count) for x in load_lanes(k, array, run * count + i, width)]

    with k.when(as_index(operands.columns) > 0):
        if (tall, wide) != (1, 1):
            one_by_one(begin, end)
        else:
            (head,) = k.hold([tirx.min(round_up(begin, _ENTRIES_PER_LOAD), end)])
            (runs,) = k.hold([(end - head) // _ENTRIES_PER_LOAD])
            one_by_one(begin, head)
            with k.loop(ceil_div(runs - team.member, tile.splits)) as step:
                run = head // _ENTRIES_PER_LOAD + step * tile.splits + team.member
                pairs = zip(load_run(indices, run), load_run(data, run), strict=True)
                add([(index, [value]) for index, value in pairs])
            one_by_one(head + runs * _ENTRIES_PER_LOAD, end)
    if not operands.is_trusted:
        with k.when(widest.value > highest):
            k.fail(MALFORMED)

    k.gather(sums, add_fields, team)
    for load, group in enumerate(groups):
        with k.when(tirx.all(team.member == 0, group <= last_group)), k.when(is_mine):
            cells = sums[load * tile.width : (load + 1) * tile.width]
            operands.store(row, group * tile.width, [cell.value for cell in cells])
