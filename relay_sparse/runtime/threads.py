"""How many threads run a model's kernels.

TVM keeps one pool per calling thread. Left alone, it takes half of the cores and pins itself and
the caller to the first of them, so that two models on two threads fight over the same cores.
"""

import itertools
import math
import os
import threading
from pathlib import Path

import tvm

_SHARE_ALL_CORES = -3  # ThreadGroup::kSpecifyThreadShareAllCore
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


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


def _forget_workers() -> None:
    # A forked child inherits the pool without its workers, and would wait for them for ever.
    pool.orphaned = pool.orphaned or pool.requested > 0
    pool.requested = 0


os.register_at_fork(after_in_child=_forget_workers)
