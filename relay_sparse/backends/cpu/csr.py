"""CSR and BSR products whose sparse side arrives at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.target import Target

from ...kernels.builder import Array, Kernel
from ...kernels.csr import MALFORMED, Csr, Product, row_entries, rows_are_valid
from ...kernels.scalars import Expr, as_index, ceil_div, item_bytes, shuffle, smaller, splat, static
from ..targets import resolve_target
from .machine import Machine, machine_for
from .tiles import sparse_row

_STRIP_VECTORS = (8, 4, 2, 1)
# Packing a strip of the dense side pays once each of its rows is used about this often.
_PACK_REUSE = 2
# Rows are validated in runs of about this many entries, which the run before has prefetched.
_RUN_ENTRIES = 2048


@dataclass(frozen=True)
class _Operands:
    k: Kernel
    machine: Machine
    matrix: Csr
    dense: Array
    bias: Array | None
    out: Array
    form: Product

    @property
    def depth(self) -> Expr:
        return self.form.depth_and_columns(self.dense.shape)[0]

    @property
    def columns(self) -> Expr:
        return self.form.depth_and_columns(self.dense.shape)[1]

    def initial(self, row: Expr) -> Expr:
        return tirx.const(0, self.out.dtype) if self.bias is None else self.bias[row]

    def terms(self, entry: Expr, within: Expr) -> list[tuple[Expr, Expr]]:
        """(dense row, weight) for row `within` of a stored block."""
        height, width = self.matrix.block
        first = as_index(self.matrix.indices[entry]) * width
        return [
            (first + j, self.matrix.data[(entry * height + within) * width + j])
            for j in range(width)
        ]

    def each_row(self, first: Expr, stop: Expr, body: Callable[[Expr, Expr, Expr], None]) -> None:
        """Call `body(row, block row, row within the block)`."""
        height = self.matrix.block[0]
        with self.k.loop(first, stop) as block_row, self.k.loop(height) as within:
            body(block_row * height + within, block_row, within)

    def span(self, block_row: Expr) -> list[Expr]:
        return [as_index(self.matrix.indptr[block_row + end]) for end in (0, 1)]


def emit_product(
    k: Kernel, matrix: Csr, dense: Array, bias: Array | None, out: Array, form: Product
) -> None:
    # Plain TVM and tensor expressions pass no machine, only the target that is current, if any.
    machine = machine_for(Target.current(allow_none=True) or resolve_target("llvm"))
    operands = _Operands(k, machine, matrix, dense, bias, out, form)
    depth, columns = operands.depth, operands.columns

    def times_vector(first: Expr, stop: Expr) -> None:
        length = k.let(matrix.indptr.size * _RUN_ENTRIES // (matrix.indices.size + 1) + 1)
        with k.loop(ceil_div(stop - first, length)) as run:
            start = k.let(first + run * length)
            end = k.let(smaller(start + length, stop))
            with k.checked(rows_are_valid(k, matrix, start, end, depth), MALFORMED):
                operands.each_row(start, end, lambda *row: _dot(operands, *row))

    def times_matrix(first: Expr, stop: Expr) -> None:
        with k.checked(rows_are_valid(k, matrix, first, stop, depth), MALFORMED):
            used = (
                as_index(matrix.indptr[stop] - matrix.indptr[first])
                * matrix.block[0]
                * matrix.block[1]
            )
            with k.when(used > depth * _PACK_REUSE):
                _by_strips(operands, first, stop)
            with k.otherwise():
                operands.each_row(first, stop, lambda *row: _unpacked(operands, *row))

    def rows(first: Expr, stop: Expr) -> None:
        k.branch(columns == 1, lambda: times_vector(first, stop), lambda: times_matrix(first, stop))

    k.threaded(matrix.indptr.size - 1, matrix.data.size * (columns + 3) // 4 + out.size, rows)


def _dot(operands: _Operands, row: Expr, block_row: Expr, within: Expr) -> None:
    k, matrix, dense = operands.k, operands.matrix, operands.dense
    height, width = matrix.block
    start, stop = (k.let(end) for end in operands.span(block_row))
    total = k.cell(operands.initial(row))
    if width in (4, 8, 16):
        lanes, entries = width, 1
    else:
        lanes = entries = 4 if (height, width) == (1, 1) else 0
    if lanes:

        def products(entry: Expr) -> Expr:
            weights = matrix.data.load((entry * height + within) * width, lanes)
            if entries == 1:
                return weights * dense.load(as_index(matrix.indices[entry]) * width, lanes)
            return weights * shuffle(
                [dense[matrix.indices[entry + j]] for j in range(lanes)], range(lanes)
            )

        chains = [k.cell(splat(tirx.const(0, dense.dtype), lanes)) for _ in range(2)]
        rounds = k.let((stop - start) // (2 * entries))
        with k.loop(rounds) as number:
            if entries > 1:
                for array in (matrix.indices, matrix.data):
                    array.prefetch(start + number * 2 * entries + 2 * _RUN_ENTRIES)
            for chain, cell in enumerate(chains):
                cell.value += products(start + (number * 2 + chain) * entries)
        total.value += _sum_of_lanes(k, chains[0].value + chains[1].value, lanes)
        start = start + rounds * 2 * entries
    with k.loop(start, stop) as entry:
        for depth, weight in operands.terms(entry, within):
            total.value += weight * dense[depth]
    operands.out[row] = total.value


def _sum_of_lanes(k: Kernel, vector: Expr, lanes: int) -> Expr:
    while lanes > 1:
        (vector,), lanes = k.hold([vector]), lanes // 2
        vector = shuffle([vector], range(lanes)) + shuffle([vector], range(lanes, 2 * lanes))
    return vector


def _unpacked(operands: _Operands, row: Expr, block_row: Expr, within: Expr) -> None:
    k, form, out = operands.k, operands.form, operands.out
    with k.loop(operands.columns) as column:
        out[form.out_at(row, column)] = operands.initial(row)
    with row_entries(k, operands.matrix, block_row) as entry:
        terms = [(k.let(depth), k.let(weight)) for depth, weight in operands.terms(entry, within)]
        with k.loop(operands.columns) as column:
            for depth, weight in terms:
                out[form.out_at(row, column)] += (
                    weight * operands.dense[form.dense_at(depth, column)]
                )


def _by_strips(operands: _Operands, first: Expr, stop: Expr) -> None:
    """Cover the columns with the widest strips that fit, each packed to stay in cache."""
    k, columns = operands.k, operands.columns
    lanes = operands.machine.lanes * 4 // max(4, item_bytes(operands.dense.dtype))
    vectors = ceil_div(columns, lanes)
    packed = k.scratch(
        [operands.depth, smaller(vectors, _STRIP_VECTORS[0]) * lanes], operands.dense.dtype
    )
    done: Expr = 0
    for count in _STRIP_VECTORS:
        strips = k.let((vectors - done) // count)
        if static(strips) != 0:
            with k.loop(strips) as strip:
                _strip(operands, packed, (done + strip * count) * lanes, count, lanes, first, stop)
        done = k.let(done + strips * count)


def _strip(
    operands: _Operands, packed: Array, left: Expr, count: int, lanes: int, first: Expr, stop: Expr
) -> None:
    k, form, out, width = operands.k, operands.form, operands.out, count * lanes
    left = k.let(left)
    filled = k.let(smaller(operands.columns - left, width))
    with k.loop(operands.depth) as depth:
        packed[depth * width + width - lanes] = splat(tirx.const(0, packed.dtype), lanes)
        with k.loop(filled) as column:
            packed[depth * width + column] = operands.dense[form.dense_at(depth, left + column)]
    staged = k.scratch([width], out.dtype, "staged")

    def store(array: Array, position: Expr, vectors: Sequence[Expr]) -> None:
        for v, vector in enumerate(vectors):
            array[position + v * lanes] = vector

    def one_row(row: Expr, block_row: Expr, within: Expr) -> None:
        totals = [k.cell(splat(operands.initial(row), lanes)) for _ in range(count)]
        sparse_row(
            k,
            totals,
            operands.span(block_row),
            lambda entry: [
                (depth * width, weight) for depth, weight in operands.terms(entry, within)
            ],
            lambda offset, v: packed.load(offset + v * lanes, lanes),
        )
        results = [total.value for total in totals]

        def piecemeal() -> None:
            store(staged, 0, results)
            with k.loop(filled) as column:
                out[form.out_at(row, left + column)] = staged[column]

        is_whole = False if form.out_transposed else filled == width
        k.branch(is_whole, lambda: store(out, row * operands.columns + left, results), piecemeal)

    operands.each_row(first, stop, one_row)
