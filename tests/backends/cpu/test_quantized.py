"""The tuned kernels of the named quantised layers, against the same layers in NumPy."""

import numpy as np
import pytest
import tvm

import relay_sparse as relay
from relay_sparse.kernels.scalars import find_all
from relay_sparse.ops import quantized_layers
from relay_sparse.ops.registry import constant_array
from relay_sparse.passes.pipeline import pipeline
from tests import networks
from tests.backends.cpu.test_layers import kernel_names, rules
from tests.networks import Network, Value

TARGETS = ["llvm", "llvm -mcpu=x86-64"]


def on_a_grid(net, shape):
    """An input that quantises with no rounding: each row or image spans 255 steps of its own."""
    x = net.input(shape)
    steps = net.random.integers(-100, 156, shape).reshape(shape[0], -1)
    steps[:, :2] = -100, 155
    sizes = 2.0 ** net.random.integers(-8, -4, (shape[0], 1))
    net.inputs[-1][...] = x.array[...] = (steps * sizes).reshape(shape)
    return x


def product(net, x, units, bits, blocks=1, density=1):
    weights = net.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (units, x.channels), "int8")
    weights *= net.random.random(weights.shape) < density
    scales = net.random.uniform(0.5, 1, (units, blocks)).astype("float32") / 2**bits
    bias = net.random.standard_normal(units, "float32")
    stored = weights if bits == 8 else quantized_layers.pack(weights, bits)
    options = {"scheme": "xnnpack", "weight_bits": bits}
    if blocks > 1:
        expr = quantized_layers.blockwise(x.expr, stored, scales, bias, **options)
    else:
        expr = quantized_layers.dynamic(x.expr, stored, scales[:, 0], bias, **options)
    return Value(expr, x.array @ (weights * np.repeat(scales, x.channels // blocks, 1)).T + bias)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 13])
def test_products_of_every_width_share_one_quantised_input(target, rows):
    net = Network()
    x, odd = on_a_grid(net, (rows, 192)), on_a_grid(net, (rows, 37))
    forms = [(8, 1), (4, 1), (2, 1), (4, 6), (2, 3), (8, 2)]
    outputs = [networks.activate(product(net, x, 37, *form), "relu") for form in forms]
    library = net.check(*outputs, product(net, odd, 70, 8), target=target)
    assert sorted(kernel_names(library)) == ["dense"] * 7 + ["quantize"] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_range_convolutions_pad_with_each_images_zero(target):
    net, outputs = Network(), []
    x = on_a_grid(net, (2, 9, 500, 18))
    geometry = {"strides": (2, 1), "dilation": (1, 2), "padding": (1, 2, 0, 3)}
    for groups, shape in [(1, (21, 3, 2, 18)), (18, (18, 3, 3, 1))]:
        weights = net.random.integers(-127, 128, shape, "int8")
        scales, bias = net.random.uniform(0.5, 1, (2, shape[0])).astype("float32")
        expr = quantized_layers.dynamic(
            x.expr, weights, scales, bias, scheme="xnnpack", groups=groups, **geometry
        )
        sums = networks.convolve(x.array, weights, groups, **geometry)
        outputs.append(Value(expr, sums * scales + bias))
    assert rules(net.check(*outputs, target=target)) == ["dense_rows", "dynamic_depthwise_rows"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("bits", "blocks"), [(4, 1), (2, 1), (4, 32)])
def test_narrow_weights_keep_their_width_in_the_library(target, bits, blocks):
    net = Network()
    out = product(net, net.input((16, 1024)), 256, bits, blocks)
    mod = pipeline(target)(tvm.IRModule.from_expr(relay.Function(net.params, out.expr)))
    arrays = map(constant_array, find_all(mod["main"], tvm.ir.GenericConst))
    stored = sum(array.nbytes for array in arrays if array is not None)
    assert stored < 1.1 * (1024 * 256 * bits / 8 + 4 * 256 * blocks)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_zeros_at_random_places_are_skipped_in_8_bits(target, dtype):
    net = Network()
    x = net.input((2, 9, 13, 70), dtype)
    wide = net.quantized_conv(x, (7, 40), 300, (3, 3), (1, 2), (2, 1), density=0.1)
    out = net.quantized_add(net.quantized_conv(wide, (40, 9), 300, density=0.05), wide, 3)
    assert rules(net.check(out, target=target)) == ["sparse_strips"] * 2


def test_pruned_products_of_open_rows_run_in_strips():
    net = Network()
    x, rows = on_a_grid(net, (150, 600)), net.input((70, 333), open_batch=True)
    outputs = product(net, x, 270, 8, density=0.1), net.dense(rows, 99, density=0.1)
    assert rules(net.check(*outputs)) == ["sparse_strips"] * 2
