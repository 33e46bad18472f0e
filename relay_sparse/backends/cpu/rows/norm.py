"""A norm as one kernel, a row at a time, so that each pass over the row finds it in the cache."""

import functools
import operator

import numpy as np
from tvm import relax, tirx

from ....ir.graph import Replacement, Var, extents_of
from ....kernels.builder import Array, Kernel
from ....kernels.scalars import Expr, floor_power_of_two, lane_numbers, splat
from ....layers.norm import Norm
from ...rules import Lowering
from ..calls import call_with_outputs
from ..machine import Machine
from ..site import Site
from ..tiles import each_vector, fold_lanes

_MIN_CHANNELS = 8
_MAX_CHANNELS = 1 << 14  # A longer row needs the reducers' tree to stay accurate.
_CHAINS = 4  # independent sums, so that no add waits for the one before


def lower(layer: Norm, site: Site) -> Lowering | str:
    if not _MIN_CHANNELS <= layer.input.channels <= _MAX_CHANNELS:
        return "its rows are too short to fill a vector, or too long to stay in the cache"
    operands = (x for term in layer.terms.values() for x in term.operands)
    vectors = [x for x in operands if isinstance(x, np.ndarray) and x.size > 1]
    results: list[relax.Expr] = []

    def body(k: Kernel, rows: Expr, *arrays: Array) -> None:
        keys = [*layer.inputs, *map(id, vectors), *layer.outputs]
        row = functools.partial(_Row, k, layer, site.machine, dict(zip(keys, arrays, strict=True)))
        k.each(rows, rows * layer.input.channels * 3, lambda number: row(number).emit())

    def replacement(var: Var) -> Replacement:
        def emit(builder: relax.BlockBuilder) -> relax.Expr:
            if not results:
                inputs = [*layer.inputs, *map(relax.const, vectors)]
                outputs = [(extents_of(out) or [], "float32") for out in layer.outputs]
                call = call_with_outputs(builder, "norm", inputs, outputs, body, layer.input.width)
                results.append(builder.emit(call))
            number = [out.same_as(var) for out in layer.outputs].index(True)
            return relax.TupleGetItem(results[0], number) if layer.outputs[1:] else results[0]

        return emit

    return Lowering(replacements={var: replacement(var) for var in layer.outputs})


class _Row:
    """`arrays` holds the inputs and outputs by variable, and the constant vectors by identity."""

    def __init__(
        self, k: Kernel, layer: Norm, machine: Machine, arrays: dict[object, Array], number: Expr
    ) -> None:
        self._k, self._layer, self._machine, self._arrays = k, layer, machine, arrays
        self._number, self._channels = number, layer.input.channels
        self._narrow = {x: arrays[x][number] for x, is_wide in layer.inputs.items() if not is_wide}

    def emit(self) -> None:
        k, terms = self._k, self._layer.terms
        for var, term in terms.items():
            if term.formula is None:
                (self._narrow[var],) = k.hold([self._sum(term.operands[0]) / term.divisor])
            elif not term.is_wide:
                (self._narrow[var],) = k.hold([self._value(var, 0, 1, {})])
        for var in (var for var in self._layer.outputs if not terms[var].is_wide):
            self._arrays[var][self._number] = self._narrow[var]

        def store(at: Expr, lanes: int) -> None:
            known: dict[Var, Expr] = {}
            for var in (var for var in self._layer.outputs if terms[var].is_wide):
                position = self._number * self._channels + at
                self._arrays[var][position] = self._value(var, at, lanes, known)

        each_vector(k, self._machine, self._channels, store)

    def _value(self, x: Var | np.ndarray, at: Expr, lanes: int, known: dict[Var, Expr]) -> Expr:
        """Wide terms are computed again in each pass, which is cheaper than storing them."""
        if isinstance(x, np.ndarray):
            if x.size > 1:
                return self._arrays[id(x)].load(at, lanes)
            return splat(tirx.const(x.item(), "float32"), lanes)
        if x in self._narrow:
            return splat(self._narrow[x], lanes)
        if x in self._layer.inputs:
            return self._arrays[x].load(self._number * self._channels + at, lanes)
        if x not in known:
            term = self._layer.terms[x]
            assert term.formula
            operands = [self._value(operand, at, lanes, known) for operand in term.operands]
            (known[x],) = self._k.hold([term.formula(*operands)])
        return known[x]

    def _sum(self, x: Var) -> Expr:
        k, channels = self._k, self._channels
        lanes = min(self._machine.lanes, floor_power_of_two(channels))
        zero = splat(tirx.const(0, "float32"), lanes)
        totals = [k.cell(zero) for _ in range(min(_CHAINS, channels // lanes))]
        rounds, rest = divmod(channels // lanes, len(totals))
        with k.loop(rounds) as number:
            for chain, total in enumerate(totals):
                total.value += self._value(x, (number * len(totals) + chain) * lanes, lanes, {})
        for chain, total in enumerate(totals[:rest]):
            total.value += self._value(x, (rounds * len(totals) + chain) * lanes, lanes, {})
        if channels % lanes:  # The last vector overlaps, and only its new lanes count.
            last = self._value(x, channels - lanes, lanes, {})
            is_new = lane_numbers(lanes) >= lanes - channels % lanes
            totals[-1].value += tirx.Select(is_new, last, zero)
        whole = functools.reduce(operator.add, (total.value for total in totals))
        return fold_lanes(k, whole, operator.add)
