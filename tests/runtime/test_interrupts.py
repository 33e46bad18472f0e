import contextlib
import signal

import numpy as np
import pytest

import relay_sparse as relay
from models.builder import ModelBuilder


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
