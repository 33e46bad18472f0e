"""Norms, however they are decomposed: sums along the last axis, and the arithmetic around them.

Each tensor of a norm is wide, with an element per row and channel, or narrow, with one per row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, tirx

from ..ir.graph import RESHAPES, Dataflow, Var, dtype_name, extents_of, integers
from ..kernels.scalars import Expr, product, provably_equal, static
from .epilogues import BINARY, UNARY, are_same
from .layer import Image, Layer

_SUMS = ("sparse.mean", "sparse.sum")
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **UNARY,
    **BINARY,
    **dict.fromkeys(RESHAPES, lambda x: x),
    "divide": lambda a, b: a / b,
    "square": lambda x: x * x,
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: 1 / tirx.sqrt(x),
}


@dataclass(frozen=True, eq=False)
class Term:
    """`formula` of `operands`, which are terms' variables, inputs or constants. A term with no
    formula is the sum of a wide operand's row, divided by `divisor`."""

    operands: tuple[Var | np.ndarray, ...]
    is_wide: bool
    formula: Callable[..., Expr] | None = None
    divisor: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(Layer):
    """`input` has a pixel per row. The kernel can run at the anchor, which is its first sum."""

    name = "norm"
    has_epilogue = False
    inputs: Mapping[Var, bool]  # whether each is wide
    terms: Mapping[Var, Term]  # in the order of the graph
    outputs: tuple[Var, ...]  # the terms that other operators read


def match_norm(graph: Dataflow, var: Var) -> Layer | None:
    source = graph.values[var].args[0]
    shape = extents_of(source)
    if not shape or not static(shape[-1]) or shape[-1] < 2 or not isinstance(source, relax.Var):
        return None
    finder = _Finder(graph, var, product(shape[:-1]), shape[-1])
    if not finder.add(var):
        return None
    # Take the operators that feed only the sum, as the square does in an RMS norm.
    while graph.sole_user(source) is not None and graph.op_name(source) in ("square", "multiply"):
        operands = graph.values[source].args
        if not operands[0].same_as(operands[-1]) or not finder.add(source):
            break
        source = operands[0]
    terms = finder.grown()
    if not any(
        term.is_wide and graph.position(own) > graph.position(var) for own, term in terms.items()
    ):
        return None  # A bare reduction has loops of its own.
    used = {x: None for term in terms.values() for x in term.operands if isinstance(x, relax.Var)}
    image = Image(1, 1, finder.rows, finder.channels)
    return Norm(
        anchor=var,
        source=source,
        result=var,
        input=image,
        output=image,
        inputs={x: finder.is_wide(x) for x in used if x not in terms},
        terms=terms,
        outputs=tuple(
            own
            for own in terms
            if graph.escapes(own) or any(user not in terms for user in graph.users(own))
        ),
        absorbs=tuple(own for own in terms if not own.same_as(var)),
    )


class _Finder:
    def __init__(self, graph: Dataflow, anchor: Var, rows: Expr, channels: int) -> None:
        self._graph, self._anchor, self.rows, self.channels = graph, anchor, rows, channels
        self._terms: dict[Var, Term] = {}

    def grown(self) -> dict[Var, Term]:
        """With all that follows from the terms so far, less reshapes that no term reads."""
        graph, pending = self._graph, set(self._graph.users(self._anchor))
        while pending:
            pending.remove(var := min(pending, key=graph.position))
            if self.add(var):
                pending.update(graph.users(var))
        for var in sorted(self._terms, key=graph.position, reverse=True):
            if graph.op_name(var) in RESHAPES and self._terms.keys().isdisjoint(graph.users(var)):
                del self._terms[var]
        return {var: self._terms[var] for var in sorted(self._terms, key=graph.position)}

    def is_wide(self, value: relax.Expr) -> bool:
        shape = extents_of(value) or [1]
        return static(shape[-1]) == self.channels and provably_equal(product(shape[:-1]), self.rows)

    def _is_narrow(self, value: relax.Expr) -> bool:
        shape = extents_of(value)
        return shape is not None and provably_equal(product(shape), self.rows)

    def add(self, var: Var) -> bool:
        name, is_wide = self._graph.op_name(var), self.is_wide(var)
        if name not in (*_SUMS, *_FORMULAS) or dtype_name(var) != "float32":
            return False
        call = self._graph.values[var]
        tensors = list(call.args)[: 1 if name in RESHAPES else None]
        operands = tuple(self._operand(tensor) for tensor in tensors)
        if any(operand is None for operand in operands) or not (is_wide or self._is_narrow(var)):
            return False
        if name in _SUMS:
            shape, axes = extents_of(tensors[0]) or [], integers(call.attrs.axes)
            is_row = len(shape) - 1 in axes and not is_wide and self.is_wide(tensors[0])
            divisor = self.channels if name == "sparse.mean" else 1
            term = Term(operands, False, divisor=divisor) if is_row else None
        else:
            fits = name in RESHAPES or all(self._lines_up(x, var) for x in tensors)
            keeps_width = name not in RESHAPES or (is_wide, not is_wide) == (
                self.is_wide(tensors[0]),
                self._is_narrow(tensors[0]),
            )
            term = Term(operands, is_wide, _FORMULAS[name]) if fits and keeps_width else None
        if term:
            self._terms[var] = term
        return term is not None

    def _operand(self, value: relax.Expr) -> Any:
        if (constant := self._graph.constant(value)) is not None:
            is_vector = constant.shape[-1:] == (constant.size,) == (self.channels,)
            return constant.reshape(-1) if constant.size == 1 or is_vector else None
        is_ready = self._graph.position(value) < self._graph.position(self._anchor)
        return (
            value if isinstance(value, relax.Var) and (is_ready or value in self._terms) else None
        )

    def _lines_up(self, operand: relax.Expr, result: Var) -> bool:
        """Whether broadcasting pairs each element of `result` with its own row or channel."""
        own, full = extents_of(operand), extents_of(result) or []
        if (constant := self._graph.constant(operand)) is not None:
            return constant.size == 1 or self.is_wide(result)
        if own is None:
            return False
        return are_same(own, full) or (self.is_wide(result) and are_same(own, [*full[:-1], 1]))
