"""Lets Ctrl-C stop a loop, which may never end by itself."""

from typing import Any

import tvm
from tvm import tirx

from .scalars import INDEX, Expr

# A Relax function with this attribute is a WHILE loop. The value is the JSON list of the shapes
# that it carries, with null for an open extent. The first tensor says whether to go on.
LOOP_ATTRIBUTE = "relay_sparse.loop"
INTERRUPTED = "EnvErrorAlreadySet"
_CLOCK_MONOTONIC_COARSE = 6


def read_clock() -> tuple[Any, Expr]:
    """A statement that reads a cheap clock, and then its value in nanoseconds."""
    timespec, declaration = _on_stack("timespec", INDEX)
    read = tirx.Evaluate(_call("clock_gettime", _CLOCK_MONOTONIC_COARSE, timespec.data))
    return tirx.stmt_seq(declaration, read), timespec[0] * 10**9 + timespec[1]


def handle_signals() -> Any:
    """A statement that raises what a pending signal's handler raises. Outside Python, none is.

    It takes the GIL, which can mean a wait of 5 ms, so a loop should seldom run it.
    """
    clock, declaration = _on_stack("clock", "int32")
    # Only the main thread handles signals, and a daemon thread that asks during exit aborts.
    # Older glibc has no gettid, but Linux numbers a thread's CPU clock (~tid << 3) + flags.
    is_main_thread = ~(clock[0] >> 3) == _call("getpid")
    # TVM's Python binding answers this kind of error with the exception that the handler left.
    check = tirx.AssertStmt(
        _call("TVMFFIEnvCheckSignals") == 0,
        tvm.ir.StringImm(INTERRUPTED),
        [tvm.ir.StringImm("interrupted")],
    )
    this_thread = tirx.call_extern("uint64", "pthread_self")
    return tirx.stmt_seq(
        declaration,
        tirx.Evaluate(_call("pthread_getcpuclockid", this_thread, clock.data)),
        tirx.IfThenElse(is_main_thread, check, None),
    )


def interruptible_less() -> tirx.PrimFunc:
    """The host function `(a, b) -> a < b`, which handles signals for 8 ms in every 64."""
    a, b = tirx.Var("a", INDEX), tirx.Var("b", INDEX)
    read, now = read_clock()
    is_due = (now >> 23) % 8 == 0
    body = tirx.stmt_seq(read, tirx.IfThenElse(is_due, handle_signals(), None), tirx.Return(a < b))
    attributes = {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
    return tirx.PrimFunc([a, b], body, tvm.ir.PrimType("bool")).with_attrs(attributes)


def _call(function: str, *arguments: Any) -> Expr:
    return tirx.call_extern("int32", function, *arguments)


def _on_stack(name: str, dtype: str) -> tuple[Any, Any]:
    """Two elements and their declaration. An allocated buffer could be in a GPU's memory."""
    buffer = tirx.decl_buffer([2], dtype, name, layout=None, data_alignment=8)
    memory = tirx.reinterpret(buffer.data.ty, tirx.tvm_stack_alloca("shape", 2))
    return buffer, tirx.DeclBuffer(buffer, data=memory)
