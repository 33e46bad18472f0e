import os
import signal
import time

import pytest

from relay_sparse.tools import isolation


def test_a_crash_and_a_hang_become_errors():
    with pytest.raises(isolation.CrashError, match=r"crashed \(Killed\)"):
        isolation.call(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(isolation.CrashError, match=r"no result after 0\.1 s"):
        isolation.call(time.sleep, 600, timeout=0.1)


def test_the_result_comes_from_another_process():
    assert isolation.call(os.getppid) == os.getpid()
