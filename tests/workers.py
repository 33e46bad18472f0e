"""Runs many trials in worker processes, so that a crash or a hang fails only its own trial."""

import faulthandler
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import SimpleQueue


def surviving(function, items, seconds, jobs=1):
    """Each item with `function(item)`, or with None if that ended its process."""
    idle = SimpleQueue()
    for _ in range(jobs):
        idle.put(_worker())

    def attempt(item):
        worker = idle.get()
        try:
            return item, worker.submit(_limited, function, item, seconds).result()
        except BrokenProcessPool:
            worker = _worker()
            return item, None
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(attempt, items)
    for _ in range(jobs):
        idle.get().shutdown()


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)


def _limited(function, item, seconds):
    # With no handler the signal ends the process, also while it is in native code.
    signal.alarm(seconds)
    try:
        return function(item)
    finally:
        signal.alarm(0)
