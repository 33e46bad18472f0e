"""A chain of elementwise operators on an image, which no earlier layer took as its epilogue."""

from dataclasses import dataclass

from tvm import relax

from ..ir.graph import Dataflow, Var, dtype_name
from .epilogues import match_step
from .layer import Layer, image_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Layer):
    name = "elementwise"


def match_elementwise(graph: Dataflow, var: Var) -> Layer | None:
    image = image_of(var)
    if image is None or dtype_name(var) != "float32" or not graph.op_name(var):
        return None
    for source in graph.values[var].args:
        if isinstance(source, relax.Var) and (step := match_step(graph, var, source, image)):
            return Elementwise(
                anchor=var, source=source, result=var, input=image, output=image, steps=(step,)
            )
    return None
