"""sparse_to_dense. Entries claim their position with an atomic maximum, so the last one wins."""

from collections.abc import Sequence

from tvm import tirx

from ...kernels import named
from ...kernels.builder import Array
from ...kernels.scalars import (
    INDEX,
    Expr,
    as_index,
    ceil_div,
    floor_power_of_two,
    in_range,
    item_bytes,
    larger,
    splat,
)
from ...kernels.sparse_to_dense import OUT_OF_RANGE, entry_count, entry_value, locate_entry
from .launch import DeviceKernel, vector_width

# The outputs that one block owns when a single launch does everything, if shared memory allows.
_TILE = 4096
_MOST_TILES = 4096
_BYTES_PER_THREAD = 32
_FREE = -(1 << 31)
_HASH_FACTOR = 0x61C8864680B583EB  # 2^64 over the square of the golden ratio.


def fill_and_scatter(_: named.SparseToDense, k: DeviceKernel, *arrays: Array) -> None:
    entries, size = as_index(entry_count(arrays[0])), arrays[-1].size
    tiles = ceil_div(size, _tile(k))
    is_small = tirx.all(
        entries <= k.machine.tiled_entries,
        entries * tiles <= k.machine.tiled_reads,
        as_index(tiles) <= _MOST_TILES,
    )
    k.branch(is_small, lambda: _by_tiles(k, *arrays), lambda: _by_entries(k, *arrays))


def _tile(k: DeviceKernel) -> int:
    return min(_TILE, floor_power_of_two(k.machine.shared_bytes // item_bytes("int32")))


def _by_tiles(k: DeviceKernel, indices: Array, values: Array, default: Array, out: Array) -> None:
    """One launch: each block reads every entry, and keeps those in its tile of the output."""
    tile, threads = _tile(k), k.machine.block_threads
    with k.launch(ceil_div(out.size, tile)) as (block, thread):
        claims = k.shared([tile], "int32")
        with k.unrolled(tile // threads) as step:
            claims[step * threads + thread] = -1
        # Block 0 reads every entry, so only it reports errors.
        with k.when(tirx.all(block == 0, thread == 0)):
            k.clear_error()
        k.barrier()

        def locate(entry: Expr) -> list[Expr]:
            valid, position = locate_entry(k, indices, entry, out.shape)
            return [entry.astype("int32"), valid, position - block * tile]

        def claim(found: Sequence[Expr]) -> None:
            entry, valid, offset = found
            with k.when(tirx.all(valid, in_range(offset, tile))):
                k.atomic_max(claims[offset], entry)
            with k.when(tirx.all(block == 0, tirx.Not(valid))):
                k.fail(OUT_OF_RANGE)

        k.strided(thread, entry_count(indices), threads, 4, locate, claim)
        k.barrier()
        with k.unrolled(tile // threads) as step:
            offset = step * threads + thread
            with k.when(block * tile + offset < out.size):
                (entry,) = k.hold([claims[offset]])
                value = tirx.if_then_else(entry < 0, default[0], entry_value(values, entry))
                out[block * tile + offset] = value


def _by_entries(k: DeviceKernel, indices: Array, values: Array, default: Array, out: Array) -> None:
    """A fill, and then a thread for each entry."""
    entries, threads = entry_count(indices), k.machine.block_threads
    # A hash table of positions finds the last among duplicates. With one value for all the
    # entries, it does not matter which writes last.
    table = k.scratch([2 * entries + 1], "int32", "claims") if values.shape else None
    lanes, size = vector_width(k.machine, out.dtype), out.size
    stores = _BYTES_PER_THREAD // (lanes * item_bytes(out.dtype))
    blocks = ceil_div(size // lanes, threads * stores)
    with k.launch(larger(blocks, ceil_div(table.size, threads) if table else 0)) as (block, thread):
        number = block * threads + thread
        with k.when(number == 0):
            k.clear_error()
        (background,) = k.hold([default[0]])
        with k.unrolled(stores) as step:
            group = (block * stores + step) * threads + thread
            with k.when(group < size // lanes):
                out[group * lanes] = splat(background, lanes)
        with k.when(number < size % lanes):
            out[size - 1 - number] = background
        if table:
            with k.when(number < table.size):
                table[number] = _FREE

    slots = _claim(k, table, indices, out.shape) if table else None
    with k.grid(entries) as entry:
        valid, position = locate_entry(k, indices, entry, out.shape)
        with (
            k.checked(valid, OUT_OF_RANGE),
            k.when(table[slots[entry]] == _rank(entry) if table and slots else True),
        ):
            out[position] = entry_value(values, entry)


def _rank(entry: Expr) -> Expr:
    """The entry's number as an int32 above `_FREE`, so that nearly 2^32 entries fit."""
    return (entry + (_FREE + 1)).astype("int32")


def _claim(k: DeviceKernel, table: Array, indices: Array, shape: Sequence[Expr]) -> Array:
    """Give each valid entry its position's slot, and each slot the rank of its last entry."""
    slots = k.scratch([larger(entry_count(indices), 1)], INDEX, "slots")
    with k.grid(entry_count(indices)) as entry:
        valid, position = locate_entry(k, indices, entry, shape)
        with k.when(valid):
            slot, is_open = k.cells([_hash(k, position) % table.size, tirx.const(True)])
            with k.repeat_while(is_open.value):
                holder = k.compare_and_swap(table[slot.value], tirx.const(_FREE), _rank(entry))
                is_open.value = False
                with k.when(holder != _FREE):
                    (rival,) = k.hold([as_index(holder) - (_FREE + 1)])
                    with k.when(locate_entry(k, indices, rival, shape)[1] == position):
                        k.atomic_max(table[slot.value], _rank(entry))
                    with k.otherwise():
                        slot.value, is_open.value = (slot.value + 1) % table.size, True
            slots[entry] = slot.value
    return slots


def _hash(k: DeviceKernel, position: Expr) -> Expr:
    """Multiply and fold, twice: after one round, evenly spaced positions can still cluster."""
    bits = k.cell(position.astype("uint64"))
    for _ in range(2):
        bits.value *= tirx.const(_HASH_FACTOR, "uint64")
        bits.value ^= bits.value >> tirx.const(32, "uint64")
    return k.hold([as_index(bits.value >> tirx.const(1, "uint64"))])[0]
