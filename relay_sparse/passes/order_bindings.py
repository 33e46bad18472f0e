"""Put each binding after the one that defines an extent which it uses.

FuseOps orders its groups by their tensors alone, so it can move a call above the `match_cast` that
reads the call's shape from the data.
"""

import graphlib
import heapq

import tvm
from tvm import relax

from ..ir.graph import Var
from ..kernels.scalars import find_all


def order_bindings(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            known = set(find_all([parameter.ty for parameter in function.params], tvm.ir.Var))
            blocks = [_ordered(block, known) for block in function.body.blocks]
            body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, function.body.body))
            mod[name] = relax.Function(
                function.params, body, function.ret_ty, function.is_pure, function.attrs
            )
    return mod


def _ordered(block: relax.BindingBlock, known: set[Var]) -> relax.BindingBlock:
    """Adds the extents that `block` defines to `known`."""
    bindings = list(block.bindings)
    casts = [(i, b.var.ty) for i, b in enumerate(bindings) if isinstance(b, relax.MatchCast)]
    definers: dict[Var, int] = {}
    # Where both name an extent, the cast of a shape defines it and that of a tensor checks it.
    for position, kind in sorted(casts, key=lambda cast: not isinstance(cast[1], relax.ShapeType)):
        for symbol in set(find_all(kind, tvm.ir.Var)) - known:
            definers[symbol] = position
            known.add(symbol)
    if not definers or not isinstance(block, relax.DataflowBlock):
        return block
    definers |= {binding.var: position for position, binding in enumerate(bindings)}
    sorter = graphlib.TopologicalSorter[int]()
    for position, binding in enumerate(bindings):
        used = find_all([binding.value, binding.var.ty], tvm.ir.Var)
        sorter.add(position, *{definers[var] for var in used if var in definers} - {position})
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return relax.DataflowBlock([bindings[position] for position in order])
