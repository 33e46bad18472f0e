"""Integer logic that works alike on Python numbers and on extents known only at run time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from relay_sparse.errors import InvalidModelError, UnsupportedOperatorError
from relay_sparse.kernels.scalars import Expr, as_index, folded


def is_static(*values: Expr) -> bool:
    return all(isinstance(value, int | np.integer | np.bool_) for value in values)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if is_static(condition):
        return then if condition else otherwise
    return tirx.Select(tirx.convert(condition), as_index(then), as_index(otherwise))


def all_of(*conditions: Expr) -> Expr:
    if any(is_static(condition) and not condition for condition in conditions):
        return False
    open_ones = [tirx.convert(condition) for condition in conditions if not is_static(condition)]
    return tirx.all(*open_ones) if open_ones else True


def any_of(*conditions: Expr) -> Expr:
    if any(is_static(condition) and condition for condition in conditions):
        return True
    open_ones = [tirx.convert(condition) for condition in conditions if not is_static(condition)]
    return tirx.any(*open_ones) if open_ones else False


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if is_static(a, b) else folded(tirx.min(as_index(a), as_index(b)))


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if is_static(a, b) else folded(tirx.max(as_index(a), as_index(b)))


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return maximum(minimum(value, high), low)


def divisor(value: Expr) -> Expr:
    """`value`, or 1 where it is not positive: shapes are computed before they are checked."""
    return maximum(value, 1)


def shape_text(shape: Sequence[Expr]) -> str:
    """A shape for a message, such as [?, 3]."""
    return "[" + ", ".join(str(size) if is_static(size) else "?" for size in shape) + "]"


def require(condition: object, problem: str) -> None:
    """Refuses a model that breaks a rule of the format."""
    if not condition:
        raise InvalidModelError(problem)


def support(condition: object, feature: str) -> None:
    """Refuses a valid model that needs `feature`."""
    if not condition:
        raise UnsupportedOperatorError(f"no support for {feature}")


def counted_axis(axis: Expr, rank: int) -> tuple[Expr, tuple[Expr, str]]:
    """`axis` counted from the front, and the rule that it must be in range."""
    rule = all_of(axis >= -rank, axis < rank), f"an axis is outside a tensor of rank {rank}"
    return select(axis < 0, axis + rank, axis), rule


def normalized_axis(axis: Expr, rank: int) -> int:
    support(is_static(axis), "an axis computed at run time")
    axis, rule = counted_axis(axis, rank)
    require(*rule)
    return int(axis)
