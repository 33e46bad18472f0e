"""Embedding bags: gather rows of a table, weigh them, and add up those of each bag.

Bag b holds the entries from splits[b] to splits[b + 1], as a row of a CSR matrix does. Where there
are no splits, each row of `ids` is a bag.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from tvm import te, tirx

from . import qnn
from .builder import Array, Kernel, extern
from .scalars import (
    INDEX,
    Expr,
    as_divisor,
    as_index,
    element_dtype,
    in_range,
    lanes_of,
    larger,
    product,
    smaller,
    splat,
    static,
)


class Divisor(StrEnum):
    """What a bag's sum is divided by."""

    NONE = "none"
    COUNT = "count"  # An empty bag gives NaN.
    COUNT_OR_ONE = "count_or_one"
    ROOT_OF_COUNT_OR_ONE = "root_of_count_or_one"


def optional_operands(attrs: Any, given: Sequence[Any]) -> tuple[Any, Any]:
    """The splits and the weights, or None for each, from what follows a bag's table and ids."""
    return given[0] if attrs.has_splits else None, given[-1] if attrs.has_weights else None


class Bags:
    """The operands of a bag operator inside a kernel. No value in them can make it read astray."""

    def __init__(self, k: Kernel, attrs: Any, table: Array, ids: Array, *others: Array) -> None:
        self._k, self._divisor, self._rows, self._ids = k, attrs.divisor, table.shape[0], ids
        self._skips_zeros = bool(attrs.skips_zeros)
        self._splits, self._weights = optional_operands(attrs, others)
        self.count = self._splits.size - 1 if self._splits else product(ids.shape[:-1])

    def check(self) -> None:
        k, ids, splits = self._k, self._ids, self._splits

        def check_id(entry: Expr) -> None:
            with k.when(tirx.Not(in_range(ids[entry], self._rows))):
                k.fail("embedding lookup: an index is out of range")

        k.each(ids.size, 0, check_id)
        if splits:
            check_splits(k, splits, ids.size)

    def _bounds(self, bag: Expr) -> tuple[Expr, Expr]:
        if not self._splits:
            return bag * self._ids.shape[-1], (bag + 1) * self._ids.shape[-1]
        return larger(self._splits[bag], 0), smaller(self._splits[bag + 1], self._ids.size)

    @contextmanager
    def entries(self, bag: Expr) -> Iterator[tuple[Expr, Expr | None]]:
        """A loop over a bag: each entry's row of the table, and its weight if it has one."""
        k = self._k
        with k.loop(*self._bounds(bag)) as entry:
            row = k.let(as_index(self._ids[entry]))
            with k.when(in_range(row, self._rows)):
                yield row, k.let(self._weights[entry]) if self._weights else None

    def weighed(self, value: Expr, weight: Expr | None) -> Expr:
        """`value` is a scalar or a vector from the table."""
        if weight is None:
            return value
        term = value * splat(weight, lanes_of(value))
        zero = splat(tirx.const(0, element_dtype(value)), lanes_of(value))
        return tirx.Select(value == zero, zero, term) if self._skips_zeros else term

    def divided(self, bag: Expr, total: Expr) -> Expr:
        if self._divisor == Divisor.NONE:
            return total
        first, stop = self._bounds(bag)
        count = stop - first if self._divisor == Divisor.COUNT else larger(stop - first, 1)
        count = as_index(count).astype(element_dtype(total))
        is_root = self._divisor == Divisor.ROOT_OF_COUNT_OR_ONE
        return total / splat(tirx.sqrt(count) if is_root else count, lanes_of(total))


def check_splits(k: Kernel, splits: Array, entries: Expr) -> None:
    def check(bag: Expr) -> None:
        before = tirx.if_then_else(bag > 0, as_index(splits[larger(bag - 1, 0)]), as_index(0))
        with k.when(tirx.any(as_index(splits[bag]) < before, as_index(splits[bag]) > entries)):
            k.fail("row splits must not fall, nor pass the number of values")

    k.each(splits.size, 0, check)


