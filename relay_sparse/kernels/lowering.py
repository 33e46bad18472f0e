"""What an operator may know of the build that is lowering it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from tvm.target import Target

# True in our pipeline, which schedules kernels after fusion; false under plain `tvm.compile`.
scheduled_later = ContextVar("scheduled_later", default=False)


@contextlib.contextmanager
def scheduling_after_fusion() -> Iterator[None]:
    token = scheduled_later.set(True)
    try:
        yield
    finally:
        scheduled_later.reset(token)


def is_gpu(target: Target | None) -> bool:
    return target is not None and "gpu" in target.keys


def on_gpu() -> bool:
    """Whether the build in progress is for a GPU."""
    return is_gpu(Target.current(allow_none=True))
