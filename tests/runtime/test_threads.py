import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import relay_sparse as relay
from relay_sparse.runtime import threads
from relay_sparse.runtime.model import CompiledModel
from tests.runtime import samples

ONES = np.ones((512, 1024), "float32")


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_each_model_runs_on_its_own_number_and_the_caller_is_not_pinned():
    cores = os.sched_getaffinity(0)

    def run_in_turn():
        used = []
        for count in (2, 1, 2):
            assert (CompiledModel(samples.large(), threads=count)(ONES)[0] == 2).all()
            assert os.sched_getaffinity(0) == cores
            used.append(tvm.runtime.num_threads())
        return used

    assert on_a_new_thread(run_in_turn) == [2, 1, 2]


def test_the_build_sets_the_default_number(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    assert CompiledModel(samples.large(threads=1)).threads == 1
    assert CompiledModel(samples.large()).threads == 2


@pytest.mark.parametrize(("quota", "limit"), [("max 100000", 6), ("150000 100000", 2)])
def test_the_default_is_the_cores_that_a_container_may_use(monkeypatch, tmp_path, quota, limit):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(threads, "_CGROUP_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    assert threads.resolve_threads(None) == limit


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_wrong_number_is_refused(count):
    with pytest.raises(ValueError, match="positive integer"):
        relay.build(samples.scale_function(), threads=count)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_a_model_that_its_parent_ran():
    model = CompiledModel(samples.large(), threads=2)
    model(ONES)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int(model(ONES * 3)[0].min())), daemon=True
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 6


def test_threads_back_off_while_they_are_preempted(monkeypatch):
    preemptions = [0]
    monkeypatch.setattr(threads, "_preemptions", lambda: preemptions[0])
    monkeypatch.setattr(threads.time, "perf_counter", lambda: 0.0)
    backoff, seen = threads.Backoff(4), []
    for now, switches in [(0.1, 1), (0.2, 60), (0.3, 60), (0.4, 60), (20.0, 0), (20.1, 2)]:
        preemptions[0] += switches
        backoff.after_run(now - 0.1, now)
        seen.append(backoff.threads)
    assert seen == [4, 2, 1, 1, 4, 4]
