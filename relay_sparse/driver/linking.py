"""Writes a compiled module to a file: atomically, with a checksum, and surviving a full disk.

LLVM ends the process if it cannot write an object file. So it writes them to memory, and Python
copies them to the disk for the linker.
"""

import contextlib
import errno
import functools
import os
import resource
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tvm.runtime import Module
from tvm.support import cc, tar

from ..runtime import elf
from ..runtime.files import PathLike, replacing
from ..runtime.noise import CONSTANT_SCOPES, without_lines


def write_library(
    module: Module,
    path: PathLike,
    fcompile: Callable[..., Any] | None = None,
    addons: Sequence[str] | None = None,
    workspace_dir: PathLike | None = None,
    **options: Any,
) -> None:
    """The options are those of TVM's `export_library`. Any failure to write is an OSError."""
    linker = fcompile or (tar.tar if Path(path).suffix == ".tar" else cc.create_shared)

    def export(destination: Path, link: Callable[..., None]) -> None:
        with _folder_in_memory(module, getattr(linker, "object_format", "o")) as folder:
            # TVM reads attributes of the linker, such as its object format.
            module.export_library(
                str(destination),
                fcompile=functools.update_wrapper(link, linker),
                workspace_dir=folder,
                **options,
            )

    def link_from_disk(destination: str, objects: list[str], **link_options: Any) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(workspace_dir or temporary)
            for each in map(Path, objects):
                if each.stem == "devc":
                    elf.align_weights(each)
            copies = [str(shutil.copyfile(each, folder / Path(each).name)) for each in objects]
            try:
                linker(destination, [*(addons or ()), *copies], **link_options)
            except RuntimeError as error:
                reason = " ".join(dict.fromkeys(str(error).splitlines()))
                tool = link_options.get("cc") or "the toolchain"
                raise OSError(f"{tool} could not link the library: {reason}") from error

    with replacing(path) as scratch:
        # A limit on file sizes holds in memory too, and only writing an object tells its size.
        is_limited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
        if is_limited and not _survives(lambda: export(scratch, lambda *_, **__: None)):
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(path))
        with without_lines(*CONSTANT_SCOPES):
            export(scratch, link_from_disk)
        if elf.is_elf(scratch):
            elf.add_checksum(scratch)


@contextlib.contextmanager
def _folder_in_memory(module: Module, suffix: str) -> Iterator[str]:
    """A folder in which each name that TVM gives an object file is a link to a file in memory."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name in ["devc", *(f"lib{number}" for number in range(_count_modules(module)))]:
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            Path(folder, f"{name}.{suffix}").symlink_to(f"/proc/self/fd/{descriptor}")
        yield folder


def _count_modules(module: Module) -> int:
    return 1 + sum(map(_count_modules, module.imports))


def _survives(function: Callable[[], None]) -> bool:
    """Whether a forked child that calls `function` is still alive afterwards."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            function()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0
