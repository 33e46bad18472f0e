"""Models that between them use every family of GPU kernels."""

import numpy as np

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
