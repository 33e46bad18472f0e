"""The bag operator as a layer: a product whose input is a list of ids."""

from dataclasses import dataclass
from typing import Any

from tvm import relax

from ..ir.graph import Dataflow, Var, dtype_name, extents_of
from ..kernels.scalars import product, static
from .layer import Image, Layer, Quantized


@dataclass(frozen=True, eq=False, kw_only=True)
class Bag(Layer):
    """Its source is its first operand that is not a constant. Each bag is a pixel of its output."""

    name = "bag"

    operands: tuple[relax.Expr, ...]
    attrs: Any


def match_bag(graph: Dataflow, var: Var) -> Layer | None:
    call, shape = graph.values[var], extents_of(var)
    table = call.args[0]
    dtypes = dtype_name(table), dtype_name(var)
    if dtypes not in (("float32", "float32"), ("int8", "int32")) or table.ty.ndim != 2:
        return None
    if not shape or not (units := static(shape[-1])):
        return None
    image = Image(1, 1, product(shape[:-1]), units)
    return Bag(
        anchor=var,
        source=next((x for x in call.args if isinstance(x, relax.Var)), table),
        result=var,
        input=image,
        output=image,
        quantized=Quantized(is_int8=True) if dtypes[0] == "int8" else None,
        operands=tuple(call.args),
        attrs=call.attrs,
    )
