"""A library's C interface, as Python sees it. This needs NumPy, and not the `tvm` package."""

import ctypes
import functools
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from . import native_pools
from .locks import new_executor_lock
from .manifest import NATIVE_PREFIX, Manifest, check_format
from .threads import Backoff, free_unused_memory

# What an error's code stands for.
ERRORS: dict[int, type[Exception]] = {1: IndexError, 2: ValueError, 3: MemoryError}
INTERRUPTED, OTHER_ERROR = 4, 5
MESSAGE_BYTES = 504

_libdl = ctypes.CDLL("libdl.so.2")
_libdl.dlopen.restype = ctypes.c_void_p
_LOWEST_ADDRESS = 64


class _Error(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int64), ("message", ctypes.c_char * MESSAGE_BYTES))

    def raise_it(self) -> NoReturn:
        raise ERRORS.get(self.code, RuntimeError)(self.message.decode(errors="replace"))


class _Memory(ctypes.c_char * (sys.maxsize >> 1)):  # type: ignore[misc]
    """All addresses. An array that views it keeps its `owner` alive."""

    owner: object


class NativeCode:
    """The C functions of a library that is in memory. They take only addresses and integers."""

    def __init__(self) -> None:
        answer = (ctypes.c_int64 * 3)()
        self.bind("describe", ctypes.addressof(answer))()
        format, text, uses_threads = answer
        check_format(format)
        self.manifest = Manifest.from_json(ctypes.string_at(text).decode())
        self.uses_threads = bool(uses_threads)

    def bind(self, name: str, *arguments: int) -> Callable[[], int]:
        raise NotImplementedError

    def open(self, result: int, error: int) -> int:
        return self.bind("open", result, error)()


class LoadedCode(NativeCode):
    """From a file. Its weights stay there, mapped."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._close = functools.partial(_libdl.dlclose, ctypes.c_void_p(library._handle))
        super().__init__()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._close()

    def bind(self, name: str, *arguments: int) -> Callable[[], int]:
        function = self._library[NATIVE_PREFIX + name]
        return functools.partial(function, *(ctypes.c_void_p.from_param(x) for x in arguments))


class BuiltCode(NativeCode):
    """Of a TVM module that was never written to a file."""

    def __init__(self, module: Any, weights: Any) -> None:
        self._weights = weights
        # Looking one up takes a lock of TVM's, which a fork could leave held.
        self._functions = {
            name: module.get_function(NATIVE_PREFIX + name, query_imports=True)
            for name in ("describe", "open_with", "call", "reset", "close")
        }
        super().__init__()

    def bind(self, name: str, *arguments: int) -> Callable[[], int]:
        return functools.partial(self._functions[name], *arguments)

    def open(self, result: int, error: int) -> int:
        return self.bind("open_with", self._weights.data_ptr(), result, error)()


def under_a_new_name(path: Path, load: Callable[[Path], Any]) -> Any:
    """The system's loader answers a path that it has seen with the code that it loaded then, even
    if the file has since been replaced. Under a new name it looks at the file."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "model.so")
        link.symlink_to(path.resolve())
        return load(link)


def load_code(path: Path) -> LoadedCode | None:
    """None if the file, whose checksum is right, does not load or has only the VM's entry."""
    native_pools.let_signals_through()
    handle = under_a_new_name(path, lambda link: _libdl.dlopen(bytes(link), os.RTLD_LAZY))
    if not handle:
        return None
    library = ctypes.CDLL(str(path), handle=handle)
    if hasattr(library, NATIVE_PREFIX + "describe"):
        return LoadedCode(library)
    _libdl.dlclose(ctypes.c_void_p(handle))
    return None


class Instance:
    """A model's state and working memory, which all its signatures use. Hold `lock` to run."""

    def __init__(self, code: NativeCode) -> None:
        self.code = code
        self.lock = new_executor_lock()
        handle, error = ctypes.c_int64(), _Error()
        with self.lock:
            if code.open(ctypes.addressof(handle), ctypes.addressof(error)):
                error.raise_it()
        self.handle = handle.value
        # Unlike `__del__`, this keeps the code loaded when a cycle that holds both is collected.
        weakref.finalize(self, _close, code, self.handle).atexit = False

    def reset(self) -> None:
        with self.lock:
            self.code.bind("reset", self.handle)()


def _close(code: NativeCode, handle: int) -> None:
    code.bind("close", handle)()
    free_unused_memory()


class Call:
    """The arguments of one signature's runs. Point each input at its memory, then `run`."""

    def __init__(self, instance: Instance, manifest: Manifest, threads: int) -> None:
        self.instance = instance
        slots, code = manifest.inputs + manifest.weights, instance.code
        self._dtypes = [spec.numpy_dtype for spec in manifest.outputs]
        # A tensor is three words: the addresses of its data and of its shape, and its rank.
        self._inputs = (ctypes.c_int64 * (3 * len(slots)))()
        self._outputs = (ctypes.c_int64 * (3 * len(manifest.outputs)))()
        self._shapes = [(ctypes.c_int64 * len(spec.stored_shape or ()))() for spec in slots]
        for slot, shape in enumerate(self._shapes):
            self._inputs[3 * slot + 1 : 3 * slot + 3] = [ctypes.addressof(shape), len(shape)]
        self._extents: np.ndarray | None = None
        self._error = _Error()
        self._memory = _Memory.from_address(_LOWEST_ADDRESS)
        self._memory.owner = instance
        number = [entry.function for entry in code.manifest.entries].index(manifest.function)
        addresses = map(ctypes.addressof, (self._inputs, self._outputs, self._error))
        self._arguments = (ctypes.c_int64 * 5)(instance.handle, number, *addresses)
        self._invoke = code.bind("call", ctypes.addressof(self._arguments))
        if code.uses_threads:
            self._invoke = functools.partial(Backoff(threads).run, self._invoke)

    def point_input(self, slot: int, address: int, shape: Sequence[int]) -> None:
        self._inputs[3 * slot] = address
        self._shapes[slot][:] = list(shape)

    def run(self) -> None:
        try:
            if self._invoke():
                self._error.raise_it()
        except SystemError as error:
            # A signal's handler raised, and ctypes did not expect C code to leave an exception.
            raise error.__cause__ or error from None

    def outputs(self) -> list[np.ndarray]:
        """Views, which hold until the next run. One of fixed shape then shows the new values."""
        words, memory = self._outputs, self._memory
        extents, views = self._all_extents().tolist(), []
        for position, dtype in enumerate(self._dtypes):
            address, rank = words[3 * position], words[3 * position + 2]
            views.append(np.ndarray(extents[:rank], dtype, memory, address - _LOWEST_ADDRESS))
            del extents[:rank]
        return views

    def placement(self) -> bytes:
        """The same after two runs whose outputs have the same addresses and shapes."""
        return bytes(self._outputs) + self._all_extents().tobytes()

    def _all_extents(self) -> np.ndarray:
        """The library keeps the outputs' shapes in one place, one after another."""
        if self._extents is None:
            words = self._outputs
            start = words[1] - _LOWEST_ADDRESS if words else 0
            self._extents = np.ndarray(sum(words[2::3]), np.int64, self._memory, start)
        return self._extents
