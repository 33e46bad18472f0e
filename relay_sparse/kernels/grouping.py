"""Put entries that come in any order into bags; see `bags` for the result's layout.

Entries usually come sorted. That case needs only independent steps, which a GPU runs at once. For
any other order a serial counting sort then does the work again. Entries that belong to no bag come
before the first.
"""

from collections.abc import Callable, Sequence
from enum import StrEnum

from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import (
    INDEX,
    Expr,
    as_divisor,
    as_index,
    hash_slot,
    in_range,
    larger,
    product,
    ravel,
    smaller,
    unravel,
)
from .sparse_to_dense import entry_count, entry_value

_NONE = -1


class Duplicates(StrEnum):
    """What becomes of entries that have the same coordinates."""

    LAST = "last"
    ADD = "add"
    KEEP = "keep"


class Strays(StrEnum):
    """Which entries are dropped for their last coordinate. Others out of range are an error."""

    NONE = "none"
    TOO_LARGE = "too_large"
    ALL = "all"


def bisect(k: Kernel, count: Expr, is_before: Callable[[Expr], Expr]) -> Expr:
    """The first of `range(count)` at which `is_before` no longer holds."""
    low, high = k.cell(as_index(0)), k.cell(as_index(count))
    with k.repeat_while(low.value < high.value):
        (middle,) = k.hold([(low.value + high.value) >> 1])
        (is_past,) = k.hold([tirx.Select(is_before(middle), 0, 1)])
        low.value = tirx.Select(is_past == 1, low.value, middle + 1)
        high.value = tirx.Select(is_past == 1, middle, high.value)
    return low.value


def _split_sorted(k: Kernel, keys: Array, stride: Expr, splits: Array) -> None:
    def split(bag: Expr) -> None:
        splits[bag] = bisect(k, keys.size, lambda entry: as_index(keys[entry]) < bag * stride)

    k.each(splits.size, 0, split)


def counting_sort(
    k: Kernel,
    count: Expr,
    bag_of: Callable[[Expr], Expr],
    splits: Array,
    move: Callable[[Expr, Expr], None],
) -> None:
    """Fill `splits`, and call `move(entry, place)`. The entries of a bag keep their order."""

    def slot(entry: Expr) -> Expr:
        bag = k.let(as_index(bag_of(entry)))
        return k.let(tirx.Select(in_range(bag, splits.size - 1), bag + 1, as_index(0)))

    with k.loop(splits.size) as bag:
        splits[bag] = 0
    with k.loop(count) as entry:
        splits[slot(entry)] += 1
    total = k.cell(0)
    with k.loop(splits.size) as bag:
        (size,) = k.hold([splits[bag]])
        splits[bag] = total.value
        total.value += size
    with k.loop(count) as entry:
        at = slot(entry)
        move(entry, splits[at])
        splits[at] += 1


def group_segments(
    segments: te.Tensor, count: Expr, is_sorted: bool, *payloads: te.Tensor
) -> list[te.Tensor]:
    """The splits of `count` bags, and each payload in their order. One of size 1 is broadcast.

    If the ids must be sorted, a negative one is an error. If not, it is dropped.
    """

    def body(k: Kernel, segments: Array, *arrays: Array) -> None:
        sources, (splits, *outs) = arrays[: len(payloads)], arrays[len(payloads) :]
        is_mixed = k.cell(tirx.const(0, "int32"))

        def move(entry: Expr, place: Expr) -> None:
            for source, out in zip(sources, outs, strict=True):
                out[place] = source[smaller(entry, source.size - 1)]

        def visit(entry: Expr) -> None:
            segment = k.let(as_index(segments[entry]))
            with k.when(tirx.any(segment >= splits.size - 1, segment < 0 if is_sorted else False)):
                k.fail("a segment id is outside the output")
            with k.when(segment < as_index(segments[larger(entry - 1, 0)])):
                if is_sorted:
                    k.fail("segment ids must be sorted")
                else:
                    is_mixed.value = 1
            move(entry, entry)

        k.each(segments.size, 0, visit)
        _split_sorted(k, segments, 1, splits)
        if not is_sorted:
            with k.when(is_mixed.value == 1):
                counting_sort(k, segments.size, segments.load, splits, move)

    outputs = [([count + 1], INDEX), *((segments.shape, x.dtype) for x in payloads)]
    return extern("group_segments", [segments, *payloads], outputs, body)


def _position(
    k: Kernel, indices: Array, entry: Expr, shape: Sequence[Expr], strays: str, problem: str
) -> Expr:
    """An entry's flat position in a tensor of `shape`, or a negative number if it has none."""
    place = [k.let(as_index(indices[entry * len(shape) + axis])) for axis in range(len(shape))]
    inside = list(map(in_range, place, shape))
    position = k.cell(_NONE)
    with k.when(tirx.all(*inside)):
        position.value = ravel(place, shape)
    with k.otherwise():
        excuses = {Strays.NONE: False, Strays.TOO_LARGE: place[-1] >= 0, Strays.ALL: True}
        with k.when(tirx.Not(tirx.all(tirx.convert(excuses[Strays(strays)]), *inside[:-1]))):
            k.fail(problem)
    return position.value


