"""Drops log lines that native libraries write to standard error and offer no switch for."""

import contextlib
import os
from collections.abc import Iterator

from .locks import STDERR_LOCK

# TVM's runtime logs one of these for every constant that it saves or loads.
CONSTANT_SCOPES = (b"Warning: Scope Saving:", b"Warning: Scope Loaded:")

_STDERR = 2


@contextlib.contextmanager
def without_lines(*markers: bytes) -> Iterator[None]:
    """Hold back standard error, then pass on each line that has none of `markers`."""
    with (
        STDERR_LOCK,
        open(os.memfd_create("stderr"), "r+b") as held,  # The disk may be full.
        open(os.dup(_STDERR), "wb") as original,
    ):
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
            held.seek(0)
            original.writelines(line for line in held if not any(m in line for m in markers))
