"""The controls of TVM's thread and memory pools that its Python package does not offer.

TVM gives each calling thread a pool of workers, and each thread a pool of kernels' temporary
buffers. This file relies on how the pinned release lays them out; tests/runtime/test_threads.py
and test_memory.py exercise each assumption.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence

from . import tvm_libraries
from .locks import POOLS_LOCK

_ffi = ctypes.CDLL(str(tvm_libraries.FFI), ctypes.RTLD_GLOBAL)
_tvm = ctypes.CDLL(str(tvm_libraries.RUNTIME), ctypes.RTLD_GLOBAL)
_libc = ctypes.CDLL(None)
_tvm.TVMBackendAllocWorkspace.restype = ctypes.c_void_p
_libc.malloc_usable_size.restype = ctypes.c_size_t

# With a limit of 1, a parallel loop runs in its caller, and no pool is started or used.
set_thread_limit = _tvm["_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"]
thread_limit = _tvm["_ZN3tvm7runtime9threading14MaxConcurrencyEv"]
# Replaces the workers of this thread's pool.
restart_workers = _tvm["_ZN3tvm7runtime9threading15ResetThreadPoolEv"]

_configure = _tvm[
    "_ZN3tvm7runtime9threading9ConfigureENS1_11ThreadGroup12AffinityModeEiSt6vectorIjSaIjEE"
]
_SHARE_ALL_CORES = -3  # ThreadGroup::kSpecifyThreadShareAllCore

# How often an idle worker yields before it sleeps. At about 0.5 us each, these bridge the gap
# between two kernels or two calls, and cost about as much as a few wake-ups. TVM's default is
# 300,000.
_SPIN_COUNT, _SPIN_VARIABLE = 200, "TVM_THREAD_POOL_SPIN_COUNT"

_RTLD_DI_TLS_DATA = 10
_THREAD_LOCAL_BYTES = 4096  # More than the runtime has; the search ends at the pool.
# A ThreadPool: its size, the workers in use, then the two ends of its vector of queues.
_POOL_HEAD = struct.Struct("ii8xPP")
_WORKERS_OFFSET, _WORKERS_BYTES = 16, 32  # That vector, and the pointer to the threads.

_CPU = 1
_PAGE_BYTES = 4096
_LARGE_WORKSPACE_BYTES = 15 * _PAGE_BYTES


def start_workers(size: int) -> None:
    """Make this thread's pool, which can never grow. `size` counts the caller."""
    set_thread_limit(size)
    with POOLS_LOCK:
        # The first worker of the process reads the variable, and no other code should see it.
        is_users = _SPIN_VARIABLE in os.environ
        if not is_users:
            os.putenv(_SPIN_VARIABLE, str(_SPIN_COUNT))
        try:
            # Any C function that returns 0 serves as a task. Once it is done, the workers are up.
            _tvm.TVMBackendParallelLaunch(_libc.sched_yield, None, 0)
        finally:
            if not is_users:
                os.unsetenv(_SPIN_VARIABLE)


def share_cores(threads: int, cores: Sequence[int]) -> None:
    """Use `threads` of this thread's pool, and let each of them run on any of `cores`."""
    numbers = (ctypes.c_uint * len(cores))(*cores)
    start = ctypes.addressof(numbers)
    end = start + ctypes.sizeof(numbers)
    # A std::vector is these three addresses, and its caller owns it.
    _configure(_SHARE_ALL_CORES, threads, (ctypes.c_void_p * 3)(start, end, end))


def let_signals_through() -> None:
    """Give TVM the functions with which a loop asks Python for signals, as `import tvm` does."""
    for name in ("PyErr_CheckSignals", "PyGILState_Ensure", "PyGILState_Release"):
        _ffi.TVMFFIEnvRegisterCAPI(name.encode(), ctypes.pythonapi[name])


def forget_workers() -> None:
    """In a forked child, make the pool forget the workers that stayed in the parent.

    It would wait for them at the next kernel, and also at exit, to destroy their condition
    variables. The pool is a thread-local of TVM's with no symbol, so it is found by its fields.
    """
    block = ctypes.c_void_p()
    ctypes.CDLL("libdl.so.2").dlinfo(
        ctypes.c_void_p(_tvm._handle), _RTLD_DI_TLS_DATA, ctypes.byref(block)
    )
    start = block.value or 0
    for address in range(start, start + _THREAD_LOCAL_BYTES - _POOL_HEAD.size, 8):
        size, used, first, end = _POOL_HEAD.unpack(ctypes.string_at(address, _POOL_HEAD.size))
        if 1 <= used <= size and end - first == 8 * size:
            ctypes.memset(address + _WORKERS_OFFSET, 0, _WORKERS_BYTES)
            return


def in_each_worker(function: Callable[[], None]) -> None:
    """Call `function` in this thread and in each worker that its kernels would use."""

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def task() -> int:
        function()
        return 0

    _tvm.TVMBackendParallelLaunch(task, None, 0)


def free_unused_tensors() -> None:
    """Only a VM fills these pools, and none runs without the package."""
    if find := getattr(sys.modules.get("tvm"), "get_global_func", None):
        with POOLS_LOCK:
            find("vm.builtin.memory_manager.clear")()


def free_unused_workspaces() -> None:
    """Free this thread's large temporary buffers, which TVM keeps until the thread ends.

    Its pool answers a request with the smallest block that fits, or else with a new one. So take
    blocks until one is new, and give each to `free` in place of the pool.
    """
    size = ctypes.c_uint64(_LARGE_WORKSPACE_BYTES)
    while True:
        block = ctypes.c_void_p(_tvm.TVMBackendAllocWorkspace(_CPU, 0, size, 0, 8))
        pages = _libc.malloc_usable_size(block) // _PAGE_BYTES
        _libc.free(block)
        if pages * _PAGE_BYTES == _LARGE_WORKSPACE_BYTES:
            return
