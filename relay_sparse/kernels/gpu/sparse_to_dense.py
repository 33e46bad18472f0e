"""sparse_to_dense. Entries claim their position with an atomic maximum, so the last one wins."""

from collections.abc import Sequence

from tvm import te, tirx

from ..builder import Array
from ..scalars import Expr, as_index, ceil_div, in_range, item_bytes, larger, ramp, splat
from ..sparse_to_dense import OUT_OF_RANGE, entry_count, entry_value, locate_entry
from .launch import BLOCK, DeviceKernel
from .offload import extern

# The outputs that one block owns when a single launch does everything.
_TILE = 4096
# That launch reads every entry in every block, which suits only few entries or few blocks.
_FEW_ENTRIES = 4096
_FEW_VISITS = 1 << 21
_STORE_BYTES = 16
_STORES_PER_THREAD = 2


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
    # Equal values need no order. Otherwise only the claimed elements of this are ever touched.
    claims = k.scratch([larger(out.size, 1)], "int32", "claims") if values.shape else None
    lanes = min(_STORE_BYTES // item_bytes(out.dtype), 4) if item_bytes(out.dtype) >= 4 else 1
    each = BLOCK * _STORES_PER_THREAD
    blocks = larger(ceil_div(out.size // lanes, each), ceil_div(entries, BLOCK))
    with k.launch(blocks) as (block, thread):
        number = block * BLOCK + thread
        with k.when(number == 0):
            k.clear_error()
        (background,) = k.hold([default[0]])
        with k.unrolled(_STORES_PER_THREAD) as step:
            group = block * each + step * BLOCK + thread
            with k.when(group < out.size // lanes):
                where = [ramp(group * lanes, lanes)]
                k.emit(tirx.BufferStore(out.buffer, splat(background, lanes), where))
        with k.when(number < out.size % lanes):
            out[out.size - 1 - number] = background
        if claims is not None:
            with k.when(number < entries):
                valid, position = locate_entry(k, indices, number, out.shape)
                with k.when(valid):
                    claims[position] = -(1 << 31)

    def rank(entry: Expr) -> Expr:
        return (entry - (1 << 31)).astype("int32")

    if claims is not None:
        with k.grid(entries) as entry:
            valid, position = locate_entry(k, indices, entry, out.shape)
            with k.when(valid):
                k.atomic_max(claims[position], rank(entry))
    with k.grid(entries) as entry:
        valid, position = locate_entry(k, indices, entry, out.shape)
        with (
            k.checked(valid, OUT_OF_RANGE),
            k.when(True if claims is None else claims[position] == rank(entry)),
        ):
            out[position] = entry_value(values, entry)
