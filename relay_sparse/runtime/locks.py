"""The package's locks. A fork waits until no other thread holds one.

A child gets only the thread that forked. Work that another thread had begun would stay half done
there, with our lock and TVM's own mutexes held for ever.
"""

import contextlib
import os
import threading
import weakref

# A thread that needs several takes them in this order, with the executors' just before the last.
BUILD_LOCK = threading.RLock()  # TVM keeps one stack of open BlockBuilders for the whole process.
STDERR_LOCK = threading.RLock()
POOLS_LOCK = threading.RLock()

_executor_locks: "weakref.WeakKeyDictionary[threading.RLock, None]" = weakref.WeakKeyDictionary()
_held_over_fork: list[contextlib.ExitStack] = []


def new_executor_lock() -> "threading.RLock":
    lock = threading.RLock()
    with POOLS_LOCK:
        _executor_locks[lock] = None
    return lock


def _in_order() -> list["threading.RLock"]:
    with POOLS_LOCK:
        return [BUILD_LOCK, STDERR_LOCK, *_executor_locks, POOLS_LOCK]


def _take_all() -> None:
    while True:
        with contextlib.ExitStack() as held:
            locks = _in_order()
            for lock in locks:
                held.enter_context(lock)
            if locks == _in_order():  # Otherwise an executor was made while this thread waited.
                _held_over_fork.append(held.pop_all())
                return


def _release_all() -> None:
    if _held_over_fork:  # Ctrl-C may have ended the wait.
        _held_over_fork.pop().close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
