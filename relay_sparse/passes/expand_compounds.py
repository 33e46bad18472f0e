"""Replace each compound operator by its definition."""

import functools

import tvm
from tvm import relax

from ..ir.graph import Graph, Replacement, Var, rewrite
from ..ops.registry import Compound


def expand_compounds(mod: tvm.IRModule) -> tvm.IRModule:
    """A definition may use other compounds, so this repeats until none is left."""
    found = True

    def plan(graph: Graph) -> dict[Var, Replacement]:
        nonlocal found
        replacements: dict[Var, Replacement] = {
            var: functools.partial(Compound.by_op[call.op].expand, call=call)
            for var, call in graph.values.items()
            if isinstance(call, relax.Call) and call.op in Compound.by_op
        }
        found |= bool(replacements)
        return replacements

    while found:
        found = False
        mod = rewrite(mod, plan)
    return mod
