"""The simulator finds faulty kernels, and what the loop builder makes private stays so."""

import numpy as np
import pytest
import tvm
from tvm import relax, te

import relay_sparse as relay
from relay_sparse.backends.gpu import machine, offload
from relay_sparse.kernels.builder import extern
from tests import devices
from tests.gpu import samples
from tests.gpu.support import assert_matches_litert
from tests.oclgrind import KernelFault
from tests.ops.support import assert_same


def shares_a_variable(k, source, out):
    shared = k.scratch([1], "int32")
    with k.grid(out.size) as i:
        shared[0] = source[i]
        out[i] = shared[0]


def lacks_a_barrier(k, source, out):
    with k.launch(1, 8) as (_, thread):
        tile = k.shared([8], "int32")
        tile[thread] = source[thread]
        with k.when(thread < 4):  # TVM adds a barrier itself only where all threads reach it.
            k.atomic_max(tile[7 - thread], source[thread])
        out[thread] = tile[thread]


def diverges(k, source, out):
    with k.launch(1, 8) as (_, thread):
        with k.when(source[thread] < 4):
            k.barrier()
        out[thread] = 0


def reads_past_the_end(k, source, out):
    with k.grid(out.size) as i:
        out[i] = source[i + 1]


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (shares_a_variable, "data race at global"),
        (lacks_a_barrier, "data race at local"),
        (diverges, "divergence"),
        (reads_past_the_end, "Invalid read"),
    ],
)
def test_the_simulator_reports(body, report):
    target, x = devices.target("oclgrind"), te.placeholder((8,), "int32")
    with target:
        tensors = offload.extern("faulty", [x], [((8,), "int32")], body, machine.LARGE_CARD)
    function = tvm.compile(te.create_prim_func([x, *tensors]), target)
    with pytest.raises(KernelFault, match=report):
        function(*(tvm.runtime.tensor(np.arange(8, dtype=np.int32)) for _ in range(2)))


@pytest.mark.usefixtures("either_card")
@pytest.mark.parametrize("shape", [(300, 3), (5, 70), (None, None)])
def test_cells_and_scratch_of_a_kernel_built_with_no_target(target, shape):
    """Scratch fits in a thread, or does not, or has an open size. Every row reads one cell."""

    def body(k, source, out):
        rows, columns = source.shape
        offset = k.cell(source[0, 0])

        def suffix_sums(row):
            reverse, total = k.scratch([columns], "int32"), k.cell(offset.value)
            with k.loop(columns) as i:
                reverse[columns - 1 - i] = source[row, i]
            with k.loop(columns) as i:
                total.value += reverse[i]
                out[row, i] = total.value

        k.each(rows, source.size << 8, suffix_sums)

    def sums(x):
        return extern("sums", [x], [(x.shape, "int32")], body)[0]

    builder, x = relax.BlockBuilder(), relay.var("x", shape=shape, dtype="int32")
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(sums, x))
    executor = relay.build(builder.get(), target)["default"](devices.device(target))
    for size in [shape] if shape[0] else [(150, 9), (2, 1)]:
        array = np.random.default_rng(0).integers(-99, 99, size, np.int32)
        executor.set_input(0, array)
        expected = array[:, ::-1].cumsum(1, np.int32) + array[0, 0]
        assert_same(executor.run()[0].numpy(), expected)


@pytest.mark.parametrize("name", ["top_k", "batched_rnn"])
def test_imported_kernels_with_enough_work_for_a_cpus_threads(gpu, name):
    assert_matches_litert(samples.make(name), gpu)
