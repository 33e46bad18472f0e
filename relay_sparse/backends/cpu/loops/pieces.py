"""Cut a stage where its conditions change, so that a pad or a concatenation is plain copies."""

import dataclasses
import itertools

import tvm
import tvm_ffi
from tvm import tirx

from ....kernels.scalars import Expr, as_index, find_all, simplify, static, stride_along, substitute
from ....kernels.stages import Axis, Stage, bounds_of

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_MAX_CUTS = 64  # each piece is a copy of the code


def pieces(stage: Stage, budget: int = _MAX_CUTS) -> list[Stage]:
    for number, axis in enumerate(() if stage.reduce else stage.spatial):
        if 0 < len(cuts := _cuts(stage, axis)) <= budget:
            spans = itertools.pairwise([0, *cuts, axis.extent])
            parts = (_restricted(stage, number, *span) for span in spans)
            return [piece for part in parts for piece in pieces(part, budget // len(cuts) - 1)]
    return [stage]


def _is_choice(node: Expr) -> bool:
    return isinstance(node, tvm.ir.Call) and node.op.name == "prim.if_then_else"


def _cuts(stage: Stage, axis: Axis) -> list[int]:
    """The steps of `axis` at which a comparison of it with a constant flips."""
    conditions = [call.args[0] for call in find_all(stage.values, tvm.ir.Call) if _is_choice(call)]
    cuts = set()
    for test in (test for kind in _COMPARISONS for test in find_all(conditions, kind)):
        if test.a.ty != axis.var.ty or find_all(test, tvm.ir.TensorLoad):
            continue
        slope = stride_along(test.a - test.b, axis.var)
        offset = static(simplify(substitute(test.a - test.b, {axis.var: as_index(0)})))
        if slope in (1, -1) and offset is not None:
            holds_at_zero_and_below = isinstance(test, tirx.LE | tirx.GT) == (slope == 1)
            cuts.add(-offset * slope + holds_at_zero_and_below)
    return sorted(cut for cut in cuts if 0 < cut < (static(axis.extent) or 0))


def _restricted(stage: Stage, number: int, start: int, stop: int) -> Stage:
    spatial, variable = list(stage.spatial), stage.spatial[number].var
    spatial[number] = Axis(variable, stop - start)
    shifted, analyzer = {variable: variable + start}, bounds_of(spatial)

    def decided(call: Expr) -> Expr:
        if not _is_choice(call) or find_all(call.args[0], tvm.ir.TensorLoad):
            return call
        known = static(analyzer.simplify(call.args[0]))
        return call if known is None else call.args[1 if known else 2]

    part = dataclasses.replace(stage, spatial=spatial, place=substitute(stage.position, shifted))
    return part.rewritten(
        lambda value: tvm_ffi.structural_map(substitute(value, shifted), (tvm.ir.Call, decided))
    )
