"""Loops for a reduction with any reducer.

Vectors run along the reduced axis where that is contiguous, and otherwise across the outputs. How
the work is split depends on the shape alone, so the result does not depend on the thread count.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import tirx

from ....kernels.builder import Cell, Kernel
from ....kernels.scalars import (
    INDEX,
    Expr,
    as_index,
    ceil_div,
    dtype_of,
    estimate,
    find_all,
    floor_power_of_two,
    item_bytes,
    lane_numbers,
    larger,
    product,
    shuffle,
    smaller,
    splat,
    static,
    stride_along,
    substitute,
)
from ....kernels.stages import Axis, Stage
from ..machine import Machine
from ..tiles import transposed
from .elementwise import Binding, each_tile
from .vectors import along, lanewise

Fields = Sequence[Expr]
# The part of a reduced axis that an output covers: (start, stop) by axis variable.
Ranges = dict[Expr, tuple[Expr, Expr]]

# A float sum adds few terms in a row: within a leaf, then leaves, branches and parts.
_CHAINS = 4
_LEAF_STEPS = 8
_BRANCH_LEAVES = 8
_PART_ELEMENTS = 1 << 15
_SHORT_ROW_VECTORS = 16
_ROWS_FOLDED_TOGETHER = 8
_TRANSPOSED_LENGTH = 48
_ROWS_PER_PASS = 4
_HELD_VECTORS = 8
_COLUMN_TILE = 2048
_MAX_PARTS = 64


def emit_reduction(k: Kernel, machine: Machine, stage: Stage) -> None:
    if not stage.spatial:
        stage = dataclasses.replace(stage, spatial=[Axis(tirx.Var("i", INDEX), 1)])
    contiguous = _is_contiguous(stage)
    emit = _along_lanes if contiguous else _across_outputs
    longest = max(stage.reduce, key=lambda axis: estimate(axis.extent))
    chunk = _chunk(stage, longest, contiguous)
    if chunk is None and contiguous and _suits_transposing(stage, machine):
        _transposing(k, machine, stage)
        return
    if chunk is None:
        emit(k, machine, stage, {}, stage.reducer.advance)  # type: ignore[union-attr]
        return

    # Parts go outermost, so that threads share them and the last axis stays as it was.
    part = Axis(tirx.Var("part", INDEX), larger(ceil_div(longest.extent, chunk), 1))
    spatial = [part, *(axis for axis in stage.spatial if static(axis.extent) != 1)]
    spatial = spatial if contiguous or len(spatial) > 1 else [part, *stage.spatial]
    shape = [axis.extent for axis in spatial]
    partials = [k.scratch(shape, dtype_of(value), "partial") for value in stage.values]
    first = dataclasses.replace(stage, outputs=partials, spatial=spatial)
    covered = (part.var * chunk, smaller(part.var * chunk + chunk, longest.extent))
    emit(k, machine, first, {longest.var: covered}, stage.reducer.advance)  # type: ignore[union-attr]
    merge = dataclasses.replace(stage, values=[p[first.position] for p in partials], reduce=[part])
    emit = _along_lanes if _is_contiguous(merge) else _across_outputs
    emit(k, machine, merge, {}, stage.reducer.combine)  # type: ignore[union-attr]


def _is_contiguous(stage: Stage) -> bool:
    # TVM packs a vector of bools into bits, so such fields are left to LLVM's vectoriser.
    if estimate(stage.reduce[-1].extent) < 4 or "bool" in map(dtype_of, stage.values):
        return False
    if estimate(*(axis.extent for axis in stage.spatial)) == 1:
        return True

    def scattered(axis: Axis) -> int:
        return sum(stride_along(load.indices[0], axis.var) not in (0, 1) for load in stage.loads)

    return scattered(stage.reduce[-1]) <= scattered(stage.spatial[-1])


def _chunk(stage: Stage, longest: Axis, contiguous: bool) -> Expr:
    """How many steps of `longest` make a part, or None to reduce in one go."""
    others = estimate(*(axis.extent for axis in stage.reduce if axis is not longest))
    outputs = estimate(*(axis.extent for axis in stage.spatial))
    if others == 0:
        return None
    if contiguous:
        chunk = max(1, _PART_ELEMENTS // others)
    elif outputs < _COLUMN_TILE * 8:
        least = max(64, 4 * _PART_ELEMENTS // (others * outputs))
        chunk = larger(ceil_div(longest.extent, _MAX_PARTS), least)
    else:
        return None
    return None if static(ceil_div(longest.extent, chunk)) in (0, 1) else chunk


def _range(k: Kernel, axis: Axis, ranges: Ranges, binding: Binding) -> tuple[Expr, Expr]:
    if axis.var not in ranges:
        return 0, axis.extent
    start, stop = (k.let(substitute(as_index(bound), binding)) for bound in ranges[axis.var])
    return start, stop


def _nest_within(
    k: Kernel,
    axes: Sequence[Axis],
    ranges: Ranges,
    binding: Binding,
    body: Callable[[Binding], None],
) -> None:
    if not axes:
        body(binding)
        return
    with k.loop(*_range(k, axes[0], ranges, binding)) as index:
        _nest_within(k, axes[1:], ranges, {**binding, axes[0].var: index}, body)


def _bound(k: Kernel, values: Fields, binding: Binding) -> list[Expr]:
    return [k.let(substitute(value, binding)) for value in values]


class _Accumulator:
    """One vector register per field of a reducer."""

    def __init__(self, k: Kernel, initial: Fields) -> None:
        self._k = k
        self._cells: list[Cell] = [k.cell(value, "accumulator") for value in initial]

    @property
    def fields(self) -> list[Expr]:
        return [self._k.let(cell.value) for cell in self._cells]

    def absorb(self, merge: Callable[..., Fields], *new: Fields, mask: Expr = None) -> None:
        old = self.fields
        for cell, before, after in zip(self._cells, old, lanewise(merge, old, *new), strict=True):
            cell.value = after if mask is None else tirx.Select(mask, after, before)


def _lanes(machine: Machine, stage: Stage, axis: Axis) -> int:
    widest = max(item_bytes(dtype_of(value)) for value in stage.values)
    return min(machine.lanes * 4 // widest, floor_power_of_two(estimate(axis.extent)))


def _along_lanes(
    k: Kernel, machine: Machine, stage: Stage, ranges: Ranges, step: Callable[..., Fields]
) -> None:
    inner, last = stage.reduce[-1], stage.spatial[-1]
    lanes = _lanes(machine, stage, inner)
    is_short = estimate(*(axis.extent for axis in stage.reduce)) <= _SHORT_ROW_VECTORS * lanes
    # Short rows go in groups, which share the shuffles that fold a vector to a scalar.
    rows = (
        min(lanes, _ROWS_FOLDED_TOGETHER, floor_power_of_two(estimate(last.extent)))
        if is_short
        else 1
    )

    def group(binding: Binding, first: Expr, lanes: int) -> None:
        if static(last.extent) is None:
            indices = [smaller(first + row, last.extent - 1) for row in range(rows)]
        else:
            first = k.let(smaller(first, last.extent - rows))
            indices = [first + row for row in range(rows)]
        bindings = [{**binding, last.var: as_index(index)} for index in indices]
        vectors = [along(value, inner.var, lanes) for value in stage.values]
        totals = [
            _reduce_row(k, stage, ranges, step, vectors, row, lanes, is_short) for row in bindings
        ]
        results = _fold_lanes(k, stage, totals, lanes)
        positions = [substitute(stage.position, row) for row in bindings]
        for output, result in zip(stage.outputs, results, strict=True):
            if lanes == 1:
                output[positions[0]] = result
            elif static(last.extent) is not None:
                output[positions[0]] = shuffle([result], range(rows))
            else:
                for row, position in enumerate(positions):
                    output[position] = shuffle([result], [row])

    def task(binding: Binding, first: Expr, _stop: Expr) -> None:
        k.branch(
            inner.extent >= lanes,
            lambda: group(binding, first, lanes),
            lambda: group(binding, first, 1),
        )

    each_tile(k, stage.spatial, rows, _work(stage, ranges), task)


def _suits_transposing(stage: Stage, machine: Machine) -> bool:
    """Folding the lanes of several fields costs more than turning a few squares."""
    length, rows = static(stage.reduce[0].extent), static(stage.spatial[-1].extent) or 0
    is_short = len(stage.reduce) == 1 and length is not None and length <= _TRANSPOSED_LENGTH
    return is_short and len(stage.values) > 1 and rows >= machine.lanes


def _transposing(k: Kernel, machine: Machine, stage: Stage) -> None:
    """Each lane reduces one short row, whose elements come from transposed squares."""
    (inner,), last, reducer = stage.reduce, stage.spatial[-1], stage.reducer
    assert reducer is not None
    lanes, length = min(machine.lanes, floor_power_of_two(inner.extent)), inner.extent

    def columns(value: Expr, binding: Binding, top: Expr, left: int) -> list[Expr]:
        """`value` down the rows, for each step of a square."""
        is_read = bool(find_all(value, tvm.ir.TensorLoad))
        vector = along(value, (inner if is_read else last).var, lanes)
        corners = [(top + i, left) if is_read else (top, left + i) for i in range(lanes)]
        vectors = [
            substitute(vector, binding | {last.var: as_index(row), inner.var: as_index(step)})
            for row, step in corners
        ]
        return transposed(k, vectors) if is_read else vectors

    def group(binding: Binding, first: Expr, _stop: Expr) -> None:
        top = k.let(smaller(first, last.extent - lanes))
        here = binding | {last.var: as_index(top)}
        total = _Accumulator(
            k, _bound(k, [along(x, last.var, lanes) for x in stage.identity], here)
        )
        steps: list[Fields] = []
        for start in range(0, length, lanes):
            left = min(start, length - lanes)
            square = [columns(value, binding, top, left) for value in stage.values]
            steps += map(k.hold, list(zip(*square, strict=True))[start - left :])
        total.absorb(reducer.advance, _tree(k, functools.partial(lanewise, reducer.advance), steps))
        for output, field in zip(stage.outputs, total.fields, strict=True):
            output[substitute(stage.position, here)] = field

    each_tile(k, stage.spatial, lanes, product(stage.extents), group)


def _work(stage: Stage, ranges: Ranges) -> Expr:
    return product(stage.extents[1:] if ranges else stage.extents)


def _reduce_row(
    k: Kernel,
    stage: Stage,
    ranges: Ranges,
    step: Callable[..., Fields],
    vectors: Fields,
    binding: Binding,
    lanes: int,
    is_short: bool,
) -> Fields:
    """One output's elements, reduced to a vector."""
    reducer, inner = stage.reducer, stage.reduce[-1]
    assert reducer is not None
    identity = [splat(value, lanes) for value in _bound(k, stage.identity, binding)]
    total = _Accumulator(k, identity)
    twice = reducer.absorb_two or (lambda a, b, c: step(a, step(b, c)))

    def run(binding: Binding) -> None:
        def at(index: Expr) -> Fields:
            return _bound(k, vectors, {**binding, inner.var: as_index(index)})

        start, stop = _range(k, inner, ranges, binding)
        stride = 2 * _CHAINS * lanes
        steps = 0 if is_short or lanes == 1 else k.let((stop - start) // stride)
        if static(steps) != 0:
            leaf_steps = _PART_ELEMENTS if reducer.is_exact else _LEAF_STEPS
            leaves = k.let(ceil_div(steps, leaf_steps))
            with _in_branches(k, reducer.combine, total, identity, leaves) as (leaf, branch):
                chains = [_Accumulator(k, identity) for _ in range(_CHAINS)]
                with k.loop(leaf * leaf_steps, smaller((leaf + 1) * leaf_steps, steps)) as index:
                    for number, chain in enumerate(chains):
                        first = start + index * stride + 2 * number * lanes
                        chain.absorb(twice, at(first), at(first + lanes))
                merge = functools.partial(lanewise, reducer.combine)
                branch.absorb(reducer.combine, _tree(k, merge, [chain.fields for chain in chains]))
        tail = total if reducer.is_exact or static(steps) == 0 else _Accumulator(k, identity)
        with k.loop(steps * 2 * _CHAINS, (stop - start) // lanes) as index:
            tail.absorb(step, at(start + index * lanes))
        left = (stop - start) % lanes
        if static(left) != 0:
            # The last vector overlaps the one before it; only its new lanes count.
            with k.when(left > 0):
                fresh = lane_numbers(lanes) >= splat(as_index(lanes - left).astype("int32"), lanes)
                tail.absorb(step, at(stop - lanes), mask=fresh)
        if tail is not total:
            total.absorb(reducer.combine, tail.fields)

    _nest_within(k, stage.reduce[:-1], ranges, binding, run)
    return total.fields


@contextmanager
def _in_branches(
    k: Kernel, combine: Callable[..., Fields], total: _Accumulator, identity: Fields, leaves: Expr
) -> Iterator[tuple[Expr, _Accumulator]]:
    """Loop over leaves, each with the accumulator of its branch, which then joins `total`."""
    with k.loop(ceil_div(leaves, _BRANCH_LEAVES)) as number:
        branch, first = _Accumulator(k, identity), number * _BRANCH_LEAVES
        with k.loop(first, smaller(first + _BRANCH_LEAVES, leaves)) as leaf:
            yield leaf, branch
        total.absorb(combine, branch.fields)


def _tree(k: Kernel, merge: Callable[..., Fields], items: Sequence[Fields]) -> Fields:
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return k.hold(merge(_tree(k, merge, items[:half]), _tree(k, merge, items[half:])))


def _fold_lanes(k: Kernel, stage: Stage, rows: Sequence[Fields], lanes: int) -> Fields:
    """A vector whose lane r holds all the lanes of `rows[r]` combined."""
    assert stage.reducer is not None
    distance = lanes // 2
    while distance:
        half = len(rows) // 2 if distance < len(rows) else 0
        own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        partner = [pick ^ distance for pick in own]
        merged = []
        for low, high in zip(rows[: half or None], rows[half:], strict=True):
            pairs = list(zip(low, high, strict=True))
            sides = ([k.let(shuffle(pair, picks)) for pair in pairs] for picks in (own, partner))
            merged.append(k.hold(lanewise(stage.reducer.combine, *sides)))
        rows, distance = merged, distance // 2
    return rows[0]


def _across_outputs(
    k: Kernel, machine: Machine, stage: Stage, ranges: Ranges, step: Callable[..., Fields]
) -> None:
    """Take several rows per pass. A few columns accumulate in registers; more do in the output,
    where LLVM vectorises the loop over them."""
    inner, last = stage.reduce[-1], stage.spatial[-1]

    def each_pass(binding: Binding, sweep: Callable[[Binding, Sequence[Expr]], None]) -> None:
        def run(binding: Binding) -> None:
            start, end = _range(k, inner, ranges, binding)
            passes = k.let((end - start) // _ROWS_PER_PASS)
            if static(passes) != 0:
                with k.loop(passes) as index:
                    first = start + index * _ROWS_PER_PASS
                    sweep(binding, [first + row for row in range(_ROWS_PER_PASS)])
            done = start + passes * _ROWS_PER_PASS
            if static(end - done) is None:
                with k.loop(done, end) as row:
                    sweep(binding, [row])
            elif static(end - done):
                sweep(binding, [done + row for row in range(int(end - done))])

        _nest_within(k, stage.reduce[:-1], ranges, binding, run)

    def folded_rows(values: Fields, here: Binding, rows: Sequence[Expr]) -> Fields:
        terms = [_bound(k, values, {**here, inner.var: as_index(row)}) for row in rows]
        return _tree(k, functools.partial(lanewise, step), terms)

    def in_memory(binding: Binding, first: Expr, stop: Expr) -> None:
        def sweep(binding: Binding, rows: Sequence[Expr], is_first: bool = False) -> None:
            with k.loop(first, stop) as column:
                here = {**binding, last.var: column}
                position = k.let(substitute(stage.position, here))
                before = stage.identity if is_first else [out[position] for out in stage.outputs]
                total = _bound(k, before, here)
                if rows:
                    total = k.hold(step(total, folded_rows(stage.values, here, rows)))
                for output, field in zip(stage.outputs, total, strict=True):
                    output[position] = field

        if len(stage.reduce) == 1 and not ranges and estimate(inner.extent) <= 2 * _ROWS_PER_PASS:
            sweep(binding, range(inner.extent), is_first=True)
        else:
            sweep(binding, [], is_first=True)
            each_pass(binding, sweep)

    def in_registers(binding: Binding, _first: Expr, _stop: Expr) -> None:
        values, identity = (
            [along(x, last.var, lanes) for x in xs] for xs in (stage.values, stage.identity)
        )
        lefts = [min(left, last.extent - lanes) for left in range(0, last.extent, lanes)]
        columns = [{last.var: as_index(left)} for left in lefts]
        totals = [_Accumulator(k, _bound(k, identity, binding | column)) for column in columns]

        def sweep(binding: Binding, rows: Sequence[Expr]) -> None:
            for column, total in zip(columns, totals, strict=True):
                total.absorb(step, folded_rows(values, binding | column, rows))

        each_pass(binding, sweep)
        for column, total in zip(columns, totals, strict=True):
            for output, field in zip(stage.outputs, total.fields, strict=True):
                output[substitute(stage.position, binding | column)] = field

    lanes = _lanes(machine, stage, last)
    is_held = (
        4 <= lanes <= (static(last.extent) or 0) <= _HELD_VECTORS * lanes
        and "bool" not in map(dtype_of, stage.values)
        and all(stride_along(load.indices[0], last.var) in (0, 1) for load in stage.loads)
    )
    each_tile(
        k, stage.spatial, _COLUMN_TILE, _work(stage, ranges), in_registers if is_held else in_memory
    )
