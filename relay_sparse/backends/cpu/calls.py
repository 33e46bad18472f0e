"""Call a hand-written kernel from a rewrite."""

from collections.abc import Callable, Sequence

from tvm import relax, te

from ...kernels.builder import extern
from ...kernels.scalars import Expr, as_index, folded


def call_kernel(
    builder: relax.BlockBuilder,
    name: str,
    inputs: Sequence[relax.Expr],
    shape: Sequence[Expr],
    dtype: str,
    body: Callable[..., None],
    *extents: Expr,
) -> relax.Call:
    """A call of `body(kernel, *extents, *input arrays, output array)`.

    A kernel has its own copy of each symbolic variable, so it must get them through `extents`.
    """

    def compute(tensors: list[te.Tensor], shape: list[Expr], extents: list[Expr]) -> te.Tensor:
        return extern(
            name,
            tensors,
            [(shape, dtype)],
            lambda k, *arrays: body(k, *map(folded, extents), *arrays),
        )[0]

    return builder.call_te(
        compute,
        list(inputs),
        [*map(as_index, shape)],
        [*map(as_index, extents)],
        primfunc_name_hint=name,
    )
