"""Sums of a sparse_to_dense result, computed from its entries alone.

The kernel returns its working memory after its result, since an index error skips clean-up.
"""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from ...kernels.builder import Array, Kernel, extern
from ...kernels.reduce import reduced_shape
from ...kernels.scalars import INDEX, Expr, as_index, hash_slot, is_float, product, ravel
from ...kernels.sparse_to_dense import OUT_OF_RANGE, entry_count, entry_value, locate_entry

_EMPTY = -1


def _table_for(indices: te.Tensor) -> tuple[list[Expr], str]:
    return [2 * (indices.shape[0] if len(indices.shape) else 1) + 1], INDEX


def _each_winner(
    k: Kernel,
    indices: Array,
    shape: Sequence[Expr],
    seen: Array,
    body: Callable[[Expr, list[Expr]], None],
) -> None:
    """Call `body(entry, coordinates)` for the last entry at each position."""
    with k.loop(seen.size) as slot:
        seen[slot] = _EMPTY
    with k.loop(entry_count(indices)) as countdown:
        entry = k.let(entry_count(indices) - 1 - countdown)
        valid, position = locate_entry(k, indices, entry, shape)
        with k.checked(valid, OUT_OF_RANGE):
            position = k.let(position)
            slot = k.cell(hash_slot(position, seen.size))
            with k.repeat_while(tirx.all(seen[slot.value] != _EMPTY, seen[slot.value] != position)):
                slot.value = tirx.Select(slot.value + 1 < seen.size, slot.value + 1, as_index(0))
            with k.when(seen[slot.value] == _EMPTY):
                seen[slot.value] = position
                body(
                    entry,
                    [
                        k.let(as_index(indices[entry * len(shape) + axis]))
                        for axis in range(len(shape))
                    ],
                )


def entries_sum(
    indices: te.Tensor,
    shape: Sequence[Expr],
    values: te.Tensor,
    default: te.Tensor,
    axes: Sequence[int],
    keepdims: bool,
) -> list[te.Tensor]:
    """sum(sparse_to_dense(...), axes)."""
    wide = "float64" if is_float(values.dtype) else str(values.dtype)

    def body(
        k: Kernel,
        indices: Array,
        values: Array,
        default: Array,
        out: Array,
        totals: Array,
        hits: Array,
        seen: Array,
    ) -> None:
        with k.loop(out.size) as position:
            totals[position], hits[position] = 0, 0

        def add_entry(entry: Expr, coordinates: list[Expr]) -> None:
            position = k.let(
                ravel(reduced_shape(coordinates, axes, False), reduced_shape(shape, axes, False))
            )
            totals[position] += entry_value(values, entry).astype(wide)
            hits[position] += 1

        _each_winner(k, indices, shape, seen, add_entry)
        with k.loop(out.size) as position:
            unset = k.let(product(shape[axis] for axis in axes) - hits[position])
            # An infinite default must not reach a sum that has no default in it.
            rest = tirx.Select(
                unset > 0, default[0].astype(wide) * unset.astype(wide), tirx.const(0, wide)
            )
            out[position] = (totals[position] + rest).astype(out.dtype)

    result = reduced_shape(shape, axes, keepdims)
    outputs = [(result, values.dtype), (result, wide), (result, INDEX), _table_for(indices)]
    return extern("entries_sum", [indices, values, default], outputs, body)
