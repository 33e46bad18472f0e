"""Kernels that write where their data says: scatter, segments, embedding bags, where, unique."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from . import named
from .builder import Array, Kernel, extern
from .scalars import (
    INDEX,
    Expr,
    as_index,
    as_value,
    hash_slot,
    in_range,
    is_float,
    product,
    ravel,
    unravel,
)


def _fill(k: Kernel, out: Array, value: Expr) -> None:
    with k.loop(out.size) as i:
        out[i] = value


def scatter(
    indices: te.Tensor,
    updates: te.Tensor,
    shape: Sequence[Expr],
    initial: Expr,
    combine: Callable[[Expr, Expr], Expr],
    drop_negative: bool = False,
) -> te.Tensor:
    """Combines each slice of `updates`, in order, into the slice of the output that it names.

    The last axis of `indices` holds the leading coordinates of a slice.
    """
    depth = int(indices.shape[-1])

    def body(k: Kernel, indices: Array, updates: Array, out: Array) -> None:
        width, extents = product(out.shape[depth:]), out.shape[:depth]
        _fill(k, out, initial)
        with k.loop(product(indices.shape[:-1])) as entry:
            place = [k.let(as_index(indices[entry * depth + axis])) for axis in range(depth)]
            valid = tirx.all(tirx.const(True), *map(in_range, place, extents))
            with (
                k.when(place[0] >= 0 if drop_negative else True),
                k.checked(valid, "scatter: an index is outside the output"),
                k.loop(width) as i,
            ):
                position = ravel(place, extents) * width + i
                out[position] = combine(out[position], updates[entry * width + i])

    dtype = str(updates.dtype)
    a, b = (tirx.Var(name, dtype) for name in "ab")
    step = tirx.CommReducer([a], [b], [combine(a, b)], [as_value(initial, dtype)])
    attrs = named.Scatter(step, drop_negative).attrs
    return extern("scatter", [indices, updates], [(shape, dtype)], body, attrs=attrs)[0]


def count_segments(ids: te.Tensor) -> te.Tensor:
    """How many segments there are, for ids that start at 0 and rise by 0 or 1."""

    def body(k: Kernel, ids: Array, out: Array) -> None:
        out[0] = 0
        with k.loop(ids.size) as i:
            segment = k.let(as_index(ids[i]))
            follows = tirx.all(segment >= 0, in_range(out[0] - segment, 2))
            with k.checked(follows, "segment ids must start at 0 and rise by 0 or 1"):
                out[0] = segment + 1

    return extern("count_segments", [ids], [([1], INDEX)], body, named.CountSegments().attrs)[0]


def embedding_bags(
    ids: te.Tensor,
    indices: te.Tensor,
    weights: te.Tensor,
    table: te.Tensor,
    shape: Sequence[Expr],
    norm_power: int,
) -> te.Tensor:
    """Weighted sums of rows of `table`, each in the bag named by all but its last index.

    With `norm_power` 1 or 2, every run of one bag is divided by that norm of its weights.
    """
    depth = int(indices.shape[1]) - 1

    def body(
        k: Kernel, ids: Array, indices: Array, weights: Array, table: Array, out: Array
    ) -> None:
        width, extents = product(table.shape[1:]), out.shape[:depth]
        current, norm = k.cell(-1), k.cell(tirx.const(0, "float32"))

        def close_run() -> None:
            if norm_power:
                scale = 1 / (tirx.sqrt(norm.value) if norm_power == 2 else norm.value)
                with k.when(current.value >= 0), k.loop(width) as i:
                    out[current.value * width + i] *= scale

        _fill(k, out, 0)
        with k.loop(ids.size) as entry:
            place = [k.let(as_index(indices[entry, axis])) for axis in range(depth)]
            row, weight = k.let(as_index(ids[entry])), k.let(weights[entry])
            valid = tirx.all(in_range(row, table.shape[0]), *map(in_range, place, extents))
            with k.checked(valid, "embedding lookup: an id or an index is out of range"):
                bag = k.let(ravel(place, extents))
                with k.when(bag != current.value):
                    close_run()
                    current.value, norm.value = as_index(bag), 0
                norm.value += weight * weight if norm_power == 2 else weight
                with k.loop(width) as i:
                    out[bag * width + i] += table[row * width + i] * weight
        close_run()

    inputs, attrs = [ids, indices, weights, table], named.EmbeddingBags(norm_power).attrs
    return extern("embedding_bags", inputs, [(shape, "float32")], body, attrs=attrs)[0]


def true_coordinates(mask: te.Tensor, count: Expr) -> te.Tensor:
    """The coordinates of the `count` true elements of `mask`, in row-major order."""

    def body(k: Kernel, mask: Array, out: Array) -> None:
        found = k.cell(0)
        with k.loop(mask.size) as i, k.when(mask[i]):
            for axis, coordinate in enumerate(unravel(as_index(i), mask.shape)):
                out[found.value, axis] = as_index(coordinate)
            found.value += 1

    outputs = [([count, len(mask.shape)], INDEX)]
    return extern("true_coordinates", [mask], outputs, body, named.TrueCoordinates().attrs)[0]


def unique(data: te.Tensor, index_dtype: str) -> list[te.Tensor]:
    """A vector's distinct values as they first appear (padded), each one's place, and the count."""
    dtype, length = str(data.dtype), data.shape[0]

    def body(k: Kernel, source: Array, values: Array, places: Array, count: Array) -> None:
        slots = k.scratch([2 * source.size + 1], INDEX, "slots")
        _fill(k, slots, -1)
        count[0] = 0
        with k.loop(source.size) as i:
            value = k.let(source[i])
            key = value
            if is_float(dtype):  # The two zeros are one value.
                key = tirx.Select(value == 0, 0, tirx.reinterpret("int32", value))
            slot = k.cell(hash_slot(key, slots.size))
            held = slots[slot.value]
            with k.repeat_while(
                tirx.if_then_else(held < 0, 0, tirx.Select(values[held] == value, 0, 1)) > 0
            ):
                slot.value = (slot.value + 1) % slots.size
            with k.when(held < 0):
                slots[slot.value] = count[0]
                values[count[0]] = value
                count[0] += 1
            places[i] = held.astype(index_dtype)

    return extern(
        "unique", [data], [([length], dtype), ([length], index_dtype), ([1], INDEX)], body
    )


def update(
    data: te.Tensor, positions: te.Tensor, values: te.Tensor, combine: Callable[[Expr, Expr], Expr]
) -> te.Tensor:
    """`data` with each value combined, in order, into its flat position. -1 stands for none."""

    def body(k: Kernel, old: Array, at: Array, new: Array, out: Array) -> None:
        with k.loop(out.size) as i:
            out[i] = old[i]
        with k.loop(at.size) as i, k.when(at[i] >= 0):
            out[at[i]] = combine(out[at[i]], new[i])

    inputs = [data, positions, values]
    return extern("update", inputs, [(list(data.shape), str(data.dtype))], body)[0]
