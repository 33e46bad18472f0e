"""sparse_to_dense. Entries claim their position with an atomic maximum, so the last one wins."""

from collections.abc import Sequence

from tvm import te, tirx

from ...kernels.builder import Array
from ...kernels.scalars import INDEX, Expr, as_index, ceil_div, in_range, item_bytes, larger, splat
from ...kernels.sparse_to_dense import OUT_OF_RANGE, entry_count, entry_value, locate_entry
from .launch import BLOCK, DeviceKernel, vector_width
from .offload import extern

# The outputs that one block owns when a single launch does everything.
_TILE = 4096
# That launch reads every entry in every block, which suits only few entries or few blocks.
_FEW_ENTRIES = 4096
_FEW_VISITS = 1 << 21
_BYTES_PER_THREAD = 32
_FREE = -(1 << 31)
_HASH_FACTOR = 0x61C8864680B583EB  # 2^64 over the square of the golden ratio.


def sparse_to_dense(
    indices: te.Tensor, shape: Sequence[Expr], values: te.Tensor, default: te.Tensor
) -> te.Tensor:
    def body(k: DeviceKernel, *arrays: Array) -> None:
        entries, size = as_index(entry_count(arrays[0])), arrays[-1].size
        is_small = tirx.all(entries <= _FEW_ENTRIES, entries * ceil_div(size, _TILE) <= _FEW_VISITS)
        is_small = tirx.all(is_small, as_index(size) <= _TILE * _FEW_ENTRIES)
        k.branch(is_small, lambda: _by_tiles(k, *arrays), lambda: _by_entries(k, *arrays))

    return extern("sparse_to_dense", [indices, values, default], [(shape, values.dtype)], body)[0]


def _by_tiles(k: DeviceKernel, indices: Array, values: Array, default: Array, out: Array) -> None:
    with k.launch(ceil_div(out.size, _TILE)) as (block, thread):
        claims = k.shared([_TILE], "int32")
        with k.unrolled(_TILE // BLOCK) as step:
            claims[step * BLOCK + thread] = -1
        # Block 0 sees every entry too, so it alone need report.
        with k.when(tirx.all(block == 0, thread == 0)):
            k.clear_error()
        k.barrier()

        def locate(entry: Expr) -> list[Expr]:
            valid, position = locate_entry(k, indices, entry, out.shape)
            return [entry.astype("int32"), valid, position - block * _TILE]

        def claim(found: Sequence[Expr]) -> None:
            entry, valid, offset = found
            with k.when(tirx.all(valid, in_range(offset, _TILE))):
                k.atomic_max(claims[offset], entry)
            with k.when(tirx.all(block == 0, tirx.Not(valid))):
                k.fail(OUT_OF_RANGE)

        k.strided(thread, entry_count(indices), BLOCK, 4, locate, claim)
        k.barrier()
        with k.unrolled(_TILE // BLOCK) as step:
            offset = step * BLOCK + thread
            with k.when(block * _TILE + offset < out.size):
                (entry,) = k.hold([claims[offset]])
                value = tirx.if_then_else(entry < 0, default[0], entry_value(values, entry))
                out[block * _TILE + offset] = value


def _by_entries(k: DeviceKernel, indices: Array, values: Array, default: Array, out: Array) -> None:
    entries = entry_count(indices)
    # Equal values need no order. Other entries meet their duplicates in a hash table, which is
    # small enough to stay in the cache.
    table = k.scratch([2 * entries + 1], "int32", "claims") if values.shape else None
    lanes, size = vector_width(out.dtype), out.size
    stores = _BYTES_PER_THREAD // (lanes * item_bytes(out.dtype))
    blocks = ceil_div(size // lanes, BLOCK * stores)
    with k.launch(larger(blocks, ceil_div(table.size, BLOCK) if table else 0)) as (block, thread):
        number = block * BLOCK + thread
        with k.when(number == 0):
            k.clear_error()
        (background,) = k.hold([default[0]])
        with k.unrolled(stores) as step:
            group = (block * stores + step) * BLOCK + thread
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
    """Two rounds, as one leaves positions at some strides in clusters."""
    bits = k.cell(position.astype("uint64"))
    for _ in range(2):
        bits.value *= tirx.const(_HASH_FACTOR, "uint64")
        bits.value ^= bits.value >> tirx.const(32, "uint64")
    return k.hold([as_index(bits.value >> tirx.const(1, "uint64"))])[0]
