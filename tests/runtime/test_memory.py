import ctypes
import gc
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

import relay_sparse as relay
from relay_sparse.runtime import native_pools, threads
from relay_sparse.runtime.model import CompiledModel
from relay_sparse.tools.bench import resident_bytes
from tests.runtime import samples

# Above 32 MB, a freed block goes straight back to the system.
SIZE = 40 << 20


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_dropped_model_frees_its_tensors(is_stateful):
    x, state = relay.var("x", shape=(1,)), relay.var("state", shape=(1,))
    wide = relax.op.broadcast_to(x, [SIZE // 4 + 1024 * is_stateful])
    function = relay.Function([x], wide)
    if is_stateful:
        function, states = relay.Function([x, state], [wide, x]), [{"name": "s", "initial": 0}]
        function = samples.as_model(function, [{"name": "x"}], [{"name": "y"}], states)
    model = CompiledModel(relay.build(function))
    assert model(np.float32([3]))[0][-1] == 3
    before = resident_bytes()
    del model
    assert before - resident_bytes() > 0.9 * SIZE


def test_dropping_a_model_frees_the_temporary_buffers_of_each_thread():
    model = CompiledModel(samples.large(), threads=2)
    model(np.ones((512, 1024), "float32"))
    runtime = ctypes.CDLL(str(tvm.libinfo.find_libtvm_runtime()))
    runtime.TVMBackendAllocWorkspace.restype = ctypes.c_void_p

    def work_as_a_kernel_does():
        blocks = [runtime.TVMBackendAllocWorkspace(1, 0, SIZE, 0, 8) for _ in range(2)]
        for block in blocks:
            ctypes.memset(block, 1, SIZE)
            runtime.TVMBackendFreeWorkspace(1, 0, ctypes.c_void_p(block))

    threads.use_threads(2)
    native_pools.in_each_worker(work_as_a_kernel_does)
    before = resident_bytes()
    del model
    assert before - resident_bytes() > 3.9 * SIZE
    native_pools.in_each_worker(work_as_a_kernel_does)
    threads.free_unused_memory()


def test_a_model_in_a_reference_cycle_is_closed_before_its_file(tmp_path):
    samples.scale().export_library(tmp_path / "scale.so")
    model = relay.compile(tmp_path / "scale.so")
    model.itself = model
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del model
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
