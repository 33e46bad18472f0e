import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import relay_sparse as relay
from tests.backends.cpu.test_layers import kernel_names, rules
from tests.networks import Network, Value, add, reshape


def transpose(x, *axes):
    return Value(relax.op.permute_dims(x.expr, axes), x.array.transpose(axes))


def matmul(a, b):
    return Value(relax.op.matmul(a.expr, b.expr), a.array @ b.array)


def scaled(x, factor):
    return Value(x.expr * relax.const(factor, "float32"), x.array * factor)


def softmax(x):
    return Value(relax.op.nn.softmax(x.expr), scipy.special.softmax(x.array, axis=-1))


def mask_input(net, values):
    mask = net.input(values.shape)
    net.inputs[-1][...] = mask.array[...] = values
    return mask


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 30), st.integers(1, 100)),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(["none", "padding", "causal", "window"]),
    st.sampled_from(["llvm", "llvm -mcpu=x86-64"]),
)
def test_attention_of_any_size_is_one_kernel(sizes, features, masking, target):
    (batch, heads, count, length), (depth, width), net = sizes, features, Network()
    q, k, v = (
        net.input((batch, n, heads, d))
        for n, d in [(count, depth), (length, depth), (length, width)]
    )
    scores = scaled(matmul(transpose(q, 0, 2, 1, 3), transpose(k, 0, 2, 3, 1)), depth**-0.5)
    key, last = np.arange(length), np.linspace(0, length - 1, count)[:, None]
    visible = {
        "padding": key < net.random.integers(1, length + 1, (batch, 1, 1, 1)),
        "causal": key <= last,
        "window": abs(key - last) <= 3,
    }
    if masking != "none":
        scores = add(scores, mask_input(net, np.where(visible[masking], 0, -np.inf)))
    out = transpose(matmul(softmax(scores), transpose(v, 0, 2, 1, 3)), 0, 2, 1, 3)
    assert kernel_names(net.check(out, target=target)) == ["attention"]


def test_grouped_heads_transposed_values_and_an_einsums_order():
    net = Network()
    q, k, v = (
        net.input((1, 2, 3, 7, 16)),
        net.input((1, 2, 1, 70, 16)),
        net.input((1, 2, 1, 24, 70)),
    )
    scores = transpose(matmul(k, transpose(q, 0, 1, 2, 4, 3)), 0, 1, 2, 4, 3)
    out = matmul(softmax(scores), transpose(v, 0, 1, 2, 4, 3))
    assert kernel_names(net.check(reshape(out, (1, 6, 7, 24)))) == ["attention"]


@pytest.fixture(scope="module")
def open_attention():
    batch, length = relay.Any(), relay.Any()
    x, mask = (
        relay.var("x", shape=(batch, length, 24)),
        relay.var("mask", shape=(batch, 1, 1, length)),
    )
    heads = relax.op.permute_dims(relax.op.reshape(x, (batch, length, 3, 8)), (0, 2, 1, 3))
    scores = relax.op.matmul(heads, relax.op.permute_dims(heads, (0, 1, 3, 2)))
    out = relax.op.matmul(relax.op.nn.softmax(relay.add(scores, mask)), heads)
    library = relay.build(relay.Function([x, mask], out), threads=2)
    assert (kernel_names(library), rules(library)) == (["attention"], ["attention"])
    module = relay.graph_executor.GraphModule(library["default"](None))

    def run(x, mask):
        module.run(x=x, mask=mask)
        return module.get_output(0).numpy()

    return run


def expected(x, mask):
    heads = x.reshape(*x.shape[:2], 3, 8).transpose(0, 2, 1, 3)
    return scipy.special.softmax(heads @ heads.swapaxes(2, 3) + mask, axis=-1) @ heads


@given(st.integers(1, 3), st.integers(1, 150), st.sampled_from([-1e4, -1e9, -3e38]))
def test_one_build_takes_any_length(open_attention, batch, length, removed):
    rng = np.random.default_rng(length)
    x = rng.standard_normal((batch, length, 24), "float32")
    visible = np.arange(length) < rng.integers(1, length + 1, (batch, 1, 1, 1))
    mask = np.where(visible, 0, removed).astype("float32")
    np.testing.assert_allclose(open_attention(x, mask), expected(x, mask), atol=2e-5)


@pytest.mark.parametrize("removed", [-1e9, -1e30, -np.inf])
def test_a_query_with_every_key_masked_weighs_them_all(open_attention, removed):
    x = np.random.default_rng(0).standard_normal((2, 70, 24), "float32") / 2
    mask = np.full((2, 1, 1, 70), removed, "float32")
    mask[1, ..., :5] = 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(open_attention(x, mask), expected(x, mask), atol=2e-5)


def test_masked_panels_are_never_read(open_attention):
    x = np.random.default_rng(0).standard_normal((1, 100, 24), "float32")
    mask = np.where(np.arange(100) < 32, 0, -1e9).astype("float32").reshape(1, 1, 1, -1)
    wanted = expected(x, mask)[:, :, :24]
    x[:, 32:] = np.nan
    np.testing.assert_allclose(open_attention(x, mask)[:, :, :24], wanted, atol=2e-5)