def _merge_duplicates(k: Kernel, keys: Array, values: Array, duplicates: str) -> None:
    """Fold each entry into the first that has its key."""
    slots = k.scratch([2 * keys.size + 1], INDEX, "slots")
    with k.loop(slots.size) as slot:
        slots[slot] = _NONE
    with k.loop(keys.size) as entry, k.when(keys[entry] >= 0):
        slot = k.cell(hash_slot(keys[entry], slots.size))
        first = slots[slot.value]
        with k.repeat_while(tirx.all(first != _NONE, keys[larger(first, 0)] != keys[entry])):
            slot.value = tirx.Select(slot.value + 1 < slots.size, slot.value + 1, as_index(0))
        with k.when(first == _NONE):
            slots[slot.value] = entry
        with k.otherwise():
            adds = duplicates == Duplicates.ADD
            values[first] = values[first] + values[entry] if adds else values[entry]
            keys[entry] = _NONE


def group_entries(
    indices: te.Tensor,
    shape: Sequence[Expr],
    values: te.Tensor,
    matrix: Sequence[Expr],
    duplicates: str,
    strays: str,
    problem: str,
) -> list[te.Tensor]:
    """The splits, ids and weights of a sparse tensor of `shape` that is reshaped to `matrix`."""
    width = as_divisor(matrix[1])

    def body(
        k: Kernel, indices: Array, values: Array, splits: Array, ids: Array, weights: Array
    ) -> None:
        is_mixed = k.cell(tirx.const(0, "int32"))

        def locate(entry: Expr) -> None:  # Until the last step, `ids` holds flat positions.
            ids[entry] = _position(k, indices, entry, shape, strays, problem)
            weights[entry] = entry_value(values, entry)

        def compare(entry: Expr) -> None:
            with k.when(ids[entry + 1] <= ids[entry]):
                is_mixed.value = 1

        def to_column(entry: Expr) -> None:
            position = as_index(larger(ids[entry], 0)).astype("uint64")
            ids[entry] = as_index(position % as_index(width).astype("uint64"))

        k.each(ids.size, 0, locate)
        k.each(larger(ids.size - 1, 0), 0, compare)
        _split_sorted(k, ids, width, splits)
        with k.when(is_mixed.value == 1):
            keys, held = (k.scratch([larger(ids.size, 1)], x.dtype) for x in (ids, weights))
            keys.size = ids.size
            with k.loop(ids.size) as entry:
                keys[entry], held[entry] = ids[entry], weights[entry]
            if duplicates != Duplicates.KEEP:
                _merge_duplicates(k, keys, held, duplicates)

            def move(entry: Expr, place: Expr) -> None:
                ids[place], weights[place] = keys[entry], held[entry]

            counting_sort(k, ids.size, lambda entry: keys[entry] // width, splits, move)
        k.each(ids.size, 0, to_column)

    count = [indices.shape[0] if len(indices.shape) else 1]
    outputs = [([matrix[0] + 1], INDEX), (count, INDEX), (count, values.dtype)]
    return extern("group_entries", [indices, values], outputs, body)


BINCOUNT_PROBLEM = "bincount: a value is negative, or a row is out of range"


def bincount(
    indices: te.Tensor, shape: Sequence[Expr], weights: te.Tensor, duplicates: str, strays: str
) -> te.Tensor:
    def body(k: Kernel, indices: Array, weights: Array, out: Array) -> None:
        k.each(out.size, out.size // 4, lambda position: out.__setitem__(position, 0))
        with k.loop(entry_count(indices)) as entry:
            position = _position(k, indices, entry, out.shape, strays, BINCOUNT_PROBLEM)
            with k.when(position >= 0):
                weight = entry_value(weights, entry)
                out[position] = out[position] + weight if duplicates == Duplicates.ADD else weight

    return extern("bincount", [indices, weights], [(shape, weights.dtype)], body)[0]


def row_coordinates(values: te.Tensor) -> te.Tensor:
    """For each element of `values`, a row: its coordinates but the last, and then itself."""

    def coordinate(entry: Expr, axis: Expr) -> Expr:
        *outer, last = unravel(entry, list(values.shape))
        result = as_index(values(*outer, last))
        for number, index in enumerate(outer):
            result = tirx.Select(axis == number, index, result)
        return result

    shape = [as_index(product(values.shape)), as_index(len(values.shape))]
    return te.compute(shape, coordinate, name="row_coordinates")
