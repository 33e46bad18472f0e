"""Capture a run of kernels as a CUDA graph at its first call, and replay it at the others.

TVM's own builtin captures on a blocking stream in global mode. While it does, any other thread
that allocates or uses the default stream fails, and so does the capture. Capturing on a
non-blocking stream in relaxed mode restricts no other thread.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi

RUN_OR_CAPTURE = "relay_sparse.cuda_graph.run_or_capture"
_RELAXED_MODE = 2  # cudaStreamCaptureModeRelaxed
_invoke = tvm.get_global_func("vm.builtin.invoke_closure")


def variant_of(function: str) -> str:
    """The name of the copy of an exported function that calls `RUN_OR_CAPTURE`."""
    return f"relay_sparse_graphs_{function}"


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libcudart.so.13")  # TVM has loaded it.


def _check(status: int) -> None:
    if status:
        name = _runtime().cudaGetErrorName
        name.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA graph: {name(status).decode()}")


def _current_device() -> tvm.runtime.Device:
    index = ctypes.c_int()
    _check(_runtime().cudaGetDevice(ctypes.byref(index)))
    return tvm.cuda(index.value)


class _Graph:
    """One run of kernels in one VM, which gives it the same tensors at every call."""

    def __init__(self) -> None:
        self._instance = ctypes.c_void_p()
        self._results: Any = None
        self._device = _current_device()

    def run(self, vm: Any, kernels: Any, arguments: Any) -> Any:
        if self._instance:
            stream = ctypes.c_void_p(tvm_ffi.get_raw_stream(self._device))
            _check(_runtime().cudaGraphLaunch(self._instance, stream))
            return self._results
        # Capturing runs nothing. This call does the work, and loads the kernels.
        self._results = _invoke(vm, kernels, *arguments)
        self._capture(functools.partial(_invoke, vm, kernels, *arguments))
        return self._results

    def _capture(self, launch: Callable[[], Any]) -> None:
        runtime, graph = _runtime(), ctypes.c_void_p()
        try:
            with _new_stream(self._device) as stream:
                _check(runtime.cudaStreamBeginCapture(stream, _RELAXED_MODE))
                try:
                    launch()
                finally:
                    _check(runtime.cudaStreamEndCapture(stream, ctypes.byref(graph)))
            flags = ctypes.c_ulonglong(0)
            _check(runtime.cudaGraphInstantiate(ctypes.byref(self._instance), graph, flags))
        except RuntimeError:
            # Another thread that synchronises the whole device spoils a capture. The work is
            # already done, so clear CUDA's error and try again at the next call.
            runtime.cudaGetLastError()
        else:
            weakref.finalize(self, runtime.cudaGraphExecDestroy, self._instance)
        finally:
            if graph:
                runtime.cudaGraphDestroy(graph)


@contextlib.contextmanager
def _new_stream(device: tvm.runtime.Device) -> Iterator[ctypes.c_void_p]:
    """A non-blocking stream, which is this thread's current one inside the block."""
    stream = device.create_raw_stream()
    try:
        with tvm_ffi.use_raw_stream(device, stream):
            yield ctypes.c_void_p(stream)
    finally:
        device.free_raw_stream(stream)


@functools.cache
def _kept_in_vm() -> Callable[..., Any]:
    """(vm, make, key) -> what `make()` gave at the first call with that VM and key."""
    return tvm.get_global_func("vm.builtin.cuda_graph.get_cached_alloc")


_new_graph = tvm_ffi.convert(lambda: tvm_ffi.convert(_Graph().run))


@tvm.register_global_func(RUN_OR_CAPTURE)
def _run_or_capture(vm: Any, kernels: Any, arguments: Any, number: int) -> Any:
    # TVM keeps the graphs' tensors under the keys from 0 up.
    return _kept_in_vm()(vm, _new_graph, -1 - number)(vm, kernels, arguments)
