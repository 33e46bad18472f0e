"""Read a tensor in place, through the reshapes, transposes and broadcasts that made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import relax, tirx

from ..ir.graph import RESHAPES, Dataflow, extents_of, integers
from ..kernels.scalars import Expr, product, provably_equal, static, unravel


class Run(NamedTuple):
    """A loop over a tensor's memory. Nested, a few runs visit its elements in some order."""

    extent: Expr
    stride: Expr


@dataclass(frozen=True)
class Strided:
    """Matrices in the memory of `tensor`. The rows may take several runs, as grouped heads do."""

    tensor: relax.Expr
    batch: Sequence[Run]
    rows: Sequence[Run]
    columns: Run


def offset(runs: Sequence[Run], index: Expr) -> Expr:
    coordinates = unravel(index, [run.extent for run in runs])
    return sum(at * run.stride for at, run in zip(coordinates, runs, strict=True))


def contiguous(value: relax.Expr) -> list[Run]:
    return [Run(product(extents_of(value) or []), 1)]


def source_runs(graph: Dataflow, value: relax.Expr) -> tuple[relax.Expr, list[Run]]:
    """The earliest tensor that holds `value`'s elements, and the runs that visit them in order."""
    name = graph.op_name(value)
    if name in (*RESHAPES, "permute_dims", "broadcast_to"):
        call = graph.values[value]
        if None not in (extents_of(value), extents_of(call.args[0])):
            tensor, runs = source_runs(graph, call.args[0])
            if (moved := _moved(name, call, runs)) is not None:
                return tensor, moved
    return value, contiguous(value)


def _moved(name: str, call: relax.Call, runs: list[Run]) -> list[Run] | None:
    before, after = extents_of(call.args[0]) or [], extents_of(call) or []
    if name == "permute_dims":
        return permuted(runs, before, permutation(call))
    if name == "broadcast_to":
        return broadcast(runs, before, after)
    return runs if provably_equal(product(before), product(after)) else None


def permutation(call: relax.Call) -> list[int]:
    rank = call.ty.ndim
    axes = reversed(range(rank)) if call.attrs.axes is None else integers(call.attrs.axes)
    return [axis % rank for axis in axes]


def permuted(runs: list[Run], shape: Sequence[Expr], order: Sequence[int]) -> list[Run] | None:
    axes = by_axis(runs, shape)
    return None if axes is None else [run for axis in order for run in axes[axis]]


def broadcast(runs: list[Run], shape: Sequence[Expr], full: Sequence[Expr]) -> list[Run] | None:
    padded = [1] * (len(full) - len(shape)) + list(shape)
    if (axes := by_axis(runs, padded)) is None:
        return None
    result = []
    for own, extent, wanted in zip(axes, padded, full, strict=True):
        if static(extent) != 1 and not provably_equal(extent, wanted):
            return None
        result += [Run(wanted, 0)] if static(extent) == 1 else own
    return result


def as_matrices(
    tensor: relax.Expr, runs: list[Run] | None, shape: Sequence[Expr]
) -> Strided | None:
    """`shape` is (batch, rows, columns)."""
    axes = None if runs is None else by_axis(runs, shape)
    if axes is None or len(axes[2]) > 1:
        return None
    return Strided(tensor, axes[0], axes[1], axes[2][0] if axes[2] else Run(1, 1))


def by_axis(runs: Sequence[Run], shape: Sequence[Expr]) -> list[list[Run]] | None:
    """The runs of each axis, cut where an axis ends within one. None if a cut is uneven."""
    remaining, axes = _merged(runs), []
    for extent in reversed(shape):
        own: list[Run] = []
        while static(extent) != 1:
            if not remaining:
                return None
            run = remaining.pop()
            if (rest := _quotient(extent, run.extent)) is not None:
                own.insert(0, run)
                extent = rest
            elif (outer := _quotient(run.extent, extent)) is not None:
                own.insert(0, Run(extent, run.stride))
                remaining.append(Run(outer, run.stride * extent))
                break
            else:
                return None
        axes.append(own)
    return None if remaining else axes[::-1]


def _merged(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in (run for run in runs if static(run.extent) != 1):
        if merged and provably_equal(merged[-1].stride, run.extent * run.stride):
            run = Run(merged.pop().extent * run.extent, run.stride)
        merged.append(run)
    return merged


def _quotient(whole: Expr, part: Expr) -> Expr | None:
    """`whole / part`, if each factor of `part` is one of `whole`."""
    (number, symbols), (divisor, wanted) = _factors(whole), _factors(part)
    for symbol in wanted:
        found = [at for at, own in enumerate(symbols) if provably_equal(own, symbol)]
        if not found:
            return None
        del symbols[found[0]]
    return product([*symbols, number // divisor]) if divisor and not number % divisor else None


def _factors(extent: Expr) -> tuple[int, list[Expr]]:
    if isinstance(extent, tirx.Mul):
        (a, left), (b, right) = _factors(extent.a), _factors(extent.b)
        return a * b, left + right
    known = static(extent)
    return (1, [extent]) if known is None else (known, [])
