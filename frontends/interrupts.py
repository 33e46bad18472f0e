"""Lets Ctrl-C stop a loop, which may never end by itself."""

import tvm
from tvm import tirx

from relay_sparse.kernels.scalars import INDEX

_CLOCK_MONOTONIC = 1
# Asking Python for signals takes the GIL, which can mean a wait of 5 ms. So a loop asks only
# during one tick in eight, and a tick is 8 ms.
_TICK_NANOSECONDS, _TICKS_PER_CHECK = 1 << 23, 8


def interruptible_less() -> tirx.PrimFunc:
    """The host function `(a, b) -> a < b`, which raises what a pending signal's handler raises.

    Outside Python, no signal is ever pending.
    """
    a, b = tirx.Var("a", INDEX), tirx.Var("b", INDEX)
    timespec = tirx.decl_buffer([2], INDEX, "timespec", layout=None, data_alignment=8)
    # For a GPU target, an allocated buffer would be in the device's memory.
    on_stack = tirx.reinterpret(timespec.data.ty, tirx.tvm_stack_alloca("shape", 2))
    is_due = timespec[1] // _TICK_NANOSECONDS % _TICKS_PER_CHECK == 0
    # TVM's Python binding answers this kind of error with the exception that the handler left.
    check = tirx.AssertStmt(
        tirx.call_extern("int32", "TVMFFIEnvCheckSignals") == 0,
        tvm.ir.StringImm("EnvErrorAlreadySet"),
        [tvm.ir.StringImm("interrupted")],
    )
    body = tirx.stmt_seq(
        tirx.DeclBuffer(timespec, data=on_stack),
        tirx.Evaluate(tirx.call_extern("int32", "clock_gettime", _CLOCK_MONOTONIC, timespec.data)),
        tirx.IfThenElse(is_due, check, None),
        tirx.Return(a < b),
    )
    attributes = {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
    return tirx.PrimFunc([a, b], body, tvm.ir.PrimType("bool")).with_attrs(attributes)
