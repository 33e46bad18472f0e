"""How many threads run a model's kernels.

TVM keeps one pool per calling thread. Left alone, it takes half of the cores and pins itself and
the caller to the first of them, so that two models on two threads fight over the same cores.
"""

import itertools
import math
import os
import resource
import threading
import time
from pathlib import Path

import tvm

_SHARE_ALL_CORES = -3  # ThreadGroup::kSpecifyThreadShareAllCore
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_TIME_SLICE = 2e-3  # seconds; a shorter run has not waited for another program
_MIN_SWITCHES = 8
_SLICES_PER_SWITCH = 4
_RETRY_RUNS, _MAX_RETRY_SECONDS = 50, 10


class _Pool(threading.local):
    requested = 0
    orphaned = False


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
    cores = len(os.sched_getaffinity(0))
    if _CGROUP_QUOTA.exists():
        quota, period = _CGROUP_QUOTA.read_text().split()
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def use_threads(threads: int) -> None:
    """Make kernels called from this Python thread use `threads` threads."""
    if pool.requested == threads:
        return
    # The pool gets one worker per listed core when it is made and never grows, so list them all.
    cores = sorted(os.sched_getaffinity(0))
    listed = itertools.islice(itertools.cycle(cores), max(threads, len(cores)))
    tvm.get_global_func("runtime.config_threadpool")(
        _SHARE_ALL_CORES, 1 if pool.orphaned else threads, [str(core) for core in listed]
    )
    pool.requested = threads


class Backoff:
    """How many of `most` threads to use, which is fewer while other programs compete for the cores.

    TVM's threads yield as they wait. On a busy core each kernel then costs a whole time slice.
    """

    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._retry_at = 0.0
        self._read_at, self._switches = time.perf_counter(), _preemptions()

    def after_run(self, started: float, now: float) -> None:
        if self.threads < self._most and now > self._retry_at:
            self.threads = self._most
        elif self.threads > 1 and now - started > _TIME_SLICE:
            total = _preemptions()
            switches, slices = total - self._switches, (now - self._read_at) / _TIME_SLICE
            self._read_at, self._switches = now, total
            if switches >= max(_MIN_SWITCHES, slices / _SLICES_PER_SWITCH):
                self.threads //= 2
                self._retry_at = now + min(_RETRY_RUNS * (now - started), _MAX_RETRY_SECONDS)


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _forget_workers() -> None:
    # A forked child inherits the pool without its workers, and would wait for them for ever.
    pool.orphaned = pool.orphaned or pool.requested > 0
    pool.requested = 0


os.register_at_fork(after_in_child=_forget_workers)
