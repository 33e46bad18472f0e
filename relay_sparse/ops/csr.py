"""Operators on CSR and BSR matrices, which travel as three tensors: data, indices and indptr."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te
from tvm_ffi.dataclasses import py_class

from ..kernels import csr as compute
from ..kernels.csr import Csr, Product
from ..kernels.scalars import as_index, provably_different, static
from .registry import Operand, Operator, as_tensor, operand, tensor_type
from .shapes import expect_shape


@py_class("relay_sparse.SparseDenseAttrs")
class SparseDenseAttrs(tvm.ir.Attrs):
    """The operator is sparse[M, K] @ dense[K, N], with either dense side stored transposed."""

    dense_transposed: bool
    out_transposed: bool


def form_of(call: relax.Call) -> Product:
    return Product(call.attrs.dense_transposed, call.attrs.out_transposed)


def check_matrix(
    name: str, matrix: Csr, dense: Operand | None = None, blocks: bool = False
) -> None:
    """The type relation of a sparse operand, shared with `topi.sparse`."""
    data, indices, indptr = matrix
    for label, part in (("indices", indices), ("indptr", indptr)):
        if str(part.dtype) not in ("int32", "int64"):
            raise TypeError(f"{name}: {label} must be int32 or int64, not {part.dtype}")
        if len(part.shape) != 1:
            raise ValueError(f"{name}: {label} must be a vector, not of shape {list(part.shape)}")
    if len(data.shape) != 1 and not (blocks and len(data.shape) == 3):
        ranks = "1 (CSR) or 3 (BSR)" if blocks else "1"
        raise ValueError(f"{name}: data must have rank {ranks}, not {len(data.shape)}")
    if provably_different(data.shape[0], indices.shape[0]):
        raise ValueError(
            f"{name}: data has {data.shape[0]} entries but indices has {indices.shape[0]}"
        )
    if static(indptr.shape[0]) == 0:
        raise ValueError(f"{name}: indptr needs one entry more than the matrix has rows")
    if dense is not None and len(dense.shape) != 2:
        raise ValueError(f"{name}: the dense operand must have rank 2, not {len(dense.shape)}")
    if dense is not None and str(dense.dtype) != str(data.dtype):
        raise TypeError(
            f"{name}: the dense operand is {dense.dtype} but the sparse data is {data.dtype}"
        )


def _matrix_type(args: Sequence[relax.Expr]) -> Csr:
    return Csr(*map(operand, args, Csr._fields))


def _infer_dense(call: relax.Call) -> relax.TensorType:
    dense, matrix = operand(call.args[0], "dense_mat"), _matrix_type(call.args[1:])
    check_matrix("sparse_dense", matrix, dense, blocks=True)
    return tensor_type(form_of(call).out_shape(matrix.rows, dense.shape), dense.dtype)


def _lower_dense(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def sparse_dense(dense: te.Tensor, *matrix: te.Tensor) -> te.Tensor:
        return compute.csr_product(Csr(*matrix), dense, form_of(call))

    return builder.call_te(sparse_dense, *call.args)


def _infer_add(call: relax.Call) -> relax.TensorType:
    dense, matrix = operand(call.args[0], "dense_mat"), _matrix_type(call.args[1:])
    check_matrix("sparse_add", matrix, dense)
    if provably_different(matrix.rows, dense.shape[0]):
        raise ValueError(
            f"sparse_add: dense_mat has {dense.shape[0]} rows but sparse_mat has {matrix.rows}"
        )
    return tensor_type(dense.shape, dense.dtype)


def _lower_add(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    dense, data, indices, indptr = call.args
    indptr = expect_shape(builder, indptr, [dense.ty.shape[0] + 1])

    def sparse_add(dense: te.Tensor, *matrix: te.Tensor) -> te.Tensor:
        return compute.sparse_add(dense, Csr(*matrix))

    return builder.call_te(sparse_add, dense, data, indices, indptr)


def _infer_transpose(call: relax.Call) -> tvm.ir.TupleType:
    matrix = _matrix_type(call.args[:3])
    check_matrix("sparse_transpose", matrix)
    (columns,) = call.args[3].values
    parts = [tensor_type(part.shape, part.dtype) for part in matrix[:2]]
    return tvm.ir.TupleType(
        [*parts, tensor_type([compute.simplify_extent(columns + 1)], matrix.indptr.dtype)]
    )


def _lower_transpose(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, indices, indptr, columns = call.args

    def sparse_transpose(*args: Any) -> list[te.Tensor]:
        return compute.sparse_transpose(Csr(*args[:3]), args[3][0])

    return builder.call_te(
        sparse_transpose,
        data,
        expect_shape(builder, indices, data.ty.shape.values),
        indptr,
        columns,
    )


SPARSE_DENSE = Operator("sparse_dense", _infer_dense, _lower_dense)
SPARSE_ADD = Operator("sparse_add", _infer_add, _lower_add)
SPARSE_TRANSPOSE = Operator("sparse_transpose", _infer_transpose, _lower_transpose)


def _matrix(sparse_mat: Any) -> Csr:
    """From a 3-sequence, or an object with `data`, `indices` and `indptr`."""
    if getattr(sparse_mat, "format", "csr") not in ("csr", "bsr"):
        sparse_mat = sparse_mat.tocsr()  # SciPy's CSC has the same fields, with another meaning.
    if hasattr(sparse_mat, "indptr"):
        return Csr(*(as_tensor(getattr(sparse_mat, field)) for field in Csr._fields))
    return Csr(*(as_tensor(sparse_mat[field]) for field in range(3)))


def _check_columns(name: str, sparse_mat: Any, dense: relax.Expr) -> None:
    shape, given = getattr(sparse_mat, "shape", None), operand(dense, "dense_mat").shape
    if shape is not None and given and provably_different(shape[1], given[-1]):
        raise ValueError(f"{name}: sparse_mat has {shape[1]} columns but dense_mat has {given[-1]}")


def product(matrix: Csr, dense: relax.Expr, form: Product) -> relax.Call:
    attrs = SparseDenseAttrs(
        dense_transposed=form.dense_transposed, out_transposed=form.out_transposed
    )
    return SPARSE_DENSE(dense, *matrix, attrs=attrs)


def sparse_dense(dense_mat: Any, sparse_mat: Any, sparse_lhs: bool = False) -> relax.Call:
    """`dense_mat @ sparse_mat.T`, or `sparse_mat @ dense_mat.T` with `sparse_lhs`; CSR or BSR."""
    dense = as_tensor(dense_mat)
    _check_columns("sparse_dense", sparse_mat, dense)
    return product(
        _matrix(sparse_mat), dense, Product(dense_transposed=True, out_transposed=not sparse_lhs)
    )


def sparse_add(dense_mat: Any, sparse_mat: Any) -> relax.Call:
    """The dense sum of a dense matrix and a CSR one."""
    dense = as_tensor(dense_mat)
    _check_columns("sparse_add", sparse_mat, dense)
    return SPARSE_ADD(dense, *_matrix(sparse_mat))


class Transposed(Csr):
    """The (data, indices, indptr) of a transposed matrix."""

    def astuple(self) -> relax.Tuple:
        return relax.Tuple(list(self))


def sparse_transpose(x: Any, shape: Sequence[Any] | None = None) -> Transposed:
    """Transpose a CSR matrix. One that has no `shape`, and is given none, is taken to be square."""
    matrix = _matrix(x)
    shape = getattr(x, "shape", None) if shape is None else shape
    columns = _matrix_type(matrix).rows if shape is None else shape[1]
    call = SPARSE_TRANSPOSE(*matrix, relax.ShapeExpr([as_index(columns)]))
    return Transposed(*(as_tensor(relax.TupleGetItem(call, field)) for field in range(3)))