def bag(attrs: Any, shape: Sequence[Expr], dtype: str, *operands: te.Tensor) -> te.Tensor:
    def body(k: Kernel, table: Array, *arrays: Array) -> None:
        *others, out = arrays
        bags, units = Bags(k, attrs, table, *others), product(table.shape[1:])

        def element(position: Expr) -> None:
            number, unit = position // as_divisor(units), position % as_divisor(units)
            total = k.cell(tirx.const(0, dtype))
            with bags.entries(number) as (row, weight):
                value = table[row * units + unit].astype(dtype)
                total.value += bags.weighed(value, weight)
            out[position] = bags.divided(number, total.value)

        bags.check()
        k.each(out.size, out.size, element)

    return extern("bag", operands, [(shape, dtype)], body)[0]


def scale(splits: te.Tensor, ids: te.Tensor, weights: te.Tensor, factors: te.Tensor) -> te.Tensor:
    """Each weight times `factors[bag, id]`; either axis of `factors` may be 1."""

    def body(
        k: Kernel, splits: Array, ids: Array, weights: Array, factors: Array, out: Array
    ) -> None:
        def scale_bag(bag: Expr) -> None:
            with k.loop(splits[bag], splits[bag + 1]) as entry:
                pairs = zip((bag, ids[entry]), factors.shape, strict=True)
                out[entry] = (
                    weights[entry] * factors[[0 if static(n) == 1 else i for i, n in pairs]]
                )

        k.each(splits.size - 1, 0, scale_bag)

    outputs = [(weights.shape, weights.dtype)]
    return extern("scale_bags", [splits, ids, weights, factors], outputs, body)[0]


def quantize(splits: te.Tensor, weights: te.Tensor, scheme: str) -> list[te.Tensor]:
    """What a dynamic-range layer makes of each bag as a dense row: its steps, and their size.

    The steps count from the zero point, so the zeros of the dense row need none.
    """

    def body(k: Kernel, splits: Array, weights: Array, steps: Array, scales: Array) -> None:
        def quantize_bag(bag: Expr) -> None:
            low, high = (k.cell(tirx.const(0, "float32")) for _ in range(2))
            with k.loop(splits[bag], splits[bag + 1]) as entry:
                value = k.let(weights[entry])
                low.value = tirx.Select(tirx.isnan(value), value, tirx.Min(value, low.value))
                high.value = tirx.Select(tirx.isnan(value), value, tirx.Max(value, high.value))
            ranges = qnn.DynamicRange(*k.hold(qnn.dynamic_range(low.value, high.value, scheme)))
            scales[bag] = ranges.scale
            with k.loop(splits[bag], splits[bag + 1]) as entry:
                stored = qnn.quantize_dynamic(
                    weights[entry], ranges.multiplier, ranges.zero_point, scheme
                )
                steps[entry] = stored.astype("int32") - ranges.zero_point

        k.each(scales.size, 0, quantize_bag)

    outputs = [(weights.shape, "int32"), ([splits.shape[0] - 1, 1], "float32")]
    return extern("quantize_bags", [splits, weights], outputs, body)


def join(starts: Sequence[int], *parts: te.Tensor) -> list[te.Tensor]:
    """Bags side by side. Each part is splits, ids and weights, and its ids count from its start."""

    def body(k: Kernel, *arrays: Array) -> None:
        *sources, splits, ids, weights = arrays
        triples = list(zip(sources[::3], sources[1::3], sources[2::3], strict=True))

        def start_bag(bag: Expr) -> None:
            splits[bag] = sum(part[bag] for part, _, _ in triples)

        def clear(entry: Expr) -> None:
            ids[entry] = 0

        def join_bag(bag: Expr) -> None:
            place = k.cell(splits[bag])
            for start, (own_splits, own_ids, own_weights) in zip(starts, triples, strict=True):
                with k.loop(own_splits[bag], own_splits[bag + 1]) as entry:
                    ids[place.value] = own_ids[entry] + start
                    weights[place.value] = own_weights[entry]
                    place.value += 1

        k.each(splits.size, 0, start_bag)
        k.each(ids.size, 0, clear)  # Entries that are in no bag must still have valid ids.
        k.each(splits.size - 1, 0, join_bag)

    count = [sum(ids.shape[0] for ids in parts[1::3])]
    outputs = [(parts[0].shape, INDEX), (count, INDEX), (count, parts[2].dtype)]
    return extern("join_bags", parts, outputs, body)
