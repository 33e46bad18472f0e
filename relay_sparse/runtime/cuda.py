"""What building and loading CUDA libraries share."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import tvm

# `main` with plain launches in place of CUDA graphs, which an instrument cannot see into.
UNCAPTURED_FUNCTION = "relay_sparse_uncaptured"

# TVM always passes --use_fast_math to NVRTC, its default compiler; only nvcc can do without.
_PRECISE = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_ENVIRONMENT_LOCK = threading.RLock()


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
