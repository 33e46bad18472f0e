"""What can be shown of CUDA libraries with no GPU."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax, te

import relay_sparse as relay
from relay_sparse.backends.gpu import machine
from relay_sparse.kernels.builder import extern
from relay_sparse.kernels.fixed_point import sum_of_products
from tests.gpu import samples
from tests.gpu.host_code import HostCodeCheck
from tests.gpu.support import CUDA, SMALL_CARD, compile_kernels, needs_nvcc, sources
from tests.networks import Network, every_layer


def build_layers():
    net = Network()
    return net.build(every_layer(net), CUDA)


def build_pruned():
    net, outputs = samples.pruned_network()
    return net.build(outputs, CUDA)


def build_scattering():
    mod, params = relay.frontend.from_tflite(samples.scattering(120).build())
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
    with tvm.transform.PassContext(instruments=[check]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "LARGE_CARD", SMALL_CARD)
        return request.param(), check.checked


def test_host_code_leaves_device_memory_alone(built):
    library, checked = built
    assert checked >= len({kernel.name for kernel in library.kernels}) > 0


@needs_nvcc
def test_every_kernel_compiles_to_a_cubin(built):
    (cubin,) = compile_kernels(built[0], "cubin")
    assert cubin.startswith(b"\x7fELF")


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
    assert "__syncthreads" in sources(executable.mod)[0]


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
    (ptx,) = compile_kernels(library, "ptx")
    assert b"div.rn.f32" in ptx
    assert b"div.approx" not in ptx


@needs_nvcc
def test_every_function_of_half_floats_compiles():
    names = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log negative round "
    names += "rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc isnan isinf isfinite"
    x, y = (relay.var(name, shape=(8,), dtype="float16") for name in "xy")
    outputs = [getattr(relax.op, name)(x) for name in names.split()]
    outputs += [
        getattr(relax.op, name)(x, y)
        for name in ("power", "floor_divide", "floor_mod", "mod", "maximum", "atan2")
    ]
    (cubin,) = compile_kernels(relay.build(relay.Function([x, y], outputs), CUDA), "cubin")
    assert cubin.startswith(b"\x7fELF")


@needs_nvcc
def test_rounded_products_are_not_fused_with_their_sum():
    def compute(x):
        return te.compute((8,), lambda i: sum_of_products((x[0, i], 0.25 + 2**-20), (x[1, i], 3)))

    builder, x = relax.BlockBuilder(), relay.var("x", shape=(2, 8), dtype="int8")
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(compute, x))
    (ptx,) = compile_kernels(relay.build(builder.get(), CUDA), "ptx")
    # The assembler may fuse a multiplication that names no rounding mode.
    assert not re.search(rb"fma\.|mul\.f(32|64)", ptx)
    assert len(re.findall(rb"mul\.rn\.f", ptx)) == 2
