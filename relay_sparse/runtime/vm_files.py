"""Opening a library as a TVM module: one of format 1, one for a GPU, or one on a remote board."""

from pathlib import Path

import tvm_ffi
from tvm.runtime import Module
from tvm.runtime.vm import VirtualMachine

from ..errors import InvalidModelError
from .cuda import load_cuda_runtime, precise_math
from .library import CPU, NO_GPU, Library
from .locks import POOLS_LOCK
from .manifest import (
    FORMAT_FUNCTION,
    MANIFEST_FUNCTION,
    WEIGHTS_FUNCTION,
    Manifest,
    check_format,
)
from .native import BuiltCode, under_a_new_name
from .noise import CONSTANT_SCOPES, without_lines


def open_checked_file(path: Path) -> Module:
    """Hand a file that `elf.require_intact` has passed to the system's loader."""
    load_cuda_runtime()

    def load(link: Path) -> Module:
        try:
            with precise_math():  # A library built with no GPU compiles its CUDA source now.
                return tvm_ffi.load_module(link, keep_module_alive=False)
        except RuntimeError as error:
            if "load_from_bytes.cuda" in str(error):
                raise InvalidModelError(f"{path} is built for CUDA, and {NO_GPU}") from error
            reason = str(error).replace(str(link), path.name)
            raise InvalidModelError(f"cannot load {path} on this machine: {reason}") from error

    with without_lines(*CONSTANT_SCOPES):
        return under_a_new_name(path, load)


def as_library(module: Module, path: Path) -> Library:
    """A loaded module, with the manifest that it carries."""
    # Both functions are VM bytecode, so they are safe to call before the CPU has been checked.
    try:
        vm = _on_cpu(module)
        read_format, read_manifest = vm[FORMAT_FUNCTION], vm[MANIFEST_FUNCTION]
    except AttributeError as error:
        raise InvalidModelError(f"{path} was not exported by relay-sparse") from error
    check_format(read_format())
    return Library(module, Manifest.from_json(read_manifest()))


def built_code(module: Module) -> BuiltCode | None:
    """The native entries of a module that was built here for this CPU, if it has them."""
    vm = _on_cpu(module)
    has_them = vm.implements_function(WEIGHTS_FUNCTION)
    return BuiltCode(module, vm[WEIGHTS_FUNCTION]()) if has_them else None


def _on_cpu(module: Module) -> Module:
    vm = module["vm_load_executable"]()
    with POOLS_LOCK:
        vm["vm_initialization"](CPU, 0, VirtualMachine.POOLED_ALLOCATOR)
    return vm
