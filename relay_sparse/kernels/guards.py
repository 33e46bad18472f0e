"""Kernels that check values at run time, so that the kernels after them need not."""

from collections.abc import Callable, Sequence

from tvm import te

from .builder import Array, Kernel, extern
from .scalars import INDEX, Expr, as_index


def checked_copy(data: te.Tensor, valid: Callable[[Expr, Expr], Expr], message: str) -> te.Tensor:
    """`data`, or IndexError unless `valid(element, flat_position)` holds everywhere."""

    def body(k: Kernel, source: Array, out: Array) -> None:
        def copy(i: Expr) -> None:
            with k.checked(valid(source[i], i), message):
                out[i] = source[i]

        k.each(out.size, out.size, copy)

    return extern("checked", [data], [(list(data.shape), str(data.dtype))], body)[0]


def checked_extents(extents: Sequence[Expr], rules: Sequence[tuple[Expr, str]]) -> te.Tensor:
    """`extents` as a vector, or IndexError with the message of the first rule that fails."""

    def body(k: Kernel, out: Array) -> None:
        for position, extent in enumerate(extents):
            out[position] = as_index(extent)
        for condition, message in reversed(rules):
            with k.checked(condition, message):
                pass

    return extern("checked_shape", [], [([len(extents)], INDEX)], body)[0]
