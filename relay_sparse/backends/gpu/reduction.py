"""Reductions: a team of threads per result, and several blocks where results are few."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from ...kernels.builder import Array
from ...kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    dtype_of,
    estimate,
    floor_power_of_two,
    larger,
    mentions,
    next_power_of_two,
    product,
    smaller,
    static,
    stride_along,
    substitute,
    unravel,
)
from ...kernels.stages import Axis, Stage
from .launch import DeviceKernel, Team
from .machine import Machine

# Receives a result's position and its fields.
Store = Callable[[Expr, Sequence[Expr]], None]

_LOADS_IN_FLIGHT = 8
_MAX_PARTS = 2048


@dataclass(frozen=True)
class _Plan:
    team: int  # threads per result
    along_rows: bool  # whether neighbouring threads share a result, or take neighbouring results
    parts: int = 1  # blocks per result


@dataclass(frozen=True)
class _Fold:
    results: Expr
    length: Expr
    element: Callable[[Expr, Expr], Sequence[Expr]]  # (result, step) -> fields
    accumulate: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
    initial: Callable[[Expr], Sequence[Expr]]  # What the first thread of a result starts from.


def coordinates(axes: Sequence[Axis], position: Expr) -> dict[Expr, Expr]:
    indices = unravel(as_index(position), [axis.extent for axis in axes])
    return {axis.var: index for axis, index in zip(axes, indices, strict=True)}


def emit_reduction(k: DeviceKernel, stage: Stage, store: Store) -> None:
    machine, reducer = k.machine, stage.reducer
    threads, split_above = machine.block_threads, machine.split_reduction_above
    assert reducer is not None
    dtypes = [dtype_of(value) for value in stage.values]
    neutral = reducer.identity(dtypes)

    def element(result: Expr, step: Expr) -> list[Expr]:
        where = coordinates(stage.spatial, result) | coordinates(stage.reduce, step)
        return [substitute(value, where) for value in stage.values]

    def initial(result: Expr) -> list[Expr]:
        return [substitute(value, coordinates(stage.spatial, result)) for value in stage.identity]

    def emit(fold: _Fold, plan: _Plan, store: Store) -> None:
        teams = threads // plan.team
        groups = ceil_div(fold.results, teams)
        with k.launch(groups * plan.parts) as (block, thread):
            team = Team(thread, threads, plan.team, 1 if plan.along_rows else teams)
            group, part = block // plan.parts, block % plan.parts
            result = group * teams + team.number
            cells = k.cells(neutral)

            def accumulate(values: Sequence[Expr]) -> None:
                k.assign(cells, fold.accumulate([cell.value for cell in cells], values))

            with k.when(result < fold.results):
                if not tvm_ffi.structural_equal(list(fold.initial(result)), neutral):
                    with k.when(tirx.all(part == 0, team.member == 0)):
                        k.assign(cells, fold.initial(result))
                round_ = plan.team * _LOADS_IN_FLIGHT
                span = ceil_div(fold.length, round_ * plan.parts) * round_
                stop = smaller((part + 1) * span, fold.length) if plan.parts > 1 else fold.length
                batch = min(_LOADS_IN_FLIGHT, max(estimate(fold.length) // plan.team, 1))
                first = part * span + team.member
                k.strided(
                    first, stop, plan.team, batch, lambda i: fold.element(result, i), accumulate
                )
            k.gather(cells, reducer.combine, team)
            with k.when(tirx.all(result < fold.results, team.member == 0)):
                store(result * plan.parts + part, [cell.value for cell in cells])

    def run(fold: _Fold, plan: _Plan) -> None:
        if plan.parts == 1:
            return emit(fold, plan, store)
        partial = [k.scratch([fold.results * plan.parts], dtype) for dtype in dtypes]
        emit(fold, plan, lambda position, fields: store_fields(partial, position, fields))
        rest = dataclasses.replace(
            fold,
            length=plan.parts,
            element=lambda result, part: [each[result * plan.parts + part] for each in partial],
            accumulate=reducer.combine,
            initial=lambda _: neutral,
        )
        emit(rest, _Plan(min(max(next_power_of_two(plan.parts) // 4, 1), threads), True), store)

    results, length = (product(a.extent for a in axes) for axes in (stage.spatial, stage.reduce))
    fold = _Fold(results, length, element, reducer.advance, initial)
    along_rows = _reads_along_rows(stage)
    usual = _plan(machine, estimate(results), estimate(length), along_rows)
    if static(length) is not None:
        return run(fold, usual)
    # For a length known only at run time, emit one plan for short rows and one for long ones.
    short = _plan(machine, estimate(results), 4 * split_above, along_rows)
    long = _plan(machine, static(results) or 1, 1 << 22, along_rows)
    is_long = tirx.all(length > threads * split_above, as_index(larger(results, 1)) < threads)
    k.branch(is_long, lambda: run(fold, long), lambda: run(fold, short))


def store_fields(outputs: Sequence[Array], position: Expr, fields: Sequence[Expr]) -> None:
    for output, field in zip(outputs, fields, strict=True):
        output[position] = field


def _reads_along_rows(stage: Stage) -> bool:
    """Whether more of the loads are contiguous along the reduction than across results."""
    if not stage.spatial:
        return True
    loads = [load for load in stage.loads if mentions(load, {axis.var for axis in stage.reduce})]

    def scattered(axis: Axis) -> int:
        return sum(stride_along(load.indices[0], axis.var) not in (0, 1) for load in loads)

    return scattered(stage.reduce[-1]) < scattered(stage.spatial[-1])


def _plan(machine: Machine, results: int, length: int, along_rows: bool) -> _Plan:
    threads, split_above = machine.block_threads, machine.split_reduction_above
    results = max(results, 1)
    wanted = next_power_of_two(ceil_div(machine.resident_threads, results))
    if along_rows:
        # A quarter of a warp reads a whole 32-byte sector. Long rows get larger teams, so that
        # no block runs much longer than the others.
        team = max(wanted, machine.warp_threads // 4, length // split_above)
        team = min(floor_power_of_two(min(team, length // 4)), threads)
    else:
        side_by_side = min(next_power_of_two(results), machine.warp_threads)
        team = min(wanted, floor_power_of_two(length // 4), threads // side_by_side)
    parts = min(
        4 * machine.resident_threads // (results * team), length // (team * split_above // 2)
    )
    is_split = results * team < machine.resident_threads and length > team * split_above
    return _Plan(team, along_rows, min(parts, _MAX_PARTS) if is_split else 1)
