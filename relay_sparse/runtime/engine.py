"""Runs functions in parallel where their reads and writes allow, with the result of push order."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False)
class _Task:
    order: int
    fn: Callable[[], Any] | None
    future: Future[Any] = field(default_factory=Future)
    blockers: int = 0
    # Later tasks that wait for this one, and whether each needs what this one writes.
    followers: dict["_Task", bool] = field(default_factory=dict)
    reads: frozenset["Variable"] = frozenset()
    # Its own exception, or that of a task whose result it needed.
    error: BaseException | None = None
    finished: bool = False


class Variable:
    """Stands for something that tasks read and write. The engine never touches the thing itself."""

    def __init__(self, name: str, engine: "DependencyEngine") -> None:
        self.name = name
        self._engine = engine
        self._writer: _Task | None = None
        # Those since the last writer, less the ones that have succeeded.
        self._readers: set[_Task] = set()

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"


class DependencyEngine:
    """Readers of a variable run together, and a writer runs alone.

    When a task fails, later tasks that use a variable that it writes are cancelled, and so on down
    the chain, until `wait_all` has reported the failure. With `serial=True` no thread is started:
    tasks run in the caller, during `naive_executor` or a wait.
    """

    def __init__(self, workers: int | None = None, *, serial: bool = False) -> None:
        self._pool = None if serial else ThreadPoolExecutor(workers, "relay-sparse-engine")
        self._changed = threading.Condition()
        self._order = itertools.count()
        self._unfinished = 0
        self._ready: list[tuple[int, _Task]] = []
        self._failed: list[_Task] = []
        self._running = threading.local()
        self._closed = False

    def new_variable(self, name: str = "") -> Variable:
        return Variable(name, self)

    def push(
        self, fn: Callable[[], Any], reads: Iterable[Variable] = (), writes: Iterable[Variable] = ()
    ) -> Future[Any]:
        """Schedule `fn()`. A variable that is in both lists counts as written."""
        if not callable(fn):
            raise TypeError(f"expected a function of no arguments, got {fn!r}")
        written = self._own(writes)
        read = self._own(reads) - written
        with self._changed:
            if self._closed:
                raise RuntimeError("the engine is closed")
            task = _Task(next(self._order), fn, reads=read)
            for variable in read | written:
                if variable._writer:
                    _follow(task, variable._writer, needs_result=True)
            for variable in read:
                variable._readers.add(task)
            for variable in written:
                for reader in variable._readers:
                    _follow(task, reader, needs_result=False)
                variable._writer, variable._readers = task, set()
            self._unfinished += 1
            if not task.blockers:
                self._release(task)
        return task.future

    def wait_for(self, variable: Variable) -> None:
        """Wait for the tasks pushed so far that use `variable`.

        Raises the error of its last writer, or of a reader since.
        """
        self._own([variable])
        with self._changed:
            tasks = [task for task in (variable._writer, *variable._readers) if task]
        self._wait(lambda: all(task.finished for task in tasks))
        if error := _first_error(tasks):
            raise error

    def wait_all(self) -> None:
        """Wait for every task, and raise the error of the earliest pushed that failed."""
        self._wait(lambda: not self._unfinished)
        with self._changed:
            failed, self._failed = self._failed, []
            error = _first_error(failed)
            for task in failed:
                task.error = None
        if error:
            raise error

    def naive_executor(self) -> bool:
        """In serial mode, run the earliest ready task. Returns whether there was one."""
        if self._pool:
            raise RuntimeError("naive_executor needs DependencyEngine(serial=True)")
        with self._changed:
            if not self._ready:
                return False
            _, task = heapq.heappop(self._ready)
        self._execute(task)
        return True

    def close(self) -> None:
        """Wait as `wait_all` does, then stop the threads."""
        try:
            self.wait_all()
        finally:
            self._stop()

    def __enter__(self) -> "DependencyEngine":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._stop()

    def _stop(self) -> None:
        """Cancel what has not started, and let the rest end."""
        with self._changed:
            self._closed = True
        self._wait(lambda: not self._unfinished)
        if self._pool:
            self._pool.shutdown()

    def _own(self, variables: Iterable[Variable]) -> frozenset[Variable]:
        listed = list(variables)
        for variable in listed:
            if not isinstance(variable, Variable) or variable._engine is not self:
                raise TypeError(f"{variable!r} did not come from this engine's new_variable")
        return frozenset(listed)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        if getattr(self._running, "task", None):
            raise RuntimeError("a task cannot wait for its own engine; declare a read instead")
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_done() or self._ready)
                if is_done():
                    return
            self.naive_executor()

    def _release(self, task: _Task) -> None:
        if self._pool:
            self._pool.submit(self._execute, task)
        else:
            heapq.heappush(self._ready, (task.order, task))
            self._changed.notify_all()

    def _execute(self, task: _Task) -> None:
        fn, task.fn = task.fn, None
        assert fn is not None
        if task.error or self._closed:
            task.future.cancel()
        self._running.task = task
        try:
            if task.future.set_running_or_notify_cancel():
                task.future.set_result(fn())
            else:
                task.error = task.error or CancelledError()
        except BaseException as error:
            task.error = error
            task.future.set_exception(error)
            if not self._pool and isinstance(error, KeyboardInterrupt):
                raise
        finally:
            self._running.task = None
            self._finish(task)

    def _finish(self, task: _Task) -> None:
        with self._changed:
            task.finished = True
            self._unfinished -= 1
            if task.error:
                self._failed.append(task)
            else:
                for variable in task.reads:
                    variable._readers.discard(task)
            followers, task.followers, task.reads = task.followers, {}, frozenset()
            for follower, needs_result in followers.items():
                if needs_result:
                    follower.error = follower.error or task.error
                follower.blockers -= 1
                if not follower.blockers:
                    self._release(follower)
            self._changed.notify_all()


def _follow(task: _Task, earlier: _Task, *, needs_result: bool) -> None:
    if not earlier.finished:
        task.blockers += task not in earlier.followers
        earlier.followers[task] = needs_result or earlier.followers.get(task, False)
    elif needs_result:
        task.error = task.error or earlier.error


def _first_error(tasks: list[_Task]) -> BaseException | None:
    errors = (task.error for task in sorted(tasks, key=lambda task: task.order))
    return next(filter(None, errors), None)
