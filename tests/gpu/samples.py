"""Models that between them use every family of GPU kernels."""

import numpy as np
from tflite import ReduceWindowFunction

from tests.conformance import scenarios
from tests.conformance.recurrences import TANH
from tests.frontends.support import Case
from tests.networks import Network, activate, add


def pruned_network():
    """Of its two layers, only the second is large enough for `SMALL_CARD`'s sparse kernel."""
    net = Network()
    x = net.conv(net.input((1, 9, 9, 8)), 48, density=0.1)
    return net, [activate(add(net.conv(x, 48, density=0.1), x), "relu6")]


def scattering(entries):
    """Few entries are searched for, and many are sorted."""
    case = Case()
    data, ids = case.data((entries, 3)), case.data((entries,), "int32", -1, 39)
    for opcode in ("UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_MAX"):
        case.check(opcode, data, ids, case.constant(np.int32(40)))
    case.check("SEGMENT_SUM", data, case.feed(np.arange(entries, dtype=np.int32) // 7))
    places = case.data((entries, 1), "int32", 0, 19)
    case.check("SCATTER_ND", places, data, case.constant(np.int32([20, 3])), out="float32")
    case.check("WHERE", case.data((entries, 5), "bool"), out="int64")
    return case


def batched_lstm(case):
    batch, depth, cells = 8, 24, 16
    matrices = [case.random([cells, n], low=-0.3, high=0.3) for n in [depth] * 4 + [cells] * 4]
    weights = [*matrices, *[None] * 3, *(case.random([cells]) for _ in range(4)), None, None]
    states = [case.tensor([batch, cells], variable=True) for _ in range(2)]
    x = case.data([batch, 8, depth])
    case.check("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *states, *[None] * 4, **TANH)


def batched_rnn(case):
    batch, depth, cells = 16, 4, 16
    weights = [case.random([cells, n], low=-0.3, high=0.3) for n in (depth, cells)]
    operands = *weights, case.random([cells]), case.tensor([batch, cells], variable=True)
    case.check("UNIDIRECTIONAL_SEQUENCE_RNN", case.data([batch, 16, depth]), *operands, **TANH)


def top_k(case):
    case.check("TOPK_V2", case.data((64, 1024)), np.int32(3), out=["float32", "int32"])


def integer_powers(case):
    case.check("POW", case.data([1 << 16], "int32", -5, 5), case.data([1 << 16], "int32", 0, 7))


def reduce_window(case):
    geometry, add = np.array([[3, 3], [2, 2], [1, 1]]), ReduceWindowFunction.ADD
    case.check("REDUCE_WINDOW", case.data([256, 256]), 0.5, *geometry, reduce_function=add)


def half_floats(case):
    x = case.feed(np.arange(-9, 9, 0.25, np.float16))
    for opcode in ("ROUND", "FLOOR"):
        case.check(opcode, x)


# Each fills a `Case`. The first five have enough work for a CPU to use its threads.
HAZARDS = {
    function.__name__: function
    for function in (
        batched_lstm,
        batched_rnn,
        top_k,
        integer_powers,
        reduce_window,
        half_floats,
    )
}


def make(name):
    """One of `HAZARDS`, or of the opcodes' scenarios."""
    case = Case()
    (scenarios.SCENARIOS | HAZARDS)[name](case)
    return case
