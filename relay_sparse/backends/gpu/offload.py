"""The portable lowering: a kernel from the loop builder as host code and launches.

Loops of independent iterations become grids, and what lies between them runs on one thread. A
buffer that is allocated inside a grid belongs to one thread, and any other to the whole kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from ...kernels import builder
from ...kernels.builder import CPU_THRESHOLD, ERROR_FLAG, INDEPENDENT, SEALED, Array, declare
from ...kernels.scalars import (
    Expr,
    as_index,
    ceil_div,
    find_all,
    item_bytes,
    larger,
    mentions,
    product,
    smaller,
    static,
    substitute,
    unravel,
)
from .error_flag import checked_on_host
from .launch import THREAD_EXTENT, DeviceKernel
from .machine import Machine


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Expr], str]],
    body: Callable[..., None],
    machine: Machine,
) -> list[te.Tensor]:
    """As `builder.extern`, for a `body` that takes a `DeviceKernel` and writes its launches."""
    return builder.extern(
        name, inputs, outputs, lambda k, *arrays: k.emit(program(body, arrays, machine))
    )


def program(body: Callable[..., None], arrays: Sequence[Array], machine: Machine) -> Any:
    """The host code that runs `body(kernel, *arrays)`."""
    k = DeviceKernel(machine)
    body(k, *map(k.adopt, arrays))
    return offload(k.finish(), machine, k.clears_error)


def has_launches(statement: Any) -> bool:
    return any(_is_launch(each) for each in find_all(statement, tirx.Stmt))


def offload(statement: Any, machine: Machine, clears_error: bool = False) -> Any:
    """With `clears_error`, one of the launches resets the error flag."""
    steps = _steps(statement)
    checks = [step for step in steps if _is_check(step)]
    steps = [step for step in steps if not _is_check(step)]
    if checks and clears_error:
        steps.remove(next(step for step in steps if isinstance(step, tirx.BufferStore)))
    placer = _Placer(machine)
    placer.place(steps)
    host = DeviceKernel(machine)
    if checks:
        with checked_on_host(host, placer.workspace, checks):
            host.emit(placer.k.finish())
    else:
        for each in [*map(tirx.AllocBuffer, placer.workspace), placer.k.finish()]:
            host.emit(each)
    return host.finish()


class _Placer:
    """Decides, statement by statement, what the host runs and what each launch does."""

    def __init__(self, machine: Machine) -> None:
        self.k = DeviceKernel(machine)
        self.workspace: list[Any] = []  # Buffers in global memory, which the host allocates.
        self._host_values: dict[Expr, Expr] = {}

    def place(self, steps: Sequence[Any]) -> None:
        serial: list[Any] = []

        def flush() -> None:
            if serial:
                with self.k.launch(1, 1):
                    self.k.emit(self._private(tirx.stmt_seq(*serial), 0, 1))
                serial.clear()

        # A loaded value cannot outlive its launch, so all that follows one stays in that launch.
        holds_value = False
        for at, step in enumerate(steps):
            is_host_value = isinstance(step, tirx.Bind) and not _loads(step)
            if isinstance(step, tirx.AllocBuffer) and _outlives_launch(step, steps[at + 1 :]):
                self.workspace.append(step.buffer)
            elif holds_value:
                serial.append(step)
            elif is_host_value:
                self._host_values[step.var] = substitute(step.value, self._host_values)
                self.k.emit(step)
            elif isinstance(step, tirx.DeclBuffer):
                self.k.emit(step)
            elif (emit := self._widened(step)) is not None:
                flush()
                emit()
            else:
                holds_value = isinstance(step, tirx.Bind)
                serial.append(step)
        flush()

    def _widened(self, step: Any) -> Callable[[], None] | None:
        """How to run `step` on many threads, if it can be."""
        k = self.k
        if _is_launch(step):
            return lambda: k.emit(step)
        if _is_independent(step) and not _loads([step.min, step.extent]):
            return lambda: self._spread([step], step.body)
        if spatial := _spatial_loops(step):
            return lambda: self._spread(spatial, _without(step, spatial))
        if not _is_wide(step):
            return None
        if isinstance(step, tirx.IfThenElse) and not _loads(step.condition):
            then, other = _steps(step.then_case), _steps(step.else_case)
            if [CPU_THRESHOLD in getattr(each, "annotations", ()) for each in then] == [True]:
                return lambda: self.place(then)
            return lambda: k.branch(
                step.condition, lambda: self.place(then), lambda: self.place(other)
            )
        if isinstance(step, tirx.For) and not _loads([step.min, step.extent]):

            def host_loop() -> None:
                with k.scope(lambda body: _with_body(step, body)):
                    self.place(_steps(step.body))

            return host_loop
        return None

    def _spread(self, loops: Sequence[Any], body: Any) -> None:
        k, extents = self.k, [as_index(loop.extent) for loop in loops]
        count = product(extents)

        def at(position: Expr) -> Any:
            values = {
                loop.loop_var: (index + loop.min).astype(loop.loop_var.ty)
                for loop, index in zip(loops, unravel(position, extents), strict=True)
            }
            return substitute(body, values)

        if all(map(self._fits_in_thread, _allocated(body))):
            with k.grid(count) as position:
                k.emit(self._private(at(position), position, count))
            return
        # Each thread needs its part of a workspace, so threads are limited and take turns.
        threads = smaller(count, k.machine.resident_threads)
        with (
            k.grid(threads) as thread,
            k.loop(ceil_div(count - thread, larger(threads, 1))) as turn,
        ):
            k.emit(self._private(at(turn * threads + thread), thread, threads))

    def _fits_in_thread(self, buffer: Any) -> bool:
        size = static(product(buffer.shape))
        return size is not None and size * item_bytes(buffer.dtype) <= self.k.machine.local_bytes

    def _private(self, statement: Any, thread: Expr, threads: Expr) -> Any:
        """`statement` for one of `threads`, with serial loops and its own copy of each buffer."""
        homes: dict[Any, tuple[Any, Expr]] = {}
        for buffer in _allocated(statement):
            size, dtype = product(buffer.shape), str(buffer.dtype)
            if self._fits_in_thread(buffer):
                homes[buffer] = declare(larger(size, 1), dtype, buffer.name, "local"), 0
            else:
                # The workspace is allocated first of all, before any variable is bound.
                total = substitute(as_index(larger(size * threads, 1)), self._host_values)
                self.workspace.append(declare(total, dtype, buffer.name))
                homes[buffer] = self.workspace[-1], thread * size
        return _serialised(_moved(statement, homes))


def _moved(statement: Any, homes: dict[Any, tuple[Any, Expr]]) -> Any:
    """`statement` with each flat buffer in `homes` replaced by a (buffer, offset)."""

    def address(buffer: Any, indices: Sequence[Expr]) -> tuple[Any, list[Expr]]:
        home, offset = homes[buffer]
        return home, [indices[0] + offset]

    def load(each: Expr) -> Expr:
        is_moved = each.source in homes
        return tirx.BufferLoad(*address(each.source, each.indices)) if is_moved else each

    def store(each: Any) -> Any:
        if each.buffer not in homes:
            return each
        home, indices = address(each.buffer, each.indices)
        return tirx.BufferStore(home, each.value, indices)

    def allocation(each: Any) -> Any:
        home, _ = homes.get(each.buffer, (each.buffer, 0))
        return tirx.Evaluate(0) if home.scope() == "global" else tirx.AllocBuffer(home)

    rules = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocation)]
    return tvm_ffi.structural_map(statement, rules) if homes else statement


def _allocated(statement: Any) -> list[Any]:
    """The buffers that the loop builder allocates inside `statement`."""
    buffers = [each.buffer for each in find_all(statement, tirx.AllocBuffer)]
    return [buffer for buffer in buffers if buffer.scope() == "global"]


def _outlives_launch(allocation: Any, later: Sequence[Any]) -> bool:
    return allocation.buffer.name == ERROR_FLAG or any(map(_is_wide, later))


def _loads(node: Any) -> list[Expr]:
    return find_all(node, tvm.ir.TensorLoad)


def _is_check(step: Any) -> bool:
    is_assertion = isinstance(step, tirx.AssertStmt)
    return is_assertion and any(load.source.name == ERROR_FLAG for load in _loads(step))


def _is_attribute(statement: Any, key: str) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == key


def _is_loop(statement: Any, kind: Any) -> bool:
    return isinstance(statement, tirx.For) and statement.kind == kind


def _is_launch(statement: Any) -> bool:
    is_bound = _is_loop(statement, tirx.ForKind.THREAD_BINDING)
    return is_bound or _is_attribute(statement, THREAD_EXTENT)


def _is_independent(statement: Any) -> bool:
    is_marked = isinstance(statement, tirx.For) and INDEPENDENT in statement.annotations
    return is_marked or _is_loop(statement, tirx.ForKind.PARALLEL)


def _is_wide(statement: Any) -> bool:
    return any(
        _is_launch(each) or _is_independent(each) or _spatial_loops(each)
        for each in find_all(statement, tirx.Stmt)
    )


def _steps(statement: Any) -> list[Any]:
    """The statements of a sequence, however it is nested."""
    if _is_attribute(statement, SEALED):
        return _steps(statement.body)
    if isinstance(statement, tirx.SeqStmt):
        return [step for part in statement.seq for step in _steps(part)]
    is_empty = isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)
    return [] if statement is None or is_empty else [statement]


def _with_body(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)


def _serialised(statement: Any) -> Any:
    def loop(each: Any) -> Any:
        return each if each.kind == tirx.ForKind.UNROLLED else _with_body(each, each.body)

    return tvm_ffi.structural_map(statement, (tirx.For, loop))


def _spatial_loops(statement: Any) -> list[Any]:
    """The loops of a `te.compute` nest whose iterations write different elements."""
    loops = []
    while isinstance(statement, tirx.For):
        loops.append(statement)
        statement = statement.body
    variables = {loop.loop_var for loop in loops}
    if not isinstance(statement, s_tir.SBlockRealize):
        return []
    if mentions([loop.extent for loop in loops], variables):
        return []
    bindings = zip(statement.block.iter_vars, statement.iter_values, strict=True)
    spatial = {value for axis, value in bindings if axis.iter_type == tirx.IterVar.DataPar}
    return [loop for loop in loops if loop.loop_var in spatial]


def _without(statement: Any, loops: Sequence[Any]) -> Any:
    if not isinstance(statement, tirx.For):
        return statement
    body = _without(statement.body, loops)
    return body if any(map(statement.same_as, loops)) else _with_body(statement, body)
