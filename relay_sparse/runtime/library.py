"""A compiled model as a library: making executors from it, and loading it from a file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidModelError
from . import elf
from .files import PathLike
from .host import missing_features, with_unrecorded_features
from .manifest import Manifest
from .native import NativeCode, load_code

if TYPE_CHECKING:
    from tvm.runtime import Device, Tensor

    from .executor import Executor, VmExecutor

CPU = 1  # Its DLPack device type.
_RPC_SESSION_MASK = 128  # A remote device's type is its session times this, plus the real type.
NO_GPU = (
    "this machine has no such GPU, or no driver for it; "
    'use the target "llvm", or compile here and run on a machine that has one'
)


class Library:
    """`lib["default"](device)` makes an executor, as Relay's factory module does.

    `runtime_module` is TVM's. A file with native entries is opened without it, and without TVM.
    """

    def __init__(
        self,
        module: Any,
        manifest: Manifest,
        name: str = "default",
        native: NativeCode | None = None,
    ) -> None:
        self._native = native
        self.runtime_module = module
        self.manifest = manifest
        self.libmod_name = name
        self.bound_params: Mapping[str, Tensor] = {}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name != self.libmod_name:
            raise KeyError(f"the library's module is named {self.libmod_name!r}, not {name!r}")
        return self.instantiate

    @property
    def native(self) -> NativeCode | None:
        """The entries that run without the VM. Ask only once the CPU has been checked."""
        return self._native

    def instantiate(self, device: "Device | None" = None, threads: int | None = None) -> "Executor":
        """A new executor. `threads` overrides the number given at build time."""
        from .native_executor import NativeExecutor

        device = self.usable(device)
        if self.native:
            return NativeExecutor(self, self.native, device, threads)
        return self.instantiate_vm(device, threads)

    def instantiate_vm(
        self, device: "Device | None" = None, threads: int | None = None
    ) -> "VmExecutor":
        """An executor that calls the kernels one by one, so that each can be watched."""
        from .executor import RemoteExecutor, VmExecutor

        kind = RemoteExecutor if self._is_remote else VmExecutor
        return kind(self, self.manifest, self.usable(device), threads)

    @property
    def _is_remote(self) -> bool:
        return self.runtime_module is not None and self.runtime_module.kind == "rpc"

    def usable(self, device: "Device | None") -> "Device":
        """`device`, or the default one, if the library can run there."""
        import tvm

        manifest = self.manifest
        device = tvm.device(manifest.device_type) if device is None else device
        session, device_type = divmod(device.dlpack_device_type(), _RPC_SESSION_MASK)
        if device_type != manifest.device_type:
            raise ValueError(
                f"the model was built for {manifest.target}, so it runs on "
                f"{tvm.device(manifest.device_type)}, not on {tvm.device(device_type)}"
            )
        if self._is_remote != bool(session):
            raise ValueError("a remote library needs a device of its RPC session, and vice versa")
        require_device(device)
        if not session:
            require_cpu(manifest.architecture, manifest.cpu_features)
        return device


def require_device(device: "Device") -> None:
    if device.dlpack_device_type() % _RPC_SESSION_MASK != CPU and not device.exist:
        raise ValueError(f"cannot run on {device}: {NO_GPU}")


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
        from .vm_files import as_library

        if elf.is_elf(path):
            with path.open("rb") as file:
                elf.require_intact(file, path)
        remote.upload(str(path))
        module = remote.load_module(path.name)
        return as_library(module, path)
    with path.open("rb") as file:
        has_checksum = elf.require_intact(file, path)
        elf.require_architecture(elf.architecture(file))
    library = open_library(path)
    if not has_checksum:
        features = with_unrecorded_features(library.manifest.cpu_features)
        library.manifest = replace(library.manifest, cpu_features=features)
    if check_cpu:
        require_cpu(library.manifest.architecture, library.manifest.cpu_features)
    return library


def open_library(path: Path) -> Library:
    """A file that `elf.require_intact` has passed."""
    if code := load_code(path):
        return Library(None, code.manifest, native=code)
    from .vm_files import as_library, open_checked_file

    return as_library(open_checked_file(path), path)
