"""Loading and running CUDA libraries: streams, graphs, memory and the compiler's options.

TVM launches kernels on the calling thread's stream, but copies on the default stream, and its
memory pool knows nothing of streams. So a model always runs on the default stream, ordered after
and before the caller's own.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm.runtime import Device
from tvm.runtime.vm import VirtualMachine

from . import cuda_graphs

_CUDA = tvm.cuda().dlpack_device_type()
_DEFAULT_STREAM = 0
# TVM always passes --use_fast_math to NVRTC, its default compiler; only nvcc can do without.
_PRECISE = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_ENVIRONMENT_LOCK = threading.RLock()
_order_streams = tvm.get_global_func("runtime.Device_StreamSyncFromTo")
_empty_pools = tvm.get_global_func("vm.builtin.memory_manager.clear")

Result = TypeVar("Result")


@functools.cache
def load_cuda_runtime() -> None:
    """A TVM without its compiler does not load this itself. With no driver, it cannot be loaded."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(
            str(Path(tvm.libinfo.find_libtvm_runtime()).with_name("libtvm_runtime_cuda.so"))
        )


@contextlib.contextmanager
def precise_math() -> Iterator[None]:
    """Have TVM compile CUDA source without fast math, unless the environment says otherwise."""
    with _ENVIRONMENT_LOCK:
        added = {name: value for name, value in _PRECISE.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


def fastest_variant(vm: VirtualMachine, name: str) -> str:
    """The function that computes `name` with CUDA graphs, if this process can run one."""
    variant = cuda_graphs.variant_of(name)
    is_local = vm.module.kind != "rpc"
    return variant if is_local and vm.module.implements_function(variant) else name


def entry_point(vm: VirtualMachine, name: str, device: Device) -> Callable[..., Any]:
    """`vm[name]`, made safe for any thread and stream where `device` is a CUDA GPU."""
    if device.dlpack_device_type() != _CUDA:
        return vm[name]
    function = vm[fastest_variant(vm, name)]

    def run(*arguments: Any) -> Any:
        if not _callers_stream(device):
            return allocating(function, *arguments)
        after_callers_stream(device)
        try:
            with tvm_ffi.use_raw_stream(device, _DEFAULT_STREAM):
                return allocating(function, *arguments)
        finally:
            before_callers_stream(device)

    return run


def after_callers_stream(device: Device) -> None:
    """Make the default stream wait for what is now queued on the caller's."""
    if stream := _callers_stream(device):
        _order_streams(device, stream, _DEFAULT_STREAM)


def before_callers_stream(device: Device) -> None:
    """Make the caller's stream wait for what is now queued on the default one."""
    if stream := _callers_stream(device):
        _order_streams(device, _DEFAULT_STREAM, stream)


def _callers_stream(device: Device) -> int:
    is_cuda = device.dlpack_device_type() == _CUDA
    return int(tvm_ffi.get_raw_stream(device)) if is_cuda else _DEFAULT_STREAM


def allocating(call: Callable[..., Result], *arguments: Any) -> Result:
    """`call(*arguments)`, and once more with the VM's pool emptied if the GPU's memory ran out.

    The pool keeps every block that it is given back, and gives way only to its own requests.
    """
    try:
        return call(*arguments)
    except RuntimeError as error:
        if "cudaErrorMemoryAllocation" not in str(error):
            raise
    _empty_pools()
    return call(*arguments)
