"""Whether an operator is being lowered by our pipeline, which will write its loops after fusion."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

scheduled_later = ContextVar("scheduled_later", default=False)


@contextlib.contextmanager
def scheduling_after_fusion() -> Iterator[None]:
    token = scheduled_later.set(True)
    try:
        yield
    finally:
        scheduled_later.reset(token)
