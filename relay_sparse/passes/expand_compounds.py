"""Replace each compound operator by its definition."""

import functools
from collections.abc import Callable

import tvm
from tvm import relax

from ..ir.graph import Dataflow, Replacement, Var, rewrite
from ..ops.registry import Compound


def expand_compounds(
    mod: tvm.IRModule, keeps: Callable[[Dataflow, Var], bool] = lambda _graph, _var: False
) -> tvm.IRModule:
    """A definition may use other compounds, so this repeats until `keeps` wants the rest."""
    found = True

    def plan(graph: Dataflow) -> dict[Var, Replacement]:
        nonlocal found
        replacements: dict[Var, Replacement] = {
            var: functools.partial(Compound.by_op[call.op].expand, call=call)
            for var, call in graph.values.items()
            if isinstance(call, relax.Call) and call.op in Compound.by_op and not keeps(graph, var)
        }
        found |= bool(replacements)
        return replacements

    while found:
        found = False
        mod = rewrite(mod, plan)
    return mod
