"""A StableHLO composite: a named operation, such as "odml.rms_norm", that brings its own lowering.

    decomposed = multiply(multiply(x, rsqrt(...)), gamma)
    y = composite((x, gamma), decomposed, name="odml.rms_norm", ...)

A backend that knows the name computes `y` from the operands, and the decomposition becomes dead
code. Otherwise `y` becomes the decomposition's result. Being in the caller's block, that can use
the caller's constants, open extents and state.
"""

from typing import Any

import tvm
from flatbuffers import flexbuffers
from tvm import relax
from tvm_ffi.dataclasses import py_class

from ..kernels.lowering import scheduled_later
from .registry import Compound


@py_class("relay_sparse.CompositeAttrs")
class CompositeAttrs(tvm.ir.Attrs):
    """A composite with several outputs is one call for each."""

    name: str
    version: int = 0
    attributes: tuple[int, ...] = ()  # The bytes of a FlexBuffers map.
    output: int = 0
    outputs: int = 1


def attributes_of(call: relax.Call) -> dict[str, Any]:
    """A composite's own attributes, such as {"epsilon": 1e-6}."""
    content = bytes(list(call.attrs.attributes))
    return (content and flexbuffers.Loads(content)) or {}


def _decomposition(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    operands, result = call.args
    # Fusion stops at a copy of a variable, so the decomposition's last call takes the composite's
    # place. Our pipeline then drops the original, which has no other user.
    is_private = call.attrs.outputs == 1 and not any(map(result.same_as, operands.fields))
    if is_private and scheduled_later.get() and isinstance(result, relax.Var):
        last = builder.lookup_binding(result)
        return result if last is None else last
    return result


composite = Compound("composite", lambda call: call.args[1].ty, _decomposition)
