"""Writing a file so that readers see the old one or the whole new one."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]
STAGING_PREFIX = ".relay-sparse-"


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same file name, and move it over `path` on success."""
    destination = Path(path).resolve()
    if destination.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if destination.exists() and not destination.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        staging = tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=destination.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with staging as folder:
        scratch = Path(folder, Path(path).name)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(destination)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
