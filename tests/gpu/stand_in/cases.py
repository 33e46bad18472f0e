"""TVM's real CUDA runtime on the stand-in driver. tests/gpu/test_runtime.py runs this file."""

import contextlib
import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

import relay_sparse as relay
from relay_sparse.runtime.model import CompiledModel
from tests.conformance.scenarios import make
from tests.gpu.stand_in.support import compile_kernels_into
from tests.networks import Network

driver, GPU = ctypes.CDLL("libcudart.so.13"), tvm.cuda()
FATBIN_MAGIC = 0xBA55ED50


@pytest.fixture(scope="module", autouse=True)
def kernels_for_the_stand_in(tmp_path_factory):
    assert GPU.device_name == "stand-in"
    compile_kernels_into(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def network():
    """A library with a CUDA graph, and a function that checks one call of its model."""
    net = Network()
    x = net.input((1, 5, 5, 4))
    for _ in range(6):
        x = net.conv(x, 4)

    def check(model):
        np.testing.assert_allclose(model(net.inputs[0])[0], x.array, atol=1e-4)

    return net.build([x], "cuda"), check


@pytest.fixture(scope="module")
def scatter():
    """Ones at the given indices of a vector of 4."""
    indices = relay.var("indices", shape=(None,), dtype="int32")
    dense = relay.sparse_to_dense(indices, [4], relay.const(1.0))
    return relay.build(relay.Function([indices], dense), "cuda")


@pytest.fixture(scope="module")
def double():
    x = relay.var("x", shape=(None,))
    return CompiledModel(relay.build(relay.Function([x], relay.add(x, x)), "cuda"))


@contextlib.contextmanager
def memory_left(size):
    gc.collect()
    driver.standInLeaveFree(ctypes.c_size_t(size))
    try:
        yield
    finally:
        driver.standInLeaveFree(ctypes.c_size_t(0))


@contextlib.contextmanager
def callers_stream():
    stream = GPU.create_raw_stream()
    with tvm_ffi.use_raw_stream(GPU, stream):
        yield stream


@contextlib.contextmanager
def meanwhile(call):
    """Run `call` on another thread, just after the next capture begins."""
    futures = []

    @ctypes.CFUNCTYPE(None)
    def interrupt():
        with ThreadPoolExecutor(1) as pool:
            futures.append(pool.submit(call))

    driver.standInOnNextCapture(interrupt)
    try:
        yield
    finally:
        driver.standInOnNextCapture(None)
    (future,) = futures
    future.result()


def replays_in(call, *arguments):
    before = driver.standInReplays()
    call(*arguments)
    return driver.standInReplays() - before


def test_each_model_replays_its_own_graph_until_it_is_dropped(network):
    library, check = network
    gc.collect()
    before, models = driver.standInGraphs(), [CompiledModel(library) for _ in range(2)]
    assert [replays_in(check, model) for model in models * 2] == [0, 0, 1, 1]
    models.clear()
    gc.collect()
    assert driver.standInGraphs() == before


def test_another_thread_may_allocate_copy_and_capture_during_a_capture(network):
    library, check = network
    model = CompiledModel(library)
    with meanwhile(lambda: check(model)):
        check(model)
    assert replays_in(check, model) == 1


def test_a_spoilt_capture_is_tried_again(network):
    library, check = network
    model = CompiledModel(library)
    with meanwhile(driver.cudaDeviceSynchronize):
        check(model)
    assert [replays_in(check, model) for _ in range(2)] == [0, 1]


def test_concurrent_calls(network):
    library, check = network
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [CompiledModel(library)] * 24))


def test_a_model_on_the_callers_stream(network, scatter):
    library, check = network
    model, ones = CompiledModel(library), CompiledModel(scatter)
    with callers_stream():
        for _ in range(2):
            check(model)
            assert ones(np.int32([1, 3]))[0].tolist() == [0, 1, 0, 1]
            with pytest.raises(IndexError):
                ones(np.int32([1, 4]))


def test_a_run_comes_between_the_callers_writes_and_reads(scatter):
    def copy(target, source, kind):
        pointers = (ctypes.c_void_p(each) for each in (target, source))
        size = ctypes.c_size_t(16)
        assert not driver.cudaMemcpyAsync(*pointers, size, kind, ctypes.c_void_p(stream))

    module = relay.graph_executor.GraphModule(scatter["default"](GPU))
    indices, result = tvm.runtime.tensor(np.zeros(4, np.int32), GPU), np.zeros(4, np.float32)
    with callers_stream() as stream:
        for chosen in np.int32([[1, 1, 2, 2], [0, 3, 3, 3]]):
            copy(indices.data_ptr(), chosen.ctypes.data, 1)
            module.set_input(0, indices)
            module.run()
            copy(result.ctypes.data, module.get_output(0).data_ptr(), 2)
            assert np.flatnonzero(result).tolist() == np.unique(chosen).tolist()


def test_the_stock_runtime_reads_the_error_flag_after_the_callers_stream(scatter):
    main = VirtualMachine(scatter.runtime_module, GPU)["main"]
    good, bad = (tvm.runtime.tensor(np.int32([1, last]), GPU) for last in (3, 4))
    with callers_stream() as stream:
        for _ in range(2):
            result = main(good)
            GPU.sync(stream)
            assert result.numpy().tolist() == [0, 1, 0, 1]
            with pytest.raises(IndexError):
                main(bad)


def test_inputs_take_memory_back_from_the_pool(double):
    with memory_left(5 * 40_000):  # Room for a few inputs and outputs, but not for every size.
        for size in range(1000, 10_001, 500):
            assert double(np.ones(size, np.float32))[0].tolist() == [2] * size
        with pytest.raises(RuntimeError, match="MemoryAllocation"):
            double(np.ones(100_000, np.float32))
        assert double(np.ones(3, np.float32))[0].tolist() == [2] * 3


def test_a_kernels_workspace_takes_memory_back_from_the_pool(double, scatter):
    ones, indices = CompiledModel(scatter), np.int32([1, 3])
    ones(indices)
    for size in (50_000, 1):
        double(np.ones(size, np.float32))
    with memory_left(1), ThreadPoolExecutor(1) as pool:  # A new thread has no workspace yet.
        assert pool.submit(ones, indices).result()[0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["branches", "loops"])
def test_control_flow(name):
    case = make(name)
    model = relay.compile(case.build(), "cuda", cache=False, shape_dict=case.open_shapes)
    with callers_stream():
        case.assert_same(model(*case.arrays).values(), case.interpreter()(*case.arrays))


@pytest.mark.skipif("EXPORTED" not in os.environ, reason="nvcc is not installed")
def test_an_export_gives_the_driver_compiled_code():
    main = VirtualMachine(tvm.runtime.load_module(os.environ["EXPORTED"]), GPU)["main"]
    with pytest.raises(RuntimeError, match="InvalidKernelImage"):  # The stand-in cannot run it.
        main(tvm.runtime.tensor(np.ones(8, np.float32), GPU))
    assert ctypes.c_uint32(driver.standInImageMagic()).value == FATBIN_MAGIC
