"""A compiled model as a library: making executors from it, and loading it from a file."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.runtime import Device, Module, Tensor
from tvm.runtime.vm import VirtualMachine

from ..errors import InvalidModelError
from . import elf
from .cuda import load_cuda_runtime, precise_math
from .executor import CPU, Executor, RemoteExecutor
from .files import PathLike
from .host import missing_features, with_unrecorded_features
from .locks import POOLS_LOCK
from .manifest import FORMAT_FUNCTION, MANIFEST_FUNCTION, Manifest, check_format
from .noise import CONSTANT_SCOPES, without_lines

_RPC_SESSION_MASK = 128  # A remote device's type is its session times this, plus the real type.
_NO_GPU = (
    "this machine has no such GPU, or no driver for it; "
    'use the target "llvm", or compile here and run on a machine that has one'
)


class Library:
    """`lib["default"](device)` makes an executor, as Relay's factory module does."""

    def __init__(self, module: Module, manifest: Manifest, name: str = "default") -> None:
        self.runtime_module = module
        self.manifest = manifest
        self.libmod_name = name
        self.bound_params: Mapping[str, Tensor] = {}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name != self.libmod_name:
            raise KeyError(f"the library's module is named {self.libmod_name!r}, not {name!r}")
        return self.instantiate

    def instantiate(self, device: Device | None = None, threads: int | None = None) -> Executor:
        """A new executor. `threads` overrides the number given at build time."""
        manifest = self.manifest
        device = tvm.device(manifest.device_type) if device is None else device
        session, device_type = divmod(device.dlpack_device_type(), _RPC_SESSION_MASK)
        if device_type != manifest.device_type:
            raise ValueError(
                f"the model was built for {manifest.target}, so it runs on "
                f"{tvm.device(manifest.device_type)}, not on {tvm.device(device_type)}"
            )
        if (self.runtime_module.kind == "rpc") != bool(session):
            raise ValueError("a remote library needs a device of its RPC session, and vice versa")
        require_device(device)
        if not session:
            require_cpu(manifest.architecture, manifest.cpu_features)
        kind = RemoteExecutor if session else Executor
        return kind(self, device, threads)


def require_device(device: Device) -> None:
    if device.dlpack_device_type() % _RPC_SESSION_MASK != CPU and not device.exist:
        raise ValueError(f"cannot run on {device}: {_NO_GPU}")


def require_cpu(architecture: str, features: Collection[str]) -> None:
    """Refuse code that would stop this CPU with an illegal instruction."""
    elf.require_architecture(architecture)
    if missing := missing_features(features):
        raise InvalidModelError(
            f"the model is built for CPU features that this machine lacks: {', '.join(missing)}; "
            'build it here, or for an older CPU, as in "llvm -mcpu=x86-64-v2"'
        )


def load_module(path: PathLike, remote: Any = None, *, check_cpu: bool = True) -> Library:
    """Open a file that `export_library` wrote. With `remote`, an RPC session, open it there.

    Without `check_cpu`, a file for another CPU opens, so that its manifest can be read, but it
    still refuses to run. A library is native code: load only files that you trust.
    """
    path = Path(path)
    if remote is not None:
        if elf.is_elf(path):
            with path.open("rb") as file:
                elf.require_intact(file, path)
        remote.upload(str(path))
        module = remote.load_module(path.name)
        return as_library(module, path)
    with path.open("rb") as file:
        has_checksum = elf.require_intact(file, path)
        elf.require_architecture(elf.architecture(file))
    library = as_library(open_checked_file(path), path)
    if not has_checksum:
        features = with_unrecorded_features(library.manifest.cpu_features)
        library.manifest = replace(library.manifest, cpu_features=features)
    if check_cpu:
        require_cpu(library.manifest.architecture, library.manifest.cpu_features)
    return library


def open_checked_file(path: Path) -> Module:
    """Hand a file that `elf.require_intact` has passed to the system's loader."""
    load_cuda_runtime()
    # The loader answers a path that it has seen with the code that it loaded then, even if the
    # file has since been replaced. Under a new name it looks at the file.
    with tempfile.TemporaryDirectory() as folder, without_lines(*CONSTANT_SCOPES):
        link = Path(folder, "model.so")
        link.symlink_to(path.resolve())
        try:
            with precise_math():  # A library built with no GPU compiles its CUDA source now.
                return tvm_ffi.load_module(link, keep_module_alive=False)
        except RuntimeError as error:
            if "load_from_bytes.cuda" in str(error):
                raise InvalidModelError(f"{path} is built for CUDA, and {_NO_GPU}") from error
            reason = str(error).replace(str(link), path.name)
            raise InvalidModelError(f"cannot load {path} on this machine: {reason}") from error


def as_library(module: Module, path: Path) -> Library:
    """A loaded module, with the manifest that it carries."""
    # Both functions are VM bytecode, so they are safe to call before the CPU has been checked.
    try:
        vm = module["vm_load_executable"]()
        read_format, read_manifest = vm[FORMAT_FUNCTION], vm[MANIFEST_FUNCTION]
    except AttributeError as error:
        raise InvalidModelError(f"{path} was not exported by relay-sparse") from error
    with POOLS_LOCK:
        vm["vm_initialization"](CPU, 0, VirtualMachine.POOLED_ALLOCATOR)
    check_format(read_format())
    return Library(module, Manifest.from_json(read_manifest()))
