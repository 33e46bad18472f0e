"""Exported libraries kept on disk, so that a model is compiled once.

An entry appears by an atomic rename and is never changed, so processes share the folder without
locks. At worst two of them build the same entry.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import platformdirs

from ..errors import InvalidModelError
from ..runtime import elf, tvm_libraries
from ..runtime.files import STAGING_PREFIX, PathLike, replacing

Loaded = TypeVar("Loaded")

_DEFAULT_MEGABYTES = 2048
_ENTRY_PATTERN = "[0-9a-f]" * 64 + ".so"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def directory() -> Path:
    chosen = os.environ.get("RELAY_SPARSE_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("relay-sparse")


def size_limit() -> int:
    """In bytes. Zero turns the cache off."""
    setting = os.environ.get("RELAY_SPARSE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise ValueError(f"RELAY_SPARSE_CACHE_MB must be a whole number, got {setting!r}")
    return int(setting) << 20


def entry_for(model: bytes, options: dict[str, Any]) -> Path | None:
    """Where the library for this model, these options and the installed code belongs, if any."""
    if not size_limit():
        return None
    description = {
        "model": hashlib.sha256(model).hexdigest(),
        "options": options,
        "versions": [*_tvm_versions(), np.__version__],
        "source": _source_digest(),
        "cuda": {name: value for name, value in os.environ.items() if name.startswith("TVM_CUDA_")},
    }
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    return directory() / f"{digest.hexdigest()}.so"


def load_or_build(
    entry: Path | None,
    load: Callable[[Path], Loaded],
    build: Callable[[], tuple[Loaded, Any]],
    on_link: Callable[[], None] = lambda: None,
) -> Loaded:
    """`load(entry)`. If that is absent or damaged, `build` gives its like and a module to store."""
    if entry is not None and (cached := _load(entry, load)) is not None:
        return cached
    built, module = build()
    if entry is None:
        return built
    on_link()
    if store_entry(entry, module):
        # The file's code is ready to run, where the built module has still to be compiled.
        cached = _load(entry, load)
        trim_cache()
    return built if cached is None else cached


def copy_entry(entry: Path, destination: PathLike) -> bool:
    """Returns whether there was an entry to copy."""
    if (source := _open(entry)) is None:
        return False
    with source, replacing(destination) as scratch, scratch.open("wb") as file:
        source.seek(0)
        shutil.copyfileobj(source, file)
    return True


def store_entry(entry: Path, module: Any) -> bool:
    """Write `entry`. A failure is only a warning."""
    from tvm.support import cc

    from .linking import write_library

    try:
        if cc.get_cc() is None:
            raise FileNotFoundError("there is no C compiler to link it")
        # Entries are native code, so nobody else may write them.
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_library(module, entry)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"the build was not cached: {error}", stacklevel=4)
        return False
    return True


def _load(entry: Path, load: Callable[[Path], Loaded]) -> Loaded | None:
    if (file := _open(entry)) is not None:
        with (
            file,
            contextlib.suppress(OSError, InvalidModelError),
        ):  # Just evicted, perhaps.
            return load(entry)
    return None


def _open(entry: Path) -> BinaryIO | None:
    """None if the entry is absent or damaged."""
    with contextlib.suppress(OSError, InvalidModelError), contextlib.ExitStack() as closing:
        file = closing.enter_context(entry.open("rb"))
        elf.require_intact(file, entry, needs_checksum=True)
        mark_used(entry)
        closing.pop_all()
        return file
    return None


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)


def trim_cache() -> None:
    """Delete the least recently used entries beyond the limit, and what killed builds left."""
    entries = []
    for path in directory().glob(_ENTRY_PATTERN):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    room = size_limit()
    for _, size, path in sorted(entries, reverse=True):
        if size <= room:
            room -= size
        else:
            path.unlink(missing_ok=True)
    for folder in directory().glob(f"{STAGING_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _tvm_versions() -> list[object]:
    """From the files, since importing TVM or `importlib.metadata` would take longer than a load."""
    libraries = tvm_libraries.FFI, tvm_libraries.RUNTIME
    records = {x.name for path in libraries for x in path.parents[2].glob("apache_tvm*.dist-info")}
    return [*sorted(records), *(path.stat().st_size for path in libraries)]


@functools.cache
def _source_digest() -> str:
    """Covers the version number, and also edits to a checkout."""
    package = str(Path(__file__).parent.parent)
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(package, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for path in (f"{folder}/{name}" for name in sorted(files) if name.endswith(".py")):
            with open(path, "rb", buffering=0) as file:
                digest.update(f"{path.removeprefix(package)}\0".encode() + file.read())
    return digest.hexdigest()
