import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.test_attention import transpose
from tests.backends.cpu.test_layers import kernel_names, rules
from tests.networks import Network, activate, add, pad, pool, reshape


def test_channels_first_steps_between_convolutions_join_them():
    net = Network()
    x = transpose(net.conv(net.input((2, 20, 18, 3)), 8, (3, 3)), 0, 3, 1, 2)
    padded = pad(activate(x, "leaky"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    y = net.conv(transpose(padded, 0, 2, 3, 1), 8, (3, 3), padding=(0,) * 4)
    out = transpose(activate(add(transpose(y, 0, 3, 1, 2), x), "relu"), 0, 2, 3, 1)
    assert not any("transpose" in name or "pad" in name for name in kernel_names(net.check(out)))


@settings(max_examples=8)
@given(st.permutations(range(4)), st.permutations(range(3)), st.booleans())
def test_any_two_transposes_around_a_squeeze(first, second, is_read_between):
    net = Network()
    x = transpose(net.input((3, 1, 4, 5)), *first)
    y = net.bias(activate(reshape(x, [n for n in x.array.shape if n > 1]), "tanh"))
    y = pad(y, [(0, 1), (2, 0), (0, 0)], 3)
    net.check(transpose(y, *second), *[y] * is_read_between)


def test_padding_with_minus_infinity_joins_a_max_pool():
    net = Network()
    x = net.conv(net.input((1, 20, 18, 3)), 8, (3, 3))
    library = net.check(
        pool(pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], -np.inf), "max", (3, 3), (2, 2))
    )
    assert rules(library) == ["dense_planes", "window_planes"]
