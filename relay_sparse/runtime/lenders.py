"""Long-lived threads that lend their workers to short-lived ones.

TVM starts a pool of workers for each thread that calls a kernel. A server that makes a thread per
request would pay for that at every request.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_SECONDS = 10
# The inboxes of the lenders that wait for a call.
_idle: list[SimpleQueue] = []
os.register_at_fork(after_in_child=_idle.clear)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` on a lender.

    A ThreadPoolExecutor would refuse the calls of threads that outlive the main one.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="relay-sparse", daemon=True).start()
    replies: SimpleQueue = SimpleQueue()
    inbox.put([function, arguments, replies])
    result, error = replies.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # Its traceback holds this frame.


def _serve(inbox: SimpleQueue) -> None:
    while True:
        try:
            _answer(inbox, inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # A caller has just taken it.
                continue
            return


def _answer(inbox: SimpleQueue, request: list[Any]) -> None:
    replies = request.pop()
    outcomes: list[tuple[Any, BaseException | None]] = []
    try:
        outcomes.append((request[0](*request[1]), None))
    except BaseException as error:
        outcomes.append((None, error))
    request.clear()  # The caller may drop its model as soon as it has the answer.
    _idle.append(inbox)
    replies.put(outcomes.pop())
