import ctypes
import functools
import itertools
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relay_sparse as relay
from relay_sparse.driver import csr_arrays
from relay_sparse.runtime import cgroups, locks, noise, threads
from relay_sparse.runtime.model import CompiledModel
from tests.runtime import samples

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ONES = np.ones((512, 1024), "float32")


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def threads_of_a_parallel_loop():
    seen = set()

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def task():
        seen.add(threading.get_native_id())
        return 0

    ctypes.CDLL(None).TVMBackendParallelLaunch(task, None, 0)
    return seen


def test_each_model_runs_on_its_own_number_and_the_caller_is_not_pinned():
    cores = os.sched_getaffinity(0)

    def run_in_turn():
        used = []
        for count in (2, 1, 2):
            for _ in range(5):
                assert (CompiledModel(samples.large(), threads=count)(ONES)[0] == 2).all()
            assert os.sched_getaffinity(0) == cores
            used.append(len(threads_of_a_parallel_loop()))
        return used

    assert on_a_new_thread(run_in_turn) == [2, 1, 2]


@pytest.mark.parametrize("count", [1, 2])
def test_a_thread_per_request_starts_no_workers(count):
    model, matrix = CompiledModel(samples.large(), threads=count), relay.sparse.array(ONES)

    def request():
        before = set(os.listdir("/proc/self/task"))
        assert (model(ONES)[0] == 2).all()
        assert (matrix.dot(ONES[0], threads=count) == 1024).all()
        return set(os.listdir("/proc/self/task")) - before

    on_a_new_thread(request)
    assert on_a_new_thread(request) == set()


def test_a_borrowed_run_has_all_its_threads_passes_errors_on_and_keeps_nothing():
    assert len(on_a_new_thread(lambda: threads.Backoff(2).run(threads_of_a_parallel_loop))) == 2
    model = CompiledModel(samples.scatter(), threads=2)
    with pytest.raises(IndexError):
        on_a_new_thread(lambda: model([8], [1.0]))
    argument = np.ones(2)
    watched = weakref.ref(argument)
    assert on_a_new_thread(lambda given=argument: threads.Backoff(2).run(sum, given)) == 2
    del argument
    assert watched() is None


