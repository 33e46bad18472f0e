"""The kernels that differ between CPUs and GPUs, chosen by the current `Target`."""

from collections.abc import Sequence

from tvm import te

from . import sparse_to_dense as cpu_sparse_to_dense
from .cpu import csr as cpu_csr
from .csr import Csr, Product
from .scalars import Expr


def sparse_to_dense(
    indices: te.Tensor, shape: Sequence[Expr], values: te.Tensor, default: te.Tensor
) -> te.Tensor:
    return cpu_sparse_to_dense.sparse_to_dense(indices, shape, values, default)


def csr_product(
    matrix: Csr, dense: te.Tensor, form: Product, bias: te.Tensor | None = None
) -> te.Tensor:
    return cpu_csr.csr_product(matrix, dense, form, bias)
