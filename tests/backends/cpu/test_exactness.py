"""No kernel lets a pixel reach outside its windows, or makes a sum of small integers inexact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import relay_sparse as relay
from tests import networks
from tests.backends.cpu.test_layers import rules
from tests.networks import Network, Value

SAME = {"strides": (1, 1), "dilation": (1, 1), "padding": (1, 1, 1, 1)}


def convolved(x, weights):
    layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI"}
    expr = relax.op.nn.conv2d(x.expr, relax.const(weights), padding=1, **layouts)
    return Value(expr, networks.convolve(x.array, weights, 1, **SAME))


def runner(net, output):
    library = net.build([output])
    module = relay.graph_executor.GraphModule(library["default"](None))

    def run(array):
        module.run(x0=array)
        return module.get_output(0).numpy()

    return run, rules(library)


@pytest.fixture(scope="module")
def winograd():
    net = Network()
    weights = net.weights((16, 3, 3, 16))
    run, chosen = runner(net, convolved(net.input((2, 33, 35, 16)), weights))
    assert chosen == ["winograd_planes"]
    return run, net.inputs[0], weights


@settings(max_examples=40)
@given(
    st.integers(0, 32),
    st.integers(0, 34),
    st.sampled_from([300, -9999, -1e9, np.finfo("float32").min, np.inf, np.nan]),
)
def test_an_extreme_pixel_spoils_no_output_of_winograd(winograd, y, x, extreme):
    run, image, weights = winograd
    image = image.copy()
    image[0, y, x, 3] = extreme
    with np.errstate(invalid="ignore"):
        expected = networks.convolve(image.astype("float64"), weights, 1, **SAME)
    np.testing.assert_allclose(run(image), expected, rtol=1e-4, atol=1e-4)


def test_winograd_reads_nothing_outside_a_window(winograd):
    run, image, _ = winograd
    changed = image.copy()
    changed[0, 10, 21] = 50
    moved = np.argwhere((run(changed) != run(image)).any(axis=-1))
    assert moved.tolist() == [[0, y, x] for y in (9, 10, 11) for x in (20, 21, 22)]


def with_integers(net, shape):
    x = net.input(shape)
    net.inputs[0][...] = x.array[...] = net.random.integers(-99, 100, shape)
    return x


@pytest.mark.parametrize(("density", "rule"), [(0.2, "sparse_planes"), (0.9, "winograd_planes")])
def test_a_convolution_of_small_integers_is_exact(density, rule):
    net = Network()
    weights = (net.weights((13, 3, 3, 9), density) != 0).astype("float32")
    out = convolved(with_integers(net, (1, 16, 16, 9)), weights)
    run, chosen = runner(net, out)
    assert chosen == [rule]
    np.testing.assert_array_equal(run(net.inputs[0]), out.array)


def test_rows_of_any_length_are_exact_and_keep_infinity():
    net = Network()
    x, weights = with_integers(net, (64, 90)), np.tril(np.ones((30, 90), "float32"))[::-1] * 3
    weights[:20, 1:] = 0
    run, chosen = runner(net, Value(relax.op.matmul(x.expr, relax.const(weights.T)), None))
    assert chosen == ["sparse_planes"]
    np.testing.assert_array_equal(run(net.inputs[0]), x.array @ weights.T)
    net.inputs[0][5, 0] = -np.inf
    assert np.all(run(net.inputs[0])[5] == -np.inf)


def test_the_mean_of_equal_integers_is_that_integer():
    net = Network()
    run, _ = runner(net, networks.pool(net.input((1, 20, 20, 100)), "avg", (3, 3), (1, 1)))
    counts = np.arange(100, dtype="float32")
    assert np.all(run(np.broadcast_to(counts, (1, 20, 20, 100))) == counts * 9 * np.float32(1 / 9))


@pytest.mark.parametrize(("side", "rule"), [(20, "window_planes"), (4, "window_rows")])
def test_max_pooling_passes_nan_from_any_tap(side, rule):
    net = Network()
    x = net.conv(net.input((1, side, side, 16)), size=(3, 3), padding=(0,) * 4)
    run, chosen = runner(net, networks.pool(x, "max", (2, 2), (2, 2)))
    assert chosen[-1] == rule
    for corner in [(0, 0), (0, 3), (3, 0), (3, 3)]:
        image = net.inputs[0].copy()
        image[0][corner] = np.nan
        assert np.isnan(run(image)[0, 0, 0]).all()
