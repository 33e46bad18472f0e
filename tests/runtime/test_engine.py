import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from relay_sparse.engine import DependencyEngine
from tests.runtime import samples

PATIENCE = 60  # Only a broken engine waits this long.
both_modes = pytest.mark.parametrize("serial", [False, True])


def fail():
    raise KeyError("planted")


@both_modes
def test_compiled_kernels(serial):
    a, b = (relay.var(name, shape=(500, 200)) for name in "ab")
    add = samples.module(relay.build(relay.Function([a, b], relay.add(a, b))))
    total = samples.module(relay.build(relay.Function([a], relay.max(a, axis=0))))
    left, right = np.random.default_rng(0).random((2, 500, 200), "float32")
    result = tvm.runtime.empty((500, 200))
    add.set_output_zero_copy(0, result)

    with DependencyEngine(serial=serial) as engine:
        the_sum, the_maximum = engine.new_variable("sum"), engine.new_variable("maximum")
        engine.push(lambda: add.run(a=left, b=right), [], [the_sum])
        engine.push(lambda: total.run(a=result), [the_sum], [the_maximum])
        engine.wait_for(the_maximum)
        np.testing.assert_array_equal(total.get_output(0).numpy(), (left + right).max(0))


subsets = st.lists(st.integers(0, 4), max_size=3)


@both_modes
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(subsets, subsets, st.integers(0, 9)), max_size=30))
def test_random_graphs_end_as_push_order_does(serial, tasks):
    def perform(cells, number, reads, writes, luck):
        seen = [cells[cell] for cell in reads]
        threading.Event().wait(luck * 1e-5)  # Lets a wrongly scheduled task overtake.
        if luck == 0:
            raise KeyError(number)
        for cell in writes:
            cells[cell] = hash((number, cells[cell], *seen))
        return seen

    expected, outcomes, spoiled = [0] * 5, [], set()
    for number, (reads, writes, luck) in enumerate(tasks):
        if spoiled & {*reads, *writes} or luck == 0:
            outcomes.append("cancelled" if spoiled & {*reads, *writes} else "failed")
            spoiled.update(writes)
        else:
            outcomes.append(perform(expected, number, reads, writes, luck))

    cells, engine = [0] * 5, DependencyEngine(4, serial=serial)
    variables = [engine.new_variable(str(cell)) for cell in range(5)]
    futures = [
        engine.push(
            lambda number=number, task=task: perform(cells, number, *task),
            [variables[cell] for cell in task[0]],
            [variables[cell] for cell in task[1]],
        )
        for number, task in enumerate(tasks)
    ]
    if "failed" in outcomes:
        with pytest.raises(KeyError, match=f"^{outcomes.index('failed')}$"):
            engine.close()
    else:
        engine.close()
    assert cells == expected
    assert outcomes == [
        "cancelled" if future.cancelled() else "failed" if future.exception() else future.result()
        for future in futures
    ]


def test_readers_run_together():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    with DependencyEngine(3) as engine:
        shared = engine.new_variable("shared")
        futures = [engine.push(meeting.wait, [shared], []) for _ in range(3)]
    assert sorted(future.result() for future in futures) == [0, 1, 2]


def test_wait_for_ignores_other_variables():
    gate = threading.Event()
    with DependencyEngine(2) as engine:
        slow, quick = engine.new_variable("slow"), engine.new_variable("quick")
        blocked = engine.push(lambda: gate.wait(PATIENCE), [], [slow])
        finished = engine.push(lambda: 1, [], [quick])
        engine.wait_for(quick)
        assert (finished.done(), blocked.done()) == (True, False)
        gate.set()


@both_modes
def test_a_failure_travels_down_a_long_chain_until_wait_all_reports_it(serial):
    with DependencyEngine(serial=serial) as engine:
        first, last = engine.new_variable("first"), engine.new_variable("last")
        engine.push(fail, [], [first])
        futures = [engine.push(lambda: 1, [first], [last]) for _ in range(3000)]
        for wait in (lambda: engine.wait_for(last), engine.wait_all):
            with pytest.raises(KeyError, match="planted"):
                wait()
        assert all(future.cancelled() for future in futures)
        afterwards = engine.push(lambda: 2, [first], [last])
    assert afterwards.result() == 2


def test_naive_executor_runs_one_task_per_call():
    log, engine = [], DependencyEngine(serial=True)
    shared = engine.new_variable("shared")
    engine.push(lambda: log.append("write"), [], [shared])
    engine.push(lambda: log.append("read"), [shared], [])
    engine.push(lambda: log.append("free"), [], [])
    assert log == []
    assert [(engine.naive_executor(), len(log)) for _ in range(4)] == [
        (True, 1),
        (True, 2),
        (True, 3),
        (False, 3),
    ]
    assert log == ["write", "read", "free"]


def test_cancelling_a_future_cancels_what_needs_it():
    engine = DependencyEngine(serial=True)
    shared = engine.new_variable("shared")
    engine.push(fail, [], [shared]).cancel()
    reader = engine.push(fail, [shared], [])
    with pytest.raises(CancelledError):
        engine.wait_all()
    assert reader.cancelled()


@both_modes
def test_misuse_raises_and_does_not_hang(serial):
    engine = DependencyEngine(serial=serial)
    with pytest.raises(TypeError, match="this engine"):
        engine.push(print, [DependencyEngine(serial=True).new_variable("foreign")], [])
    engine.push(engine.wait_all, [], [])
    with pytest.raises(RuntimeError, match="cannot wait for its own engine"):
        engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        engine.push(print, [], [])
