import numpy as np
import pytest
import scipy.special
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax

import relay_sparse as relay
from relay_sparse.ops.expressions import as_module
from relay_sparse.passes.pipeline import pipeline
from tests.networks import Network, activate
from tests.ops.support import assert_same, compiled, variable_for


def test_plugs_into_plain_tvm_and_dumps_each_step(tmp_path):
    net = Network()
    out = activate(net.conv(net.input((1, 8, 8, 3)), 4, (3, 3)), "relu")
    mod = as_module(relay.Function(net.params, out.expr))
    executable = tvm.compile(mod, "llvm", relax_pipeline=pipeline("llvm", dump_dir=tmp_path))
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(net.inputs[0]))
    np.testing.assert_allclose(result.numpy(), out.array, atol=1e-5)
    assert "to_planes" in next(tmp_path.glob("*_layers.py")).read_text()


def test_constants_fold_but_a_large_fill_does_not():
    x = relay.var("x", shape=[3])
    folded = relay.sum(
        relax.op.exp(relax.op.permute_dims(relay.const(np.zeros((3, 5), np.float32)))), 0
    )
    function = relay.Function([x], relay.add(x, folded))
    assert len(relay.build(function).kernels) == 1
    assert_same(
        relay.create_executor().evaluate(function)(np.float32([1, 2, 3])).numpy(),
        np.float32([6, 7, 8]),
    )
    fill = relay.sparse_to_dense(relay.const([1]), [1 << 24], relay.const(1.0))
    assert [kernel.name for kernel in relay.build(relay.Function([], fill)).kernels] == [
        "sparse_to_dense"
    ]


@pytest.mark.parametrize(
    ("operator", "reference"),
    [
        (relax.op.exp, np.exp),
        (relax.op.sigmoid, scipy.special.expit),
        (relax.op.tanh, np.tanh),
        (relax.op.erf, scipy.special.erf),
    ],
)
def test_vectorised_functions_are_accurate_everywhere(operator, reference):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 200, 4000), np.linspace(0, 5, 4000), [np.inf, np.nan]]
    )
    array = np.float32(np.concatenate([sizes, -sizes]))
    x = variable_for(array)
    with np.errstate(over="ignore"):
        expected = reference(np.float64(array)).astype(np.float32)
    assert_same(compiled([x], operator(x))(array), expected, rtol=1e-6, atol=1e-38)


@given(
    st.lists(st.sampled_from([1, 3, 8, 21, 40]), min_size=2, max_size=3),
    st.sampled_from(["float32", "int8", "int64"]),
    st.data(),
)
def test_transposes_pads_and_concatenations(shape, dtype, data):
    array = np.random.default_rng(0).integers(-50, 50, shape).astype(dtype)
    order = data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.integers(0, len(shape) - 1))
    widths = [data.draw(st.tuples(st.integers(0, 2), st.integers(0, 2))) for _ in shape]
    x = variable_for(array)
    padded = relax.op.nn.pad(x, [width for pair in widths for width in pair], pad_value=7)
    outputs = [
        relax.op.permute_dims(x + x, order),
        relax.op.permute_dims(padded, order),
        relax.op.concat([x, -x, relax.op.flip(x, axis)], axis),
    ]
    expected = [
        (array + array).transpose(order),
        np.pad(array, widths, constant_values=7).transpose(order),
        np.concatenate([array, -array, np.flip(array, axis)], axis),
    ]
    for result, answer in zip(compiled([x], outputs)(array), expected, strict=True):
        assert_same(result, answer)


def test_temporaries_of_one_kernel_do_not_overlap():
    array = np.random.default_rng(0).standard_normal((100, 21), np.float32)
    x = variable_for(array)
    results = compiled([x], [relay.variance(x, 1), relax.op.nn.softmax(x)])(array)
    assert_same(results[0], array.var(1), rtol=1e-5)
    assert_same(results[1], scipy.special.softmax(array, 1), rtol=1e-5)
