"""Ask the rules for each layer's kernel."""

import tvm

from ...ir.graph import Dataflow, Replacement, Var, rewrite
from ...ir.origins import Origins
from ...layers.find import find_layers
from ..rules import choose, record
from .machine import Machine
from .rules import RULES


def lower_layers(mod: tvm.IRModule, origins: Origins, machine: Machine) -> tvm.IRModule:
    def plan(graph: Dataflow) -> dict[Var, Replacement]:
        replacements: dict[Var, Replacement] = {}
        for layer in find_layers(graph):
            choice = choose(RULES, layer, machine)
            record(origins, layer, choice)
            replacements |= choice.lowering.replacements
        return replacements

    return rewrite(mod, plan)
