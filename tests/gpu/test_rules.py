"""The table of rules, and the portable kernels that its rows replace."""

import numpy as np
import pytest
import tvm
from tvm import relax, te

import relay_sparse as relay
from relay_sparse.backends.gpu import schedule
from relay_sparse.backends.gpu.rules import RULES
from relay_sparse.backends.rules import PORTABLE
from relay_sparse.kernels import named
from relay_sparse.kernels.builder import extern
from relay_sparse.ops import csr
from tests import devices
from tests.gpu import samples
from tests.gpu.support import CUDA, assert_matches_litert, compiled_for
from tests.networks import Network
from tests.ops.support import assert_same, messy_csr, variable_for


def test_every_named_kernel_has_a_row_and_the_last_is_portable():
    assert set(named.NamedKernel.__subclasses__()) <= {rule.kinds for rule in RULES}
    assert RULES[-1] is PORTABLE


def test_each_layer_has_its_rule_and_the_reasons_of_those_before():
    net = Network()
    x, eight_bit = net.input((1, 6, 6, 8)), net.input((1, 6, 6, 8), "int8")
    outputs = [
        net.conv(x, 8, density=0.05),
        net.conv(x, size=(3, 3)),
        net.quantized_conv(eight_bit, (3, -5), 4),
    ]
    layers = [layer for kernel in net.build(outputs, CUDA).kernels for layer in kernel.layers]
    declined = {layer.rule: dict(layer.declined) for layer in layers}
    assert declined.keys() == {"dense_tiles", "depthwise", "portable"}
    assert "too small" in declined["dense_tiles"]["sparse_tiles"]
    assert "float" in declined["portable"]["dense_tiles"]


@pytest.fixture
def only_portable(monkeypatch):
    monkeypatch.setattr(schedule, "RULES", (PORTABLE,))


@pytest.mark.usefixtures("only_portable")
def test_the_portable_scatters_need_no_other_rule(gpu):
    assert_matches_litert(samples.scattering(20), gpu)


@pytest.mark.usefixtures("only_portable")
@pytest.mark.parametrize("block", [None, (2, 3)])
def test_the_portable_csr_product_needs_no_other_rule(gpu, block):
    matrix = messy_csr((8, 6), 20)
    matrix = matrix.tobsr(block) if block else matrix
    dense = np.arange(30, dtype=np.float32).reshape(5, 6)
    arrays, form = [matrix.data, matrix.indices, matrix.indptr, dense], csr.Product(True, True)
    run = compiled_for(arrays, lambda *x: csr.product(csr.Csr(*x[:3]), x[3], form), gpu)
    with pytest.raises(IndexError):
        run(matrix.data, matrix.indices + 6, matrix.indptr, dense)
    assert_same(run(*arrays), dense @ matrix.toarray().T)


def test_a_users_kernel_is_not_replaced_for_its_name(gpu):
    def body(k, source, out):
        out[0] = source[0] + 7

    def count_segments(x):
        return extern("count_segments", [x], [([1], "int64")], body)[0]

    builder, x = relax.BlockBuilder(), relay.var("x", shape=(1,), dtype="int64")
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(count_segments, x))
    executor = relay.build(builder.get(), gpu)["default"](devices.device(gpu))
    executor.set_input(0, np.int64([0]))
    assert executor.run()[0].numpy().tolist() == [7]


def test_operators_under_plain_tvm(target):
    matrix, device = messy_csr((8, 6), 20), devices.device(target)
    arrays = [np.int32([[0, 1], [2, 5], [0, 1]]), np.float32([1, 2, 3])]
    indices, values = (variable_for(array, f"x{i}") for i, array in enumerate(arrays))
    dense = relay.sparse_to_dense(indices, [3, 6], values)
    result = relay.sum(relay.nn.sparse_dense(dense, matrix), axis=0)
    mod = relax.transform.Normalize()(
        tvm.IRModule({"main": relay.Function([indices, values], result)})
    )
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]
    actual = main(*(tvm.runtime.tensor(array, device) for array in arrays))
    assert_same(actual.numpy(), matrix @ np.float32([0, 3, 0, 0, 0, 2]))


def test_a_tensor_expression_gets_its_targets_kernel(target):
    indices, values = te.placeholder((3,), "int32"), te.placeholder((3,))
    with tvm.target.Target(target):
        dense = relay.topi.sparse_to_dense(indices, [5], values, 9)
    function = tvm.compile(te.create_prim_func([indices, values, dense]), target)
    arrays = np.int32([4, 1, 4]), np.float32([1, 2, 3]), np.zeros(5, np.float32)
    tensors = [tvm.runtime.tensor(array, devices.device(target)) for array in arrays]
    function(*tensors)
    assert tensors[-1].numpy().tolist() == [9, 2, 9, 9, 3]
