"""The operators over `te` tensors. Their loops suit the current `Target`, or else this CPU."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, tirx

from ..backends import standalone
from ..kernels import sparse_to_dense as kernels
from ..ops.registry import Operand
from ..ops.sparse_to_dense import check_arguments
from . import sparse

__all__ = ["sparse", "sparse_to_dense"]


def sparse_to_dense(
    sparse_indices: te.Tensor,
    output_shape: Sequence[Any],
    sparse_values: te.Tensor,
    default_value: Any = None,
) -> te.Tensor:
    """As `relay_sparse.sparse_to_dense`. The default is a number, an expression or a 0-D tensor."""
    default = default_value
    if not isinstance(default, te.Tensor):
        is_expression = isinstance(default, tvm.ir.Expr)
        scalar = default if is_expression else tirx.const(default or 0, str(sparse_values.dtype))
        default = standalone.compute("default", [], (), lambda _at: scalar)
    indices, values, fill = (
        Operand(list(x.shape), str(x.dtype)) for x in (sparse_indices, sparse_values, default)
    )
    check_arguments(indices, output_shape, values, fill)
    dense = kernels.sparse_to_dense(sparse_indices, list(output_shape), sparse_values, default)
    return standalone.fit_tensor(dense)
