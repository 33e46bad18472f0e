"""How many threads run a model's kernels.

TVM keeps one pool per calling thread. Left alone, it takes half of the cores and pins itself and
the caller to the first of them, so that two models on two threads fight over the same cores.
"""

import contextlib
import functools
import math
import os
import resource
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from . import cgroups, lenders, native_pools

_TIME_SLICE = 2e-3  # seconds; a shorter run has not waited for another program
_MIN_SWITCHES = 8
_SLICES_PER_SWITCH = 4
_RETRY_RUNS, _MAX_RETRY_SECONDS = 50, 10
# A thread that makes more runs than this is taken to be long-lived, and gets workers of its own.
_BORROWED_RUNS = 4


class _Pool(threading.local):
    """What we know of the calling thread's pool."""

    requested = 0  # The threads that kernels now use; 0 leaves that to TVM.
    configured = 0  # The threads that the pool is set to, which a request for 1 does not change.
    is_started = False
    needs_restart = False
    is_freeing = False
    is_forking = False
    borrowed_runs = 0


pool = _Pool()


def resolve_threads(threads: int | None) -> int:
    """`threads` if given, then TVM_NUM_THREADS, then every core that this process may use."""
    if threads is not None:
        if isinstance(threads, bool) or not isinstance(threads, int) or threads < 1:
            raise ValueError(f"threads must be a positive integer, got {threads!r}")
        return threads
    if setting := os.environ.get("TVM_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"TVM_NUM_THREADS must be a positive integer, got {setting!r}")
        return int(setting)
    return math.ceil(min(len(os.sched_getaffinity(0)), _quota(int(perf_counter()))))


@functools.lru_cache(maxsize=1)
def _quota(_second: int) -> float:
    """Read at most once a second, since that takes longer than to make a small sparse array."""
    return cgroups.quota_in_cores()


def use_threads(threads: int) -> None:
    """Make kernels called from this Python thread use `threads` threads."""
    if threads > 1 and threads != pool.configured:
        cores = sorted(os.sched_getaffinity(0))
        try:
            if not pool.is_started:
                pool.is_started = True
                native_pools.start_workers(max(threads, len(cores)))
            elif pool.needs_restart:
                native_pools.restart_workers()
                pool.needs_restart = False
        finally:  # Both have pinned the caller.
            native_pools.share_cores(threads, cores)
        pool.configured = threads
    native_pools.set_thread_limit(threads)
    pool.requested = threads


def on_one_thread() -> contextlib.AbstractContextManager[None]:
    """Run kernels in the caller, and leave its pool as it was, or not started."""
    return _limited_to(1)


@contextlib.contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    requested, limit = pool.requested, native_pools.thread_limit()
    native_pools.set_thread_limit(threads)
    pool.requested = threads
    try:
        yield
    finally:
        native_pools.set_thread_limit(limit)
        pool.requested = requested


def free_unused_memory() -> None:
    """Empty TVM's pools of tensors, and those of temporary buffers that this thread filled."""
    native_pools.free_unused_tensors()
    # A garbage collection may interrupt the lines below. And a forked child drops what other
    # threads owned before it learns that the workers are gone.
    if pool.is_freeing or pool.is_forking:
        return
    pool.is_freeing = True
    try:
        with _limited_to(pool.configured or 1):
            native_pools.in_each_worker(native_pools.free_unused_workspaces)
    finally:
        pool.is_freeing = False


class Backoff:
    """Runs kernels on `most` threads, or on fewer while other programs compete for the cores.

    TVM's threads yield as they wait. On a busy core each kernel then costs a whole time slice.
    """

    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._retry_at = 0.0
        self._read_at, self._switches = perf_counter(), _preemptions()

    def run(self, kernels: Callable[..., Any], *arguments: Any) -> Any:
        threads = self.threads
        if pool.requested != threads:
            if threads > 1 and _should_borrow():
                return lenders.call(self._run_as_lender, kernels, arguments)
            use_threads(threads)
        started = perf_counter()
        result = kernels(*arguments)
        now = perf_counter()
        if threads < self._most or now - started > _TIME_SLICE:
            self.after_run(started, now)
        return result

    def _run_as_lender(self, kernels: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        pool.borrowed_runs = _BORROWED_RUNS
        return self.run(kernels, *arguments)

    def after_run(self, started: float, now: float) -> None:
        if self.threads < self._most and now > self._retry_at:
            self.threads = self._most
        elif self.threads > 1 and now - started > _TIME_SLICE:
            total = _preemptions()
            switches, slices = total - self._switches, (now - self._read_at) / _TIME_SLICE
            self._read_at, self._switches = now, total
            if switches >= max(_MIN_SWITCHES, slices / _SLICES_PER_SWITCH):
                self.threads = max(self.threads // 2, 1)
                self._retry_at = now + min(_RETRY_RUNS * (now - started), _MAX_RETRY_SECONDS)


def _should_borrow() -> bool:
    if pool.is_started or threading.current_thread() is threading.main_thread():
        return False
    pool.borrowed_runs += 1
    return pool.borrowed_runs <= _BORROWED_RUNS


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _before_fork() -> None:
    pool.is_forking = True


def _after_fork_in_parent() -> None:
    pool.is_forking = False


def _after_fork_in_child() -> None:
    if pool.is_started:
        native_pools.forget_workers()
        pool.needs_restart, pool.configured = True, 0
        use_threads(1)
    pool.is_forking = False


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
