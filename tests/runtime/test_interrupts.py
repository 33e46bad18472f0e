import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.driver.compile import BuildOptions, export


def count_to_the_input():
    b = ModelBuilder()
    test, step = b.subgraph(), b.subgraph()
    test.output(test.op("LESS", test.input([], "int64"), test.input([], "int64"), out="bool"))
    count, limit = step.input([], "int64"), step.input([], "int64")
    step.output(step.op("ADD", count, np.int64(1), fused_activation_function=0), limit)
    subgraphs = {"cond_subgraph_index": test.index, "body_subgraph_index": step.index}
    start = b.constant(np.int64(0))
    count, _ = b.op("WHILE", start, b.input([], "int64"), out=["int64"] * 2, **subgraphs)
    return b.build(count)


@contextlib.contextmanager
def ctrl_c_soon():
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_ctrl_c_stops_an_endless_loop_and_leaves_the_model_usable():
    model = relay.compile(count_to_the_input())
    assert model(3)[0] == 3
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
            model(1 << 60)
        assert model(100)[0] == 100


def test_a_process_exits_cleanly_while_a_daemon_thread_loops(tmp_path):
    export(count_to_the_input(), tmp_path / "loop.so", BuildOptions())
    code = """
import sys, threading, time
import relay_sparse as relay
threading.Thread(target=relay.compile(sys.argv[1], threads=1), args=[1 << 60], daemon=True).start()
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "loop.so"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c_stops_a_loop_in_a_process_that_never_imports_tvm(tmp_path):
    export(count_to_the_input(), tmp_path / "loop.so", BuildOptions())
    code = """
import signal, sys
import relay_sparse as relay
model = relay.compile(sys.argv[1])
signal.alarm(60)
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
try:
    model(1 << 60)
except KeyboardInterrupt:
    print(model(5)[0], "tvm" in sys.modules)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "loop.so"]) == b"5 False\n"
    )
