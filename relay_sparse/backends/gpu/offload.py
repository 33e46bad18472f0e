"""Move a hand-written kernel onto the device, and its errors back to the host."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from ...kernels import builder
from ...kernels.builder import ERROR_FLAG, SEALED, Array
from ...kernels.scalars import (
    Expr,
    as_index,
    find_all,
    item_bytes,
    mentions,
    product,
    substitute,
    unravel,
)
from .launch import THREAD_EXTENT, DeviceKernel

# Fields of a DLTensor, as `tvm_struct_get` numbers them.
_DEVICE_ID, _DEVICE_TYPE = 9, 10


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Expr], str]],
    body: Callable[..., None],
) -> list[te.Tensor]:
    """As `builder.extern`, for a `body` that takes a `DeviceKernel` and writes its launches."""
    return builder.extern(name, inputs, outputs, lambda k, *arrays: k.emit(program(body, arrays)))


def program(body: Callable[..., None], arrays: Sequence[Array]) -> Any:
    """The host code that runs `body(kernel, *arrays)`."""
    k = DeviceKernel()
    body(k, *map(k.adopt, arrays))
    return offload(k.finish(), k.clears_error)


def has_launches(statement: Any) -> bool:
    return any(_is_launch(each) for each in find_all(statement, tirx.Stmt))


def offload(statement: Any, clears_error: bool = False) -> Any:
    """Host code in which parallel loops are launches, and serial parts run on one GPU thread."""
    scratch: list[Any] = []
    checks: list[Any] = []

    def hoist(allocation: Any) -> Any:
        if allocation.buffer.scope() != "global":
            return allocation
        scratch.append(allocation.buffer)
        return tirx.Evaluate(0)

    def defer(check: Any) -> Any:
        if not any(load.source.name == ERROR_FLAG for load in _loads(check)):
            return check
        checks.append(check)
        return tirx.Evaluate(0)

    statement = tvm_ffi.structural_map(
        statement, [(tirx.AllocBuffer, hoist), (tirx.AssertStmt, defer)]
    )
    steps = _steps(statement)
    k = DeviceKernel()
    device = _current_device(k) if checks else []
    # TVM frees what it allocates only on the way out of the function, which an error skips.
    for buffer in scratch:
        k.emit(_workspace(buffer, device) if checks else tirx.AllocBuffer(buffer))
    _place(k, steps[1:] if clears_error and checks else steps)
    if checks:
        flag = _loads(checks[0])[0].source
        code = _read_back(k, flag)
        for buffer in reversed(scratch):
            k.emit(tirx.Evaluate(tirx.op.TVMBackendFreeWorkspace(*device, buffer.data)))
        for check in checks:
            k.emit(tvm_ffi.structural_map(check, (tvm.ir.TensorLoad, lambda _: code)))
    return k.finish()


def _loads(node: Any) -> list[Expr]:
    return find_all(node, tvm.ir.TensorLoad)


def _is_attribute(statement: Any, key: str) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == key


def _is_loop(statement: Any, kind: Any) -> bool:
    return isinstance(statement, tirx.For) and statement.kind == kind


def _is_launch(statement: Any) -> bool:
    is_bound = _is_loop(statement, tirx.ForKind.THREAD_BINDING)
    return is_bound or _is_attribute(statement, THREAD_EXTENT)


def _steps(statement: Any) -> list[Any]:
    """The statements of a sequence, however it is nested."""
    if _is_attribute(statement, SEALED):
        return _steps(statement.body)
    if isinstance(statement, tirx.SeqStmt):
        return [step for part in statement.seq for step in _steps(part)]
    is_empty = isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)
    return [] if statement is None or is_empty else [statement]


def _place(k: DeviceKernel, steps: Sequence[Any]) -> None:
    serial: list[Any] = []

    def flush() -> None:
        if serial:
            with k.launch(1, 1):
                k.emit(_serialised(tirx.stmt_seq(*serial)))
            serial.clear()

    # A register or a loaded value cannot outlive its launch, so what follows stays in that one.
    holds_state = False
    for step in steps:
        is_host_value = isinstance(step, tirx.Bind) and not _loads(step)
        if holds_state:
            serial.append(step)
        elif is_host_value or isinstance(step, tirx.DeclBuffer):
            k.emit(step)
        elif (emit := _widened(k, step)) is not None:
            flush()
            emit()
        else:
            holds_state = isinstance(step, tirx.Bind | tirx.AllocBuffer)
            serial.append(step)
    flush()


def _widened(k: DeviceKernel, step: Any) -> Callable[[], None] | None:
    """How to run `step` on many threads, if it can be."""
    if _is_launch(step):
        return lambda: k.emit(step)
    if _is_loop(step, tirx.ForKind.PARALLEL):
        return lambda: _spread(k, [step], step.body)
    if spatial := _spatial_loops(step):
        return lambda: _spread(k, spatial, _without(step, spatial))
    is_wide = any(
        _is_launch(each) or _is_loop(each, tirx.ForKind.PARALLEL)
        for each in find_all(step, tirx.Stmt)
    )
    if is_wide and isinstance(step, tirx.IfThenElse) and not _loads(step.condition):
        then, other = _steps(step.then_case), _steps(step.else_case)
        return lambda: k.branch(step.condition, lambda: _place(k, then), lambda: _place(k, other))
    if is_wide and isinstance(step, tirx.For) and not _loads([step.min, step.extent]):

        def host_loop() -> None:
            with k.scope(lambda body: _with_body(step, body)):
                _place(k, _steps(step.body))

        return host_loop
    return None


def _with_body(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)


def _serialised(statement: Any) -> Any:
    def loop(each: Any) -> Any:
        is_kept = each.kind in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED)
        return each if is_kept else _with_body(each, each.body)

    return tvm_ffi.structural_map(statement, (tirx.For, loop))


def _spread(k: DeviceKernel, loops: Sequence[Any], body: Any) -> None:
    extents = [as_index(loop.extent) for loop in loops]
    with k.grid(product(extents)) as position:
        values = {
            loop.loop_var: (index + loop.min).astype(loop.loop_var.ty)
            for loop, index in zip(loops, unravel(position, extents), strict=True)
        }
        k.emit(_serialised(substitute(body, values)))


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


def _as_tensor(data: Expr) -> Expr:
    """A DLTensor of one int32 at `data`, on the device of the function's arguments."""
    zero = tirx.const(0, "int32")
    return tirx.tvm_stack_make_array(data, tirx.tvm_stack_make_shape(1), zero, 1, zero, zero)


