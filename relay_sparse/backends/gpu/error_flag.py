"""Host code that reads a kernel's error flag back from the device, and raises its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...kernels.builder import Kernel
from ...kernels.scalars import INDEX, Expr, as_index, find_all, item_bytes, product

# Fields of a DLTensor and of a packed call's argument, as `tvm_struct_get` numbers them.
_DEVICE_ID, _DEVICE_TYPE = 9, 10
_ARGUMENT_TYPE, _ARGUMENT_PADDING, _ARGUMENT_VALUE = 13, 14, 15
# The types of such an argument, as TVMFFITypeIndex numbers them.
_INTEGER, _DEVICE = 1, 6


@contextmanager
def checked_on_host(k: Kernel, workspace: Sequence[Any], checks: Sequence[Any]) -> Iterator[None]:
    """Allocate `workspace` for the launches emitted inside, and assert `checks` once they end.

    TVM frees what it allocates only on the way out of the function, which an error skips. So the
    workspace, which includes the flag, is allocated and freed here.
    """
    device = _current_device(k)
    for buffer in workspace:
        size = as_index(product(buffer.shape) * item_bytes(buffer.dtype)).astype("uint64")
        pointer = tirx.op.TVMBackendAllocWorkspace(*device, size, 0, 8)
        k.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer)))
    yield
    if tvm.target.Target.current().kind.name == "cuda":
        _wait_for_stream(k, *device)
    code = _read_back(k, find_all(checks[0], tvm.ir.TensorLoad)[0].source)
    for buffer in reversed(workspace):
        k.emit(tirx.Evaluate(tirx.op.TVMBackendFreeWorkspace(*device, buffer.data)))
    for check in checks:
        k.emit(tvm_ffi.structural_map(check, (tvm.ir.TensorLoad, lambda _: code)))


def _as_tensor(data: Expr) -> Expr:
    """A DLTensor of one int32 at `data`, on the device of the function's arguments."""
    zero = tirx.const(0, "int32")
    return tirx.tvm_stack_make_array(data, tirx.tvm_stack_make_shape(1), zero, 1, zero, zero)


def _current_device(k: Kernel) -> list[Expr]:
    """(type, id). TVM reveals them only in a DLTensor, which it builds only for a packed call."""
    fields = []
    for field in (_DEVICE_TYPE, _DEVICE_ID):
        tensor = _as_tensor(tirx.tvm_stack_alloca("shape", 1))
        value = tirx.tvm_struct_get(tensor, 0, field, "int32")
        fields.append(k.let(tirx.call_packed("vm.builtin.copy", value), "device"))
    return fields


def _wait_for_stream(k: Kernel, device_type: Expr, device_id: Expr) -> None:
    """Kernels run on the caller's stream, and the default stream's copy would not wait for them.

    TIR has no value of type Device, so the call's arguments are packed here.
    """
    current = tvm.ir.StringImm("runtime.get_cuda_stream")  # Its pointer is read as an integer.
    arguments = [
        (_DEVICE, as_index(device_type) + (as_index(device_id) << 32)),
        (_INTEGER, k.let(tirx.call_intrin(INDEX, "tirx.tvm_call_packed", current), "stream")),
    ]
    count = len(arguments)
    allocation = tirx.tvm_stack_alloca("tvm_ffi_any", count + 1)
    stack = tirx.Var("arguments", allocation.ty)
    k.emit(tirx.Bind(stack, allocation))
    for at, (kind, value) in enumerate([*arguments, (0, as_index(0))]):  # The last is the result.
        for field, content in (
            (_ARGUMENT_TYPE, tirx.const(kind, "int32")),
            (_ARGUMENT_PADDING, tirx.const(0, "int32")),
            (_ARGUMENT_VALUE, value),
        ):
            k.emit(tirx.Evaluate(tirx.tvm_struct_set(stack, at, field, content)))
    k.emit(tirx.Evaluate(tirx.call_packed_lowered("runtime.Device_StreamSync", stack, 0, count)))


def _read_back(k: Kernel, flag: Any) -> Expr:
    """The flag's value, copied to the stack: any allocated buffer would be device memory."""
    host = tirx.decl_buffer([1], "int32", "status", layout=None, data_alignment=4)
    stack = tirx.reinterpret(host.data.ty, tirx.tvm_stack_alloca("shape", 1))
    k.emit(tirx.DeclBuffer(host, data=stack))
    copy = tirx.call_packed("runtime.TVMTensorCopyToBytes", _as_tensor(flag.data), host.data, 4)
    k.emit(tirx.Evaluate(copy))
    return tirx.BufferLoad(host, [0])
