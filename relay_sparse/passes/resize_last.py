"""Enlarging commutes with a 1x1 convolution, which is cheaper on the smaller image.

conv(resize(x))  ->  resize(conv(x))
"""

import tvm
from tvm import relax

from ..ir.graph import Dataflow, Replacement, Var, rewrite
from ..ir.origins import Origins
from ..layers.product import Convolution, match_conv2d
from ..layers.resample import match_resize


def resize_last(mod: tvm.IRModule, origins: Origins) -> tvm.IRModule:
    def swapped(graph: Dataflow, resized: Var, convolved: Var) -> Replacement:
        def replacement(builder: relax.BlockBuilder) -> relax.Expr:
            resize, conv = graph.values[resized], graph.values[convolved]
            small = builder.emit(relax.Call(conv.op, [resize.args[0], conv.args[1]], conv.attrs))
            origins.moved |= {small: convolved, convolved: resized}
            return relax.Call(resize.op, [small, *resize.args[1:]], resize.attrs)

        return replacement

    def plan(graph: Dataflow) -> dict[Var, Replacement]:
        replacements = {}
        for var in graph.values:
            user = graph.sole_user(var)
            if (graph.op_name(var), graph.op_name(user)) != ("image.resize2d", "nn.conv2d"):
                continue
            resize, conv = match_resize(graph, var), match_conv2d(graph, user)
            is_pointwise = isinstance(conv, Convolution) and conv.window.is_pointwise
            if is_pointwise and resize and resize.input.pixels < resize.output.pixels:
                replacements[user] = swapped(graph, var, user)
        return replacements

    return rewrite(mod, plan)
