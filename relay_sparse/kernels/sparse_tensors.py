"""Kernels on sparse tensors, which are coordinates [entries, rank] and values, and ragged ones."""

from collections.abc import Sequence

from tvm import te, tirx

from .bags import check_splits
from .builder import Array, Kernel, extern
from .grouping import bisect, counting_sort
from .scalars import (
    INDEX,
    Expr,
    as_divisor,
    as_index,
    in_range,
    larger,
    product,
    ravel,
    smaller,
    unravel,
)

_MAX_ELEMENTS = 2.0**62


def reshape(indices: te.Tensor, old_shape: te.Tensor, new_shape: te.Tensor) -> list[te.Tensor]:
    """The coordinates in `new_shape`, and that shape with its -1 worked out."""

    def body(k: Kernel, indices: Array, old: Array, new: Array, out: Array, shape: Array) -> None:
        before, wanted = ([as_index(x[axis]) for axis in range(x.size)] for x in (old, new))
        known = [tirx.Select(n == -1, as_index(1), n) for n in wanted]
        is_sane = tirx.all(
            *(n >= 0 for n in before + known),
            *(product(n.astype("float32") for n in x) < _MAX_ELEMENTS for x in (before, known)),
            sum(tirx.Select(n == -1, 1, 0) for n in wanted) <= 1,
        )
        with k.loop(shape.size) as axis:
            shape[axis] = 0
        with k.checked(is_sane, "sparse_reshape: a shape is negative or too large", "ValueError"):
            for axis, n in enumerate(wanted):
                shape[axis] = tirx.Select(n == -1, product(before) // as_divisor(product(known)), n)
            with k.when(product(shape[axis] for axis in range(shape.size)) != product(before)):
                k.fail("sparse_reshape: the shapes differ in size", "ValueError")

        def move(entry: Expr) -> None:
            place = [k.let(as_index(indices[entry, axis])) for axis in range(old.size)]
            problem = "sparse_reshape: an index is outside the shape"
            with k.checked(tirx.all(*map(in_range, place, before)), problem):
                after = [shape[axis] for axis in range(shape.size)]
                for axis, index in enumerate(unravel(k.let(ravel(place, before)), after)):
                    out[entry, axis] = index

        k.each(indices.shape[0], 0, move)

    outputs = [([indices.shape[0], new_shape.shape[0]], INDEX), (new_shape.shape, INDEX)]
    return extern("sparse_reshape", [indices, old_shape, new_shape], outputs, body)


def sorting_order(indices: te.Tensor, shape: te.Tensor) -> list[te.Tensor]:
    """The entries in row-major order of their coordinates, by a stable merge sort; and scratch."""

    def body(k: Kernel, indices: Array, shape: Array, order: Array, spare: Array) -> None:
        count, rank = indices.shape

        def is_before(a: Expr, b: Expr) -> Expr:
            result = tirx.const(False)
            for axis in reversed(range(rank)):
                x, y = indices[a, axis], indices[b, axis]
                result = tirx.any(x < y, tirx.all(x == y, result))
            return result

        with k.loop(count) as entry:
            order[entry] = entry
            inside = (in_range(indices[entry, axis], shape[axis]) for axis in range(rank))
            with k.when(tirx.Not(tirx.all(*inside))):
                k.fail("sparse_reorder: an index is outside the shape")
        run = k.cell(1)
        with k.repeat_while(run.value < count):
            with k.loop((count + 2 * run.value - 1) // (2 * run.value)) as pair:
                first, middle, stop = k.hold(
                    [as_index(smaller((2 * pair + n) * run.value, count)) for n in range(3)]
                )
                left, right = k.cell(first), k.cell(middle)
                with k.loop(first, stop) as place:
                    a, b = (order[smaller(side.value, count - 1)] for side in (left, right))
                    is_right = tirx.all(right.value < stop, is_before(b, a))
                    with k.when(tirx.any(left.value >= middle, is_right)):
                        spare[place] = b
                        right.value += 1
                    with k.otherwise():
                        spare[place] = a
                        left.value += 1
            with k.loop(count) as place:
                order[place] = spare[place]
            run.value *= 2

    return extern("sorting_order", [indices, shape], [([indices.shape[0]], INDEX)] * 2, body)


def count_filled(indices: te.Tensor, rows: Expr) -> list[te.Tensor]:
    """The number of entries once each empty row has one; the rows' splits; the entries by row."""

    def body(k: Kernel, indices: Array, total: Array, splits: Array, order: Array) -> None:
        with (
            k.loop(order.size) as entry,
            k.when(tirx.Not(in_range(indices[entry, 0], splits.size - 1))),
        ):
            k.fail("sparse_fill_empty_rows: a row is outside dense_shape")
        counting_sort(
            k,
            order.size,
            lambda entry: indices[entry, 0],
            splits,
            lambda entry, place: order.__setitem__(place, entry),
        )
        total[0] = 0
        with k.loop(splits.size - 1) as row:
            total[0] += larger(splits[row + 1] - splits[row], 1)

    outputs = [([1], INDEX), ([rows + 1], INDEX), ([indices.shape[0]], INDEX)]
    return extern("count_filled", [indices], outputs, body)


def fill_empty_rows(total: Expr, rows: Expr, *operands: te.Tensor) -> list[te.Tensor]:
    """From coordinates, values, a default, and the splits and the order of `count_filled`: the
    new coordinates and values, which rows were empty, and where each entry went."""

    def body(k: Kernel, *arrays: Array) -> None:
        indices, values, default, splits, order, new_indices, new_values, is_empty, moved = arrays
        place, rank = k.cell(0), indices.shape[1]
        with k.loop(is_empty.size) as row:
            is_empty[row] = splits[row] == splits[row + 1]
            with k.when(splits[row] == splits[row + 1]):
                for axis in range(rank):
                    new_indices[place.value, axis] = 0 if axis else row
                new_values[place.value] = default[0]
                place.value += 1
            with k.loop(splits[row], splits[row + 1]) as sorted_place:
                entry = k.let(order[sorted_place])
                for axis in range(rank):
                    new_indices[place.value, axis] = as_index(indices[entry, axis])
                new_values[place.value], moved[entry] = values[entry], place.value
                place.value += 1

    count, rank = operands[0].shape
    outputs = [
        ([total, rank], INDEX),
        ([total], operands[1].dtype),
        ([rows], "bool"),
        ([count], INDEX),
    ]
    return extern("fill_empty_rows", operands, outputs, body)


def longest_row(splits: te.Tensor, count: Expr) -> te.Tensor:
    """The most values in a row of a ragged tensor that has `count`. It checks the splits."""

    def body(k: Kernel, splits: Array, out: Array) -> None:
        check_splits(k, splits, count)
        out[0] = 0
        with k.checked(splits.size > 0, "row splits must not be empty"):
            with k.when(splits[0] != 0):
                k.fail("row splits must start at 0")
            with k.loop(splits.size - 1) as row:
                out[0] = as_index(larger(out[0], splits[row + 1] - splits[row]))

    return extern("longest_row", [splits], [([1], INDEX)], body)[0]


def ragged_to_dense(
    shape: Sequence[Expr], values: te.Tensor, default: te.Tensor, *levels: te.Tensor
) -> te.Tensor:
    """`levels` holds the row splits of each ragged axis. Rows are padded or cut to `shape`."""

    def read(tensor: te.Tensor, first: Expr, *rest: Expr) -> Expr:
        is_inside = tirx.all(first >= 0, first < tensor.shape[0])
        return tirx.if_then_else(is_inside, tensor(first, *rest), tirx.const(0, tensor.dtype))

    def element(*index: Expr) -> Expr:
        row, conditions = index[0], []
        for splits, column in zip(levels, index[1:], strict=False):
            conditions.append(row + 1 < splits.shape[0])
            row, stop = as_index(read(splits, row)) + column, as_index(read(splits, row + 1))
            conditions.append(row < stop)
        inner = index[len(levels) + 1 :]
        conditions += (i < n for i, n in zip(inner, values.shape[1:], strict=True))
        spread = zip(inner[len(inner) - default.ndim :], default.shape, strict=True)
        padding = default(*(as_index(smaller(i, n - 1)) for i, n in spread))
        return tirx.if_then_else(tirx.all(*conditions), read(values, row, *inner), padding)

    return te.compute([as_index(n) for n in shape], element, name="ragged_to_dense")


def row_ids(splits: te.Tensor, count: Expr) -> te.Tensor:
    """The row of each of a ragged tensor's `count` values."""

    def body(k: Kernel, splits: Array, out: Array) -> None:
        def find(entry: Expr) -> None:
            out[entry] = bisect(k, splits.size, lambda row: as_index(splits[row]) <= entry) - 1

        check_splits(k, splits, out.size)
        k.each(out.size, 0, find)

    return extern("row_ids", [splits], [([count], INDEX)], body)[0]


def count_repeats(repeats: te.Tensor) -> te.Tensor:
    def body(k: Kernel, repeats: Array, out: Array) -> None:
        out[0] = 0
        with k.loop(repeats.size) as i:
            out[0] += larger(repeats[i], 0)

    return extern("count_repeats", [repeats], [([1], INDEX)], body)[0]


def repeat(values: te.Tensor, repeats: te.Tensor, total: Expr) -> te.Tensor:
    """Each value as often as `repeats` says. `total` comes from `count_repeats`."""

    def body(k: Kernel, values: Array, repeats: Array, out: Array) -> None:
        place = k.cell(0)
        with k.loop(repeats.size) as i:
            with k.loop(larger(repeats[i], 0)) as copy:
                out[place.value + copy] = values[i]
            place.value += larger(repeats[i], 0)

    return extern("repeat", [values, repeats], [([total], values.dtype)], body)[0]
