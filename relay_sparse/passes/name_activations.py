"""Give x * sigmoid(x) its name. Spelled out it reads x twice, so it is no step of an epilogue."""

import functools

import tvm
from tvm import relax

from ..ir.graph import Dataflow, Replacement, Var, rewrite


def name_activations(mod: tvm.IRModule) -> tvm.IRModule:
    def plan(graph: Dataflow) -> dict[Var, Replacement]:
        replacements: dict[Var, Replacement] = {}
        for var, call in graph.values.items():
            user = graph.sole_user(var)
            is_gate = (graph.op_name(var), graph.op_name(user)) == ("sigmoid", "multiply")
            if is_gate and any(map(call.args[0].same_as, graph.values[user].args)):
                replacements[user] = functools.partial(
                    lambda x, _: relax.op.nn.silu(x), call.args[0]
                )
        return replacements

    return rewrite(mod, plan)
