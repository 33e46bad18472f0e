from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import relay_sparse as relay
from tests.backends.cpu.test_layers import kernel_names, rules
from tests.networks import Network, Value, add, multiply, reshape


def mean(x, keepdims=True):
    return Value(relay.mean(x.expr, -1, keepdims), x.array.mean(-1, keepdims=keepdims))


def subtract(a, b):
    return Value(a.expr - b.expr, a.array - b.array)


def inverse_root(x):
    return Value(relax.op.rsqrt(x.expr + relax.const(1e-5, "float32")), (x.array + 1e-5) ** -0.5)


@settings(max_examples=6)
@given(st.integers(1, 9), st.integers(8, 200), st.booleans())
def test_a_layer_norm_with_several_readers_is_one_kernel(rows, channels, is_open):
    net = Network()
    x = net.input((rows, 3, channels), open_batch=is_open)
    centre = mean(x)
    centred = subtract(x, centre)
    plain = multiply(centred, inverse_root(mean(multiply(centred, centred))))
    library = net.check(plain, net.bias(plain), centre)
    assert (kernel_names(library), rules(library)) == (["norm"], ["norm"])


def test_an_rms_norm_takes_its_square_and_a_gate():
    net = Network()
    x, gate = net.input((2, 5, 50)), net.input((2, 5, 1))
    factor = reshape(inverse_root(mean(multiply(x, x), keepdims=False)), (2, 5, 1))
    assert kernel_names(net.check(multiply(multiply(x, factor), gate))) == ["norm"]


def test_a_sum_that_broadcasts_along_the_other_axis_is_no_norm():
    net = Network()
    x = net.input((16, 16))
    library = net.check(add(x, mean(x, keepdims=False)))
    assert "norm" not in rules(library)
