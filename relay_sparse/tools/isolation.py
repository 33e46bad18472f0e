"""Calls a function in a fresh process, so that a crash or a hang there ends nothing here.

`multiprocessing` would either fork TVM's threads or import the caller's main script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class CrashError(RuntimeError):
    """The process ended without a result."""


def call(
    function: Callable[..., _Result], *arguments: Any, timeout: float | None = None
) -> _Result:
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(pickle.dumps((function, arguments)))
        try:
            process = subprocess.run(
                # -P keeps the working folder, which may be anybody's, off the import path.
                [sys.executable, "-P", "-m", __name__, request, reply],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise CrashError(f"no result after {timeout:g} s") from None
        if reply.exists():
            return pickle.loads(reply.read_bytes())
    code = process.returncode
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    raise CrashError(": ".join([f"the process crashed ({cause})", *last_words]))


def _serve(request: str, reply: str) -> None:
    function, arguments = pickle.loads(Path(request).read_bytes())
    result = pickle.dumps(function(*arguments))
    Path(reply).write_bytes(result)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
