"""Lets Ctrl-C stop a loop, which may never end by itself."""

from typing import Any

import tvm
from tvm import tirx

from relay_sparse.kernels.scalars import INDEX, Expr

_CLOCK_MONOTONIC = 1
# Asking Python for signals takes the GIL, which can mean a wait of 5 ms. So a loop asks only
# during one tick in eight, and a tick is 8 ms.
_TICK_NANOSECONDS, _TICKS_PER_CHECK = 1 << 23, 8


def interruptible_less() -> tirx.PrimFunc:
    """The host function `(a, b) -> a < b`, which raises what a pending signal's handler raises.

    Outside Python, no signal is ever pending.
    """
    a, b = tirx.Var("a", INDEX), tirx.Var("b", INDEX)
    timespec, declare_timespec = _on_stack("timespec", INDEX)
    clock, declare_clock = _on_stack("clock", "int32")
    is_due = timespec[1] // _TICK_NANOSECONDS % _TICKS_PER_CHECK == 0
    # Only the main thread handles signals, and a daemon thread that asks during exit aborts.
    # Older glibc has no gettid, but Linux numbers a thread's CPU clock (~tid << 3) + flags.
    is_main_thread = ~(clock[0] >> 3) == _call("getpid")
    # TVM's Python binding answers this kind of error with the exception that the handler left.
    check = tirx.AssertStmt(
        _call("TVMFFIEnvCheckSignals") == 0,
        tvm.ir.StringImm("EnvErrorAlreadySet"),
        [tvm.ir.StringImm("interrupted")],
    )
    this_thread = tirx.call_extern("uint64", "pthread_self")
    check_if_main = tirx.stmt_seq(
        tirx.Evaluate(_call("pthread_getcpuclockid", this_thread, clock.data)),
        tirx.IfThenElse(is_main_thread, check, None),
    )
    body = tirx.stmt_seq(
        declare_timespec,
        declare_clock,
        tirx.Evaluate(_call("clock_gettime", _CLOCK_MONOTONIC, timespec.data)),
        tirx.IfThenElse(is_due, check_if_main, None),
        tirx.Return(a < b),
    )
    attributes = {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
    return tirx.PrimFunc([a, b], body, tvm.ir.PrimType("bool")).with_attrs(attributes)


def _call(function: str, *arguments: Any) -> Expr:
    return tirx.call_extern("int32", function, *arguments)


def _on_stack(name: str, dtype: str) -> tuple[Any, Any]:
    """Two elements and their declaration. An allocated buffer could be in a GPU's memory."""
    buffer = tirx.decl_buffer([2], dtype, name, layout=None, data_alignment=8)
    memory = tirx.reinterpret(buffer.data.ty, tirx.tvm_stack_alloca("shape", 2))
    return buffer, tirx.DeclBuffer(buffer, data=memory)
