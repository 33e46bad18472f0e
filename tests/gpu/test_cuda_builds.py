"""What can be shown of CUDA libraries with no GPU."""

import re
import shutil

import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm.support import nvcc

import relay_sparse as relay
from benchmarks.gpu import cubins
from relay_sparse.backends.targets import resolve_target
from relay_sparse.kernels.builder import extern
from relay_sparse.runtime.cuda import precise_math
from tests.gpu import samples
from tests.gpu.host_code import HostCodeCheck
from tests.networks import Network, every_layer

CUDA = resolve_target("cuda -arch=sm_90")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


def build_layers():
    net = Network()
    return net.build(every_layer(net), CUDA)


def build_pruned():
    net, outputs = samples.pruned_network()
    return net.build(outputs, CUDA)


def build_scattering():
    mod, params = relay.frontend.from_tflite(samples.scattering(3000).build())
    return relay.build(mod, CUDA, params=params)


def build_operators():
    """Open extents keep every branch of each kernel."""
    x = relay.var("x", shape=(None, None))
    values = relay.var("values", shape=(None,))
    indices, indptr = (relay.var(name, shape=(None,), dtype="int32") for name in ("i", "p"))
    outputs = [
        relay.argmax(x, axis=1),
        relay.logsumexp(x, axis=0),
        relay.sparse_to_dense(indices, [x.ty.shape[0]], values),
        relay.nn.sparse_dense(x, (values, indices, indptr)),
        relay.nn.sparse_add(x, (values, indices, indptr)),
        relay.nn.sparse_transpose((values, indices, indptr)).data,
    ]
    return relay.build(relay.Function([x, values, indices, indptr], outputs), CUDA)


@pytest.fixture(
    scope="module", params=[build_layers, build_pruned, build_scattering, build_operators]
)
def built(request):
    check = HostCodeCheck()
    with tvm.transform.PassContext(instruments=[check]):
        return request.param(), check.checked


def test_host_code_leaves_device_memory_alone(built):
    library, checked = built
    assert checked >= len({kernel.name for kernel in library.kernels}) > 0


@needs_nvcc
def test_every_kernel_compiles_to_a_cubin(built, tmp_path):
    (source,) = cubins.sources(built[0].runtime_module)
    with CUDA:
        assert cubins.cubin(source, tmp_path).startswith(b"\x7fELF")


def test_the_check_finds_a_cpu_kernel_that_reads_device_memory():
    def copy_through_scratch(k, _source, _out):
        cell = k.scratch([4], "int32")
        cell[0] = 1
        k.emit(tvm.tirx.Evaluate(tvm.tirx.call_packed("vm.builtin.copy", cell[0])))

    x = te.placeholder((4,), "int32")
    function = te.create_prim_func(
        [x, *extern("host", [x], [((4,), "int32")], copy_through_scratch)]
    )
    with (
        tvm.transform.PassContext(instruments=[HostCodeCheck()]),
        pytest.raises(AssertionError, match="touches"),
    ):
        tvm.compile(function, CUDA)


def test_our_operators_are_scheduled_under_plain_tvm():
    x = relay.var("x", shape=(10, 1027))
    mod = tvm.IRModule({"main": relay.Function([x], relay.argmax(x, axis=1))})
    with tvm.transform.PassContext(instruments=[HostCodeCheck()]):
        executable = tvm.compile(relax.transform.Normalize()(mod), CUDA)
    assert "__syncthreads" in cubins.sources(executable.mod)[0]


def captured_calls(library):
    functions = library.executable.as_text().split("\n@")
    captured = [text for text in functions if "_cuda_graph_capture" in text.split()[0]]
    return [name for text in captured for name in re.findall(r"call +([a-z_]+) ", text)]


def test_inner_layers_replay_as_a_cuda_graph():
    net = Network()
    x = net.input((1, 5, 5, 4))
    for _ in range(6):
        x = net.conv(x, 4)
    assert captured_calls(net.build([x], CUDA)) == ["conv"] * 4


def test_a_kernel_that_checks_its_indices_stays_out_of_graphs():
    x = values = relay.var("values", shape=(2,))
    for _ in range(4):
        x = relay.sum(relay.sparse_to_dense(np.int32([[0, 1], [1, 0]]), [2, 2], x), 1)
    assert set(captured_calls(relay.build(relay.Function([values], x), CUDA))) == {"sum"}


@needs_nvcc
def test_fast_math_is_off():
    x = relay.var("x", shape=(8,))
    library = relay.build(relay.Function([x], relay.divide(relax.op.exp(x), x)), CUDA)
    with CUDA, precise_math():
        ptx = nvcc.compile_cuda(cubins.sources(library.runtime_module)[0], "ptx", compiler="nvcc")
    assert b"div.rn.f32" in ptx
    assert b"div.approx" not in ptx
