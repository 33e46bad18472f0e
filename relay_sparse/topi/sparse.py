"""CSR products over `te` tensors. The sparse side comes from `relay_sparse.sparse.placeholder`."""

from typing import Any

from tvm import te

from ..backends import standalone
from ..kernels.csr import Csr, Product, csr_product
from ..kernels.scalars import provably_different
from ..ops.csr import check_matrix


def _product(
    name: str, sparse: Any, dense: te.Tensor, form: Product, bias: te.Tensor | None
) -> te.Tensor:
    matrix = Csr(sparse.data, sparse.indices, sparse.indptr)
    check_matrix(name, matrix, dense)
    depth, _ = form.depth_and_columns(dense.shape)
    if provably_different(sparse.shape[1], depth):
        raise ValueError(
            f"{name}: the sparse side has {sparse.shape[1]} columns but the dense side has {depth}"
        )
    if bias is not None and (
        len(bias.shape) != 1 or provably_different(bias.shape[0], matrix.rows)
    ):
        raise ValueError(
            f"{name}: the bias must have shape [{matrix.rows}], not {list(bias.shape)}"
        )
    return standalone.fit_tensor(csr_product(matrix, dense, form, bias))


def csrmv(a: Any, x: te.Tensor, y: te.Tensor | None = None) -> te.Tensor:
    """`a @ x` for `x` of shape [K, 1], plus one `y` per row."""
    if len(x.shape) != 2 or provably_different(x.shape[1], 1):
        raise ValueError(f"csrmv: x must have shape [K, 1], not {list(x.shape)}")
    return _product("csrmv", a, x, Product(), y)


def csrmm(a: Any, b: te.Tensor, c: te.Tensor | None = None) -> te.Tensor:
    """`a @ b`, plus one `c` per row."""
    return _product("csrmm", a, b, Product(), c)


def dense(data: Any, weight: Any, bias: te.Tensor | None = None) -> te.Tensor:
    """`data @ weight.T`, plus one `bias` per column. Exactly one of the two is sparse."""
    if isinstance(data, te.Tensor) == isinstance(weight, te.Tensor):
        raise NotImplementedError("dense: exactly one of data and weight must be a CSR placeholder")
    if isinstance(data, te.Tensor):
        return _product(
            "dense", weight, data, Product(dense_transposed=True, out_transposed=True), bias
        )
    out = _product("dense", data, weight, Product(dense_transposed=True), None)
    if bias is None:
        return out
    if len(bias.shape) != 1 or provably_different(bias.shape[0], out.shape[1]):
        raise ValueError(
            f"dense: the bias must have shape [{out.shape[1]}], not {list(bias.shape)}"
        )
    return standalone.compute("bias", [out, bias], out.shape, lambda at, x, b: x[at] + b[at[1]])
