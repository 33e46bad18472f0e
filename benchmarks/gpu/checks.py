"""What the bundle demands of a library: its answers, on any stream and from several threads."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tvm
import tvm_ffi

CORES = len(os.sched_getaffinity(0))
_CALLERS = 4
_SPARE_BYTES = 1 << 30


def assert_close(actual, expected, allowed, relative=0.0):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    if np.array_equal(actual, expected):
        return
    if allowed == 0:
        np.testing.assert_array_equal(actual, expected)
    wide = np.result_type(expected, np.float64)
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), relative, allowed)


def run(executor, inputs):
    for slot, array in enumerate(inputs):
        executor.set_input(slot, array)
    return [tensor.numpy() for tensor in executor.run()]


def recorded_calls(executor, item, path):
    """A model's recorded calls, in order, as its state may carry from one to the next."""
    with np.load(path) as arrays:
        for number, allowances in enumerate(item["allowed"]):
            inputs = [arrays[f"{number}/in{i}"] for i in range(len(executor.slots))]
            outputs = run(executor, inputs)
            for i, (actual, allowed) in enumerate(zip(outputs, allowances, strict=True)):
                assert_close(actual, arrays[f"{number}/out{i}"], allowed, item["relative"])


def concurrent_calls(library, device, item, path):
    """Each thread makes an executor, and captures its graphs while the others allocate and copy."""

    def call(number):
        with new_stream(device) if number % 2 else contextlib.nullcontext():
            recorded_calls(library.instantiate(device, CORES), item, path)

    with ThreadPoolExecutor(_CALLERS) as pool:
        list(pool.map(call, range(2 * _CALLERS)))


@contextlib.contextmanager
def new_stream(device):
    """Make a non-blocking stream this thread's current one. A CPU has none."""
    if device == tvm.cpu():
        yield
        return
    stream = device.create_raw_stream()
    try:
        with tvm_ffi.use_raw_stream(device, stream):
            yield
    finally:
        device.free_raw_stream(stream)


def growing_inputs(executor):
    """With little memory left, inputs of ever new sizes must get what the pool holds for others."""
    free = executor.device.available_global_memory
    spare = min(_SPARE_BYTES, free)
    ballast = tvm.runtime.empty([free - spare], "uint8", executor.device)
    for step in range(16, 33):
        x = np.full(step * (spare // 1024), step, np.float32)  # Up to an eighth of `spare`.
        assert_close(run(executor, [x])[0], x + x, 0)
    del ballast