def _current_device(k: DeviceKernel) -> list[Expr]:
    """(type, id). TVM reveals them only in a DLTensor, which it builds only for a packed call."""
    fields = []
    for field in (_DEVICE_TYPE, _DEVICE_ID):
        tensor = _as_tensor(tirx.tvm_stack_alloca("shape", 1))
        value = tirx.tvm_struct_get(tensor, 0, field, "int32")
        fields.append(k.let(tirx.call_packed("vm.builtin.copy", value), "device"))
    return fields


def _workspace(buffer: Any, device: Sequence[Expr]) -> Any:
    size = as_index(product(buffer.shape) * item_bytes(buffer.dtype)).astype("uint64")
    pointer = tirx.op.TVMBackendAllocWorkspace(*device, size, 0, 8)
    return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer))


def _read_back(k: DeviceKernel, flag: Any) -> Expr:
    """The flag's value once the launches end. Any allocated buffer would be device memory."""
    host = tirx.decl_buffer([1], "int32", "status", layout=None, data_alignment=4)
    stack = tirx.reinterpret(host.data.ty, tirx.tvm_stack_alloca("shape", 1))
    k.emit(tirx.DeclBuffer(host, data=stack))
    copy = tirx.call_packed("runtime.TVMTensorCopyToBytes", _as_tensor(flag.data), host.data, 4)
    k.emit(tirx.Evaluate(copy))
    return tirx.BufferLoad(host, [0])