FRESH_PROCESS = """
import ctypes, os, signal, sys, time
import numpy as np
import relay_sparse as relay

signal.alarm(100)
model, x = relay.compile(sys.argv[1], threads=2), np.ones((512, 1024), "float32")
before = set(os.listdir("/proc/self/task"))
model(x)
workers = set(os.listdir("/proc/self/task")) - before
def status(name):
    return [open(f"/proc/self/task/{worker}/{name}").read().split() for worker in workers]
while any(fields[2] != "S" for fields in status("stat")):
    time.sleep(0.01)
print(max(int(fields[13]) + int(fields[14]) for fields in status("stat")), flush=True)
os.system("echo ${TVM_THREAD_POOL_SPIN_COUNT-unset}")
for runs_it in (False, True):
    if not (child := os.fork()):
        signal.alarm(20)
        sys.exit(int(model(3 * x)[0].min()) if runs_it else 5)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize("users_setting", [None, "7"])
def test_idle_workers_sleep_and_a_forked_child_runs_and_exits(tmp_path, monkeypatch, users_setting):
    samples.large().export_library(tmp_path / "large.so")
    monkeypatch.delenv("TVM_THREAD_POOL_SPIN_COUNT", raising=False)
    if users_setting:
        monkeypatch.setenv("TVM_THREAD_POOL_SPIN_COUNT", users_setting)
    monkeypatch.setenv("TVM_USE_RUNTIME_LIB", "1")
    command = [sys.executable, "-c", FRESH_PROCESS, tmp_path / "large.so"]
    ticks, *rest = subprocess.check_output(command, text=True).split()
    assert int(ticks) <= 2  # A worker's CPU ticks. TVM's own spinning alone takes ten or more.
    assert rest == [users_setting or "unset", "5", "6"]


def test_the_build_sets_the_default_number(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    assert CompiledModel(samples.large(threads=1)).threads == 1
    assert CompiledModel(samples.large()).threads == 2


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("system", "own", "root", "files", "cores"),
    [
        (V2, "0::/", "/", {"cpu.max": "max 100000"}, 6),
        (V2, "0::/", "/", {"cpu.max": "150000 100000"}, 2),
        (V2, "0::/a/b", "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (V2, "0::/a/b", "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500 1000"}, 1),
        (V2, "0::/a", "/", {"other/cpu.max": "100000 100000"}, 6),
        (
            V1,
            "2:cpuset:/x\n1:cpu:/a",
            "/",
            v1_quota(".", "-1") | v1_quota("a", "400000"),
            4,
        ),
        (V1, "1:cpu,cpuacct:/docker/id", "/docker/id", v1_quota(".", "200000"), 2),
    ],
)
def test_the_default_is_the_cores_that_a_container_may_use(
    monkeypatch, tmp_path, system, own, root, files, cores
):
    (tmp_path / "cgroup").write_text(own + "\n")
    (tmp_path / "mountinfo").write_text(f"3 2 0:3 {root} {tmp_path}/the\\040tree rw - {system}\n")
    for name, content in files.items():
        (tmp_path / "the tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "the tree" / name).write_text(content + "\n")
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)
    assert threads.resolve_threads(None) == cores


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_wrong_number_is_refused(count):
    with pytest.raises(ValueError, match="positive integer"):
        relay.build(samples.scale_function(), threads=count)


def in_a_forked_child(function):
    """What `function` returns there, which must be a small number."""
    if not (child := os.fork()):
        try:
            os._exit(int(function()))
        finally:
            os._exit(255)
    with open(os.pidfd_open(child)) as exit_event:
        if not select.select([exit_event], [], [], 60)[0]:
            os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_gets_workers_of_its_own():
    model = CompiledModel(samples.large(), threads=2)
    model(ONES)

    def run():
        return model(ONES * 3)[0].min() * 10 + len(threads_of_a_parallel_loop())

    assert in_a_forked_child(run) == 62


def test_a_fork_may_drop_the_models_of_other_threads():
    CompiledModel(samples.large(), threads=2)(ONES)
    own = threading.local()
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: setattr(own, "module", samples.module(samples.scale()))).result()
        assert in_a_forked_child(lambda: 3) == 3


@pytest.mark.parametrize("work", ["run", "build", "load"])
def test_a_fork_waits_for_what_another_thread_is_doing(work):
    model, has_begun = CompiledModel(samples.delay_line()), threading.Event()
    executor = model._stateful
    held = {"run": executor.lock, "build": locks.BUILD_LOCK, "load": noise.without_lines(b"\0")}

    def work_slowly():
        with held[work]:
            has_begun.set()
            time.sleep(0.1)
            model([9, 9])

    def continue_the_sequence():
        with noise.without_lines(b"\0"):
            relay.build(relay.const(np.float32(1)))
        return [model([0, 0])[0][0] for _ in range(2)][-1]

    thread = threading.Thread(target=work_slowly)
    thread.start()
    has_begun.wait()
    assert in_a_forked_child(continue_the_sequence) == 9
    thread.join()


def test_a_build_that_folds_a_constant_neither_pins_its_caller_nor_starts_workers():
    def build_and_look():
        cores, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        twos = relay.add(relay.const(ONES), relay.const(ONES))
        x = relay.var("x", shape=ONES.shape)
        library = relay.build(relay.Function([x], relay.add(x, twos)))
        assert os.sched_getaffinity(0) == cores
        assert set(os.listdir("/proc/self/task")) <= before
        return library

    assert (CompiledModel(on_a_new_thread(build_and_look))(ONES)[0] == 3).all()


def test_sparse_products_back_off_too(monkeypatch):
    matrix = relay.sparse.array(ONES)
    clock, preemptions = itertools.count(time.perf_counter()), itertools.count(0, 10**9)
    monkeypatch.setattr(csr_arrays, "_backoff", functools.cache(threads.Backoff))
    monkeypatch.setattr(threads, "_preemptions", lambda: next(preemptions))
    monkeypatch.setattr(threads, "perf_counter", lambda: next(clock))
    used = []
    for _ in range(2):
        assert (matrix.dot(ONES[0], threads=2) == 1024).all()
        used.append(threads.pool.requested)
    assert used == [2, 1]


def test_threads_back_off_while_they_are_preempted(monkeypatch):
    preemptions = [0]
    monkeypatch.setattr(threads, "_preemptions", lambda: preemptions[0])
    monkeypatch.setattr(threads, "perf_counter", lambda: 0.0)
    backoff, seen = threads.Backoff(4), []
    for now, switches in [(0.1, 1), (0.2, 60), (0.3, 60), (0.4, 60), (20.0, 0), (20.1, 2)]:
        preemptions[0] += switches
        backoff.after_run(now - 0.1, now)
        seen.append(backoff.threads)
    assert seen == [4, 2, 1, 1, 4, 4]
