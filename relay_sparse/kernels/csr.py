"""What CSR kernels share on every target, and the portable product, add and transpose.

Columns may be unsorted or repeated; repeats add up, as in SciPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import te, tirx

from . import named
from .builder import Array, Kernel, extern
from .scalars import Expr, as_index

MALFORMED = "sparse matrix: indptr decreases or passes the end, or a column index is out of range"


class Csr(NamedTuple):
    """Tensors or `Array`s. 3-D `data` holds blocks (BSR), which the other two then count."""

    data: Any
    indices: Any
    indptr: Any

    @property
    def block(self) -> tuple[int, int]:
        shape = self.data.shape
        return (int(shape[1]), int(shape[2])) if len(shape) == 3 else (1, 1)

    @property
    def rows(self) -> Expr:
        return simplify_extent((self.indptr.shape[0] - 1) * self.block[0])


@dataclass(frozen=True)
class Product:
    """The form of `sparse[M, K] @ dense[K, N]`: either dense side may be stored transposed."""

    dense_transposed: bool = False
    out_transposed: bool = False

    def depth_and_columns(self, dense_shape: Sequence[Expr]) -> tuple[Expr, Expr]:
        return (
            (dense_shape[1], dense_shape[0])
            if self.dense_transposed
            else (dense_shape[0], dense_shape[1])
        )

    def out_shape(self, rows: Expr, dense_shape: Sequence[Expr]) -> list[Expr]:
        columns = self.depth_and_columns(dense_shape)[1]
        return [columns, rows] if self.out_transposed else [rows, columns]

    def dense_at(self, depth: Expr, column: Expr) -> tuple[Expr, Expr]:
        return (column, depth) if self.dense_transposed else (depth, column)

    def out_at(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return (column, row) if self.out_transposed else (row, column)


def simplify_extent(extent: Expr) -> Expr:
    return extent if isinstance(extent, int) else tvm.sym.Analyzer().simplify(extent)


def rows_are_valid(k: Kernel, matrix: Csr, first: Expr, stop: Expr, columns: Expr) -> Expr:
    """Whether (block) rows `first` to `stop` can be walked within bounds. Both loops vectorise."""
    indices, indptr = matrix.indices, matrix.indptr
    faults = k.cell(tirx.const(0, "int32"), "faults")
    with k.loop(first, stop) as row:
        faults.value = faults.value | (indptr[row] > indptr[row + 1]).astype("int32")
    stored = tirx.min(as_index(indices.size), as_index(matrix.data.shape[0]))
    begin, end = k.let(as_index(indptr[first])), k.let(as_index(indptr[stop]))
    valid = k.cell(tirx.const(False), "valid")
    with k.when(tirx.all(faults.value == 0, begin >= 0, end <= stored)):
        unsigned = "u" + indices.dtype
        widest = k.cell(tirx.const(0, unsigned), "widest")
        with k.loop(begin, end) as entry:
            widest.value = tirx.max(widest.value, indices[entry].astype(unsigned))
        limit = tirx.min(
            as_index(columns // matrix.block[1]), as_index(tirx.max_value(indices.dtype))
        )
        valid.value = tirx.any(begin == end, widest.value.astype("uint64") < limit.astype("uint64"))
    return valid.value


def row_entries(k: Kernel, matrix: Csr, row: Expr) -> Any:
    """A loop over the stored entries of a (block) row."""
    return k.loop(as_index(matrix.indptr[row]), as_index(matrix.indptr[row + 1]))


def product_arguments(
    kernel: named.CsrProduct, arrays: Sequence[Array]
) -> tuple[Csr, Array, Array | None, Array, Product]:
    """The matrix, the dense side, the bias, the result and the form."""
    data, indices, indptr, dense, *bias, out = arrays
    form = Product(bool(kernel.dense_transposed), bool(kernel.out_transposed))
    return Csr(data, indices, indptr), dense, next(iter(bias), None), out, form


def csr_product(
    matrix: Csr, dense: te.Tensor, form: Product, bias: te.Tensor | None = None
) -> te.Tensor:
    """`matrix @ dense` in `form`, plus one `bias` per row of `matrix`."""
    kernel = named.CsrProduct(form.dense_transposed, form.out_transposed)

    def body(k: Kernel, *arrays: Array) -> None:
        matrix, dense, bias, out, _ = product_arguments(kernel, arrays)
        depth, columns = form.depth_and_columns(dense.shape)
        height, width = matrix.block
        with k.parallel(matrix.rows) as row:
            band = row // height
            is_valid = rows_are_valid(k, matrix, band, band + 1, depth)
            with k.checked(is_valid, MALFORMED), k.loop(columns) as column:
                total = k.cell(tirx.const(0, out.dtype) if bias is None else bias[row])
                with row_entries(k, matrix, band) as entry, k.loop(width) as offset:
                    at = as_index(matrix.indices[entry]) * width + offset
                    weight = matrix.data[(entry * height + row % height) * width + offset]
                    total.value += weight * dense[form.dense_at(at, column)]
                out[form.out_at(row, column)] = total.value

    inputs = [*matrix, dense] if bias is None else [*matrix, dense, bias]
    outputs = [(form.out_shape(matrix.rows, dense.shape), dense.dtype)]
    return extern("csr_product", inputs, outputs, body, kernel.attrs)[0]


def sparse_add(dense: te.Tensor, matrix: Csr) -> te.Tensor:
    def body(
        k: Kernel, dense: Array, data: Array, indices: Array, indptr: Array, out: Array
    ) -> None:
        matrix, (rows, columns) = Csr(data, indices, indptr), out.shape
        with k.parallel(rows) as row:
            with k.loop(columns) as column:
                out[row, column] = dense[row, column]
            with (
                k.checked(rows_are_valid(k, matrix, row, row + 1, columns), MALFORMED),
                row_entries(k, matrix, row) as entry,
            ):
                out[row, indices[entry]] += data[entry]

    return extern("sparse_add", [dense, *matrix], [(dense.shape, dense.dtype)], body)[0]


def sparse_transpose(matrix: Csr, columns: Expr) -> list[te.Tensor]:
    """A counting sort by column, so each row of the result is sorted."""

    def body(k: Kernel, *arrays: Array) -> None:
        source, result = Csr(*arrays[:3]), Csr(*arrays[3:])
        ends = result.indptr
        with k.parallel(ends.size) as column:
            ends[column] = 0
        with k.parallel(result.indices.size) as entry:
            result.data[entry], result.indices[entry] = 0, 0
        with k.checked(rows_are_valid(k, source, 0, source.rows, ends.size - 1), MALFORMED):
            with k.loop(as_index(source.indptr[0]), as_index(source.indptr[source.rows])) as entry:
                ends[source.indices[entry]] += 1
            with k.loop(1, ends.size) as column:
                ends[column] += ends[column - 1]
            # Filling each column from its end leaves `ends` holding the columns' starts.
            with k.loop(source.rows) as countdown:
                row = source.rows - 1 - countdown
                with row_entries(k, source, row) as entry:
                    column = k.let(source.indices[entry])
                    ends[column] -= 1
                    result.data[ends[column]] = source.data[entry]
                    result.indices[ends[column]] = row.astype(result.indices.dtype)

    outputs = [(part.shape, part.dtype) for part in matrix[:2]] + [
        ([columns + 1], matrix.indptr.dtype)
    ]
    return extern("sparse_transpose", matrix, outputs, body, named.SparseTranspose().attrs)
