"""Kernels whose steps depend on each other: running sums, stepwise products and top-k."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tvm import te, tirx

from . import fixed_point
from .builder import Array, Kernel, extern
from .scalars import Expr, as_index, ceil_div, larger, product, smaller, unravel

_COLUMNS_PER_TASK = 256


def cumsum(data: te.Tensor, merged: Sequence[Expr], exclusive: bool, reverse: bool) -> te.Tensor:
    """The running sum along the middle axis of `data` seen with the three extents `merged`."""
    outer, length, inner = merged
    strips = larger(ceil_div(inner, _COLUMNS_PER_TASK), 1)

    def body(k: Kernel, source: Array, out: Array) -> None:
        def scan(task: Expr) -> None:
            first = task % strips * _COLUMNS_PER_TASK
            stop = smaller(first + _COLUMNS_PER_TASK, inner)

            def at(step: Expr, column: Expr) -> Expr:
                row = length - 1 - step if reverse else step
                return (task // strips * length + row) * inner + column

            with k.when(length > 0), k.loop(first, stop) as column:
                out[at(0, column)] = 0 if exclusive else source[at(0, column)]
            with k.loop(1, larger(length, 1)) as step, k.loop(first, stop) as column:
                term = source[at(step - 1 if exclusive else step, column)]
                out[at(step, column)] = out[at(step - 1, column)] + term

        k.each(outer * strips, out.size, scan)

    return extern("cumsum", [data], [(list(data.shape), str(data.dtype))], body)[0]


def rows_to_reduce(data: te.Tensor, is_reduced: Sequence[Expr], shape: Sequence[Expr]) -> te.Tensor:
    """`data` as a matrix of `shape`, with the axes that `is_reduced` marks along each row."""

    def body(k: Kernel, source: Array, out: Array) -> None:
        along_row, across_rows = k.cell(1), k.cell(out.shape[1])
        strides = [k.cell(0) for _ in source.shape]
        for flag, extent, stride in reversed(
            list(zip(is_reduced, source.shape, strides, strict=True))
        ):
            for condition, step in ((flag, along_row), (tirx.Not(flag), across_rows)):
                with k.when(condition):
                    stride.value = step.value
                    step.value *= extent
        with ExitStack() as loops:
            index = [loops.enter_context(k.loop(extent)) for extent in source.shape]
            position = sum(i * stride.value for i, stride in zip(index, strides, strict=True))
            out[position] = source[index]

    return extern("rows_to_reduce", [data], [(shape, str(data.dtype))], body)[0]


def quantized_product(
    rows: te.Tensor,
    scale: float,
    output_scale: float,
    zero_point: int,
    store: Callable[[Expr], Expr],
) -> te.Tensor:
    """The product of each row. LiteRT rescales after every factor, to keep it in range."""

    def body(k: Kernel, source: Array, out: Array) -> None:
        length = source.shape[1]
        root = 1 / as_index(larger(length, 1)).astype("float64")
        real = tirx.const(scale, "float64") / tirx.pow(tirx.const(output_scale, "float64"), root)
        factor = [k.let(part) for part in fixed_point.split_real(real)]

        def multiply(row: Expr) -> None:
            total = k.cell(1)
            with k.loop(length) as i:
                term = total.value * (as_index(source[row, i]) - zero_point)
                rescaled = as_index(fixed_point.rescale_wide(term, *factor).astype("int32"))
                total.value = tirx.if_then_else(i == 0, term, rescaled)
            out[row] = store(fixed_point.rescale_wide(total.value, *factor))

        def copy(row: Expr) -> None:
            out[row] = source[row]

        k.branch(
            length == 1,
            lambda: k.each(out.size, out.size, copy),
            lambda: k.each(out.size, source.size, multiply),
        )

    return extern("quantized_product", [rows], [([rows.shape[0]], str(rows.dtype))], body)[0]


def power(base: te.Tensor, exponent: te.Tensor) -> te.Tensor:
    """Integer powers by repeated squaring; they wrap."""

    def body(k: Kernel, base: Array, exponent: Array, out: Array) -> None:
        def raise_one(i: Expr) -> None:
            square, bits = k.cell(base[i]), k.cell(exponent[i])
            out[i] = 1
            with k.repeat_while(bits.value > 0):
                with k.when(bits.value % 2 == 1):
                    out[i] *= square.value
                square.value *= square.value
                bits.value //= 2

        k.each(out.size, out.size, raise_one)

    return extern("power", [base, exponent], [(list(base.shape), str(base.dtype))], body)[0]


def top_k(data: te.Tensor, shape: Sequence[Expr], index_dtype: str) -> list[te.Tensor]:
    """The largest `shape[-1]` values of each row in falling order, and their positions.

    Among equal values the earlier comes first.
    """

    def body(k: Kernel, source: Array, values: Array, positions: Array) -> None:
        length, count = source.shape[-1], values.shape[-1]

        def select_row(row: Expr) -> None:
            base = row * count

            def value(slot: Expr) -> Expr:
                return source[row * length + as_index(positions[base + slot])]

            def ranks_below(a: Expr, b: Expr) -> Expr:
                later = positions[base + a] > positions[base + b]
                return tirx.any(value(a) < value(b), tirx.all(value(a) == value(b), later))

            def swap(a: Expr, b: Expr) -> None:
                held = k.let(positions[base + a])
                positions[base + a] = positions[base + b]
                positions[base + b] = held

            def sink(start: Expr, size: Expr) -> None:
                """Restores the heap, whose root is the lowest-ranked candidate."""
                parent, child = k.cell(start), k.cell(2 * start + 1)
                with k.repeat_while(child.value < size):
                    with (
                        k.when(child.value + 1 < size),
                        k.when(ranks_below(child.value + 1, child.value)),
                    ):
                        child.value += 1
                    with k.when(ranks_below(child.value, parent.value)):
                        swap(child.value, parent.value)
                        parent.value = child.value
                        child.value = 2 * child.value + 1
                    with k.otherwise():
                        child.value = as_index(size)

            with k.loop(count) as slot:
                positions[base + slot] = as_index(slot).astype(index_dtype)
            with k.loop(count // 2) as step:
                sink(count // 2 - 1 - step, count)
            with k.loop(count, length) as i, k.when(source[row * length + i] > value(0)):
                positions[base] = as_index(i).astype(index_dtype)
                sink(0, count)
            with k.loop(count) as step:
                last = count - 1 - step
                swap(0, last)
                values[base + last] = value(last)
                sink(0, last)

        with k.when(count > 0):
            k.each(product(values.shape[:-1]), source.size, select_row)

    return extern("top_k", [data], [(shape, str(data.dtype)), (shape, index_dtype)], body)


def find_sorted(keys: te.Tensor, queries: te.Tensor) -> te.Tensor:
    """The position of each query among the sorted `keys`, or -1."""

    def body(k: Kernel, table: Array, wanted: Array, out: Array) -> None:
        with k.loop(out.size) as i:
            low, high = k.cell(0), k.cell(as_index(table.size))
            out[i] = -1
            with k.repeat_while(low.value < high.value):
                (middle,) = k.hold([(low.value + high.value) // 2])
                with k.when(table[middle] == wanted[i]):
                    out[i] = middle
                with k.when(table[middle] < wanted[i]):
                    low.value = middle + 1
                with k.otherwise():
                    high.value = middle

    return extern("find_sorted", [keys, queries], [(list(queries.shape), "int64")], body)[0]


def fold_windows(
    data: te.Tensor,
    initial: te.Tensor,
    shape: Sequence[Expr],
    axes: Sequence[Sequence[Expr]],
    combine: Callable[[Expr, Expr], Expr],
) -> te.Tensor:
    """Each window combined in order, from `initial`. `axes` has (size, stride, dilation)s."""

    def body(k: Kernel, source: Array, first: Array, out: Array) -> None:
        def fold(position: Expr) -> None:
            total = k.cell(first[0])
            with ExitStack() as loops:
                index = [
                    i * stride + loops.enter_context(k.loop(size)) * gap
                    for i, (size, stride, gap) in zip(unravel(position, shape), axes, strict=True)
                ]
                total.value = combine(total.value, source[index])
            out[position] = total.value

        k.each(out.size, source.size, fold)

    return extern("fold_windows", [data, initial], [(shape, str(data.dtype))], body)[0]
