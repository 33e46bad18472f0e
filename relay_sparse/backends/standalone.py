"""Fit one operator's kernel to the current `Target`, with no help from our pipeline.

Plain `tvm.compile` runs only an operator's lowering, and tensor expressions get no passes at all.
Importing this module makes every lowering end here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.target import Target

from ..kernels import named
from ..kernels.builder import Array, Kernel, extern
from ..kernels.csr import product_arguments
from ..kernels.lowering import on_gpu, scheduled_later
from ..kernels.scalars import Expr, unravel
from ..ops.registry import Operator
from .cpu.csr import emit_product
from .gpu.machine import machine_for
from .gpu.schedule import lower_extern, schedule

_OPAQUE_PATTERN = 8


def fit_function(function: tirx.PrimFunc) -> tirx.PrimFunc:
    if not on_gpu():
        return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, _cpu_block)))
    if scheduled_later.get():
        return function
    # TVM's own GPU schedules know none of our reducers, and would leave an extern on the host.
    scheduled = schedule(function, machine_for(Target.current()))
    return scheduled.with_attr("op_pattern", _OPAQUE_PATTERN)


def fit_tensor(tensor: te.Tensor) -> te.Tensor:
    """For the only result of an `extern`."""
    op = tensor.op
    if on_gpu():
        body = lower_extern(op.attrs, op.body, machine_for(Target.current()))
    else:
        body = _cpu_body(op.attrs, op.body)
    buffers = {
        "in_buffers": list(op.input_placeholders),
        "out_buffers": list(op.output_placeholders),
    }
    return te.extern(tuple(tensor.shape), list(op.inputs), lambda *_: body, op.name, **buffers)


def compute(
    name: str, inputs: Sequence[te.Tensor], shape: Sequence[Expr], element: Callable[..., Expr]
) -> te.Tensor:
    """A `te.compute` of `element(coordinates, *inputs)` that needs no schedule on a GPU."""
    plain = te.compute(shape, lambda *at: element(at, *inputs), name=name)

    def body(k: Kernel, *arrays: Array) -> None:
        *sources, out = arrays
        with k.parallel(out.size) as position:
            out[position] = element(tuple(unravel(position, out.shape)), *sources)

    return fit_tensor(extern(name, inputs, [(shape, plain.dtype)], body)[0]) if on_gpu() else plain


def _cpu_body(attrs: Any, body: Any) -> Any:
    """The portable kernels are the CPU's own, except for the CSR product."""
    kernel = named.NamedKernel.from_attrs(attrs)
    if not isinstance(kernel, named.CsrProduct):
        return body
    k = Kernel()
    emit_product(k, *product_arguments(kernel, named.arguments(k, body)))
    return k.finish()


def _cpu_block(block: Any) -> Any:
    body = _cpu_body(block.annotations, block.body)
    if body.same_as(block.body):
        return block
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, body)


Operator.fit_to_target = fit_function
