"""Call a hand-written kernel from a rewrite."""

from collections.abc import Callable, Sequence
from typing import Any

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
    return call_with_outputs(builder, name, inputs, [(shape, dtype)], body, *extents)


def call_with_outputs(
    builder: relax.BlockBuilder,
    name: str,
    inputs: Sequence[relax.Expr],
    outputs: Sequence[tuple[Sequence[Expr], str]],
    body: Callable[..., None],
    *extents: Expr,
) -> relax.Call:
    """As `call_kernel`, with a (shape, dtype) for each output. Several come as a tuple."""

    def compute(tensors: list[te.Tensor], shapes: list[list[Expr]], extents: list[Expr]) -> Any:
        results = extern(
            name,
            tensors,
            [(shape, dtype) for shape, (_, dtype) in zip(shapes, outputs, strict=True)],
            lambda k, *arrays: body(k, *map(folded, extents), *arrays),
        )
        return results if len(results) > 1 else results[0]

    shapes = [[*map(as_index, shape)] for shape, _ in outputs]
    return builder.call_te(
        compute, list(inputs), shapes, [*map(as_index, extents)], primfunc_name_hint=name
    )
