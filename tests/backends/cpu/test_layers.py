import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, tirx

import relay_sparse as relay
from relay_sparse.kernels.scalars import find_all
from relay_sparse.ops import qnn
from relay_sparse.ops.registry import constant_array
from relay_sparse.passes.pipeline import pipeline
from relay_sparse.runtime.host import host_features
from tests import networks
from tests.networks import Network, Value, activate, add, pad, pool


def kernel_names(library):
    return [kernel.name.rstrip("0123456789") for kernel in library.kernels]


def choices(library):
    return [layer for kernel in library.kernels for layer in kernel.layers]


def rules(library):
    return [choice.rule for choice in choices(library)]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def geometries(draw):
    size, dilation = draw(pairs(1, 5)), draw(st.sampled_from([(1, 1), (1, 1), (2, 3)]))
    padding = (*draw(pairs(0, 3)), *draw(pairs(0, 3)))
    extra = draw(pairs(0, 30))
    image = [
        max(1, (size[a] - 1) * dilation[a] + 1 - padding[a] - padding[a + 2]) + extra[a]
        for a in (0, 1)
    ]
    return image, {
        "size": size,
        "strides": draw(pairs(1, 3)),
        "dilation": dilation,
        "padding": padding,
    }


@settings(max_examples=14)
@given(geometries(), st.integers(1, 2), st.integers(2, 19), st.sampled_from([0.2, 1.0]))
def test_convolutions_of_any_geometry(geometry, batch, channels, density):
    (image, options), net = geometry, Network()
    x = net.input((batch, *image, channels))
    block = net.conv(net.conv(net.conv(x, 9, density=density), **options), 5, density=density)
    net.check(net.conv(x, 7, density=density, **options), block)


@settings(max_examples=8)
@given(
    geometries(),
    st.sampled_from(["int8", "uint8"]),
    st.integers(2, 19),
    st.sampled_from([0.15, 1.0]),
)
def test_quantized_convolutions_are_exact(geometry, dtype, channels, density):
    (image, options), net = geometry, Network()
    x = net.input((1, *image, channels), dtype)
    wide = net.quantized_conv(x, (7, 40), 11, density=density)
    block = net.quantized_conv(
        net.quantized_conv(wide, (40, 90), **options), (90, 5), 17, density=density
    )
    net.check(net.quantized_conv(x, (7, 100), 6, **options), block)


@pytest.mark.parametrize(("side", "size", "stride"), [(56, 3, 1), (45, 5, 2), (7, 5, 1)])
def test_inverted_residual_block(side, size, stride):
    net = Network()
    x = net.input((1, side, side, 16))
    wide = activate(net.conv(x, 320 if side < 10 else 96, density=0.25), "relu6")
    padded = pad(wide, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    deep = net.conv(padded, size=(size, size), strides=(stride, stride), padding=(0,) * 4)
    out = net.conv(activate(deep, "relu6"), 16, density=0.25)
    library = net.check(add(out, x) if stride == 1 else out)
    layers = (
        ["sparse_conv_depthwise_sparse_conv"]
        if side > 10
        else ["sparse_conv", "depthwise", "sparse_conv"]
    )
    assert kernel_names(library) == ["to_planes", *layers, "from_planes"]


@pytest.mark.parametrize(("side", "size", "stride"), [(7, 3, 1), (4, 5, 1), (5, 3, 2)])
def test_int8_padding_of_a_small_image_is_the_zero_point(side, size, stride):
    net = Network()
    x = net.input((1, side, side, 10), "int8")
    net.check(net.quantized_conv(x, (9, -3), size=(size, size), strides=(stride, stride)))


def test_quantized_residual_block():
    net = Network()
    x = net.quantized_conv(net.input((2, 23, 21, 3), "uint8"), (128, 20), 15, (3, 3))
    deep = net.quantized_conv(net.quantized_conv(x, (20, 0), 33), (0, 9), size=(3, 3))
    out = net.quantized_add(net.quantized_conv(deep, (9, 120), 15), x, 17)
    assert "qnn_add" not in "".join(kernel_names(net.check(net.quantized_conv(out, (17, 1), 4))))


def test_shortcut_that_pools_and_adds_channels():
    net = Network()
    x = net.prelu(net.conv(net.input((1, 40, 36, 3)), 10, (5, 5), (2, 2)))
    main = net.conv(net.conv(x, size=(3, 3), strides=(2, 2)), 14)
    shortcut = pad(pool(x, "max", (2, 2), (2, 2)), [(0, 0)] * 3 + [(0, 4)])
    net.check(activate(add(shortcut, main), "relu"))


def test_pooling():
    net = Network()
    x = net.conv(net.input((2, 13, 18, 3)), 6, (3, 3))
    padded = [pool(x, kind, (3, 3), (2, 2), (1, 1, 1, 1)) for kind in ("max", "avg")]
    net.check(*padded, pool(x, "avg", (2, 3), (1, 2)), pool(x, "avg", (13, 18), (1, 1)))


def test_squeeze_and_excite():
    net = Network()
    x = net.conv(net.input((2, 12, 11, 8)), size=(3, 3), multiplier=2)
    mean = Value(
        relay.mean(x.expr, axis=[1, 2], keepdims=True), x.array.mean(axis=(1, 2), keepdims=True)
    )
    gate = activate(net.conv(activate(net.conv(mean, 4), "relu"), 16), "sigmoid")
    net.check(net.conv(networks.multiply(x, gate), 5))


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "asymmetric"])
def test_resize(mode):
    net = Network()
    x = net.conv(net.input((1, 7, 9, 4)), 12, (3, 3))
    then_conv = activate(net.conv(networks.resize(x, (14, 18), mode), 5), "relu")
    net.check(then_conv, networks.resize(x, (5, 10), mode), networks.resize(x, (9, 4), mode))


def test_depth_to_space_and_whole_image_window():
    net = Network()
    x = net.conv(net.input((2, 3, 3, 5)), 12, (3, 3))
    net.check(
        networks.depth_to_space(x, 2),
        net.conv(x, 10, (3, 3), padding=(0,) * 4),
        net.conv(x, 1, (3, 3), padding=(0,) * 4),
    )


@pytest.mark.parametrize("density", [0.2, 1.0])
@pytest.mark.parametrize("side", [2, 3, 5, 7])
def test_few_pixels_and_many_channels(side, density):
    net = Network()
    x = net.input((2, side, side, 35))
    deep = activate(net.conv(net.conv(x, 70, density=density), size=(5, 5)), "relu")
    block = add(net.conv(deep, 35, density=density), x)
    halved = pool(block, "max", (3, 3), (2, 2), (1, 1, 1, 1))
    net.check(add(net.conv(block, 35, (3, 3), (2, 2), density=density), halved))


@settings(max_examples=6)
@given(pairs(9, 40), st.sampled_from([1, 2, 3, 3, 6]), pairs(8, 30), pairs(0, 2), st.integers(1, 2))
def test_tall_dense_windows_use_winograd(image, wide, channels, padding, batch):
    net = Network()
    x = net.conv(net.input((batch, image[0] + 8, image[1] + 5, 3)), channels[0])
    out = net.conv(x, channels[1], (3, wide), padding=(*padding, 1, 1))
    assert "winograd_conv" in kernel_names(net.check(add(out, activate(out, "relu"))))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("image", [(61, 8), (9, 8), (70, 4), (17, 4), (40, 11), (45, 3)])
def test_tall_narrow_images(image, threads):
    net = Network()
    x = net.input((1, *image, 6))
    block = net.conv(net.conv(net.conv(x, 14, density=0.3), size=(3, 3)), 6)
    separable = net.conv(net.conv(block, size=(5, 5)), 9, density=0.3)
    net.check(block, separable, net.conv(net.conv(separable, 7), size=(3, 3)), threads=threads)


def test_a_band_that_is_one_ragged_strip():
    net = Network()
    net.check(net.conv(net.conv(net.input((1, 8, 29, 9)), size=(3, 3)), 7, density=0.2))


def test_a_lone_batch_norm_joins_the_layer_before_it():
    net = Network()
    x = net.conv(net.prelu(net.conv(net.input((1, 20, 20, 3)), 8, (3, 3))), size=(1, 1))
    assert kernel_names(net.check(x)) == ["to_planes", "conv", "from_planes"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_convolutions_of_one_pixel_or_to_sums(dtype):
    net = Network()
    x = net.input((2, 6, 5, 7), dtype)
    weights = net.random.integers(0, 100, (9, 3, 2, 7)).astype(dtype)
    geometry = {"strides": (2, 1), "dilation": (1, 2), "padding": (1, 1, 0, 2)}
    sums = Value(
        qnn.conv2d_accumulate(x.expr, weights, input_zero_point=5, **geometry),
        networks.convolve(x.array - 5, weights, 1, **geometry),
    )
    pixel = net.quantized_conv(x, (5, 9), 21, (6, 5), padding=(0,) * 4)
    net.check(sums, net.quantized_conv(pixel, (9, 3), 6, density=0.1))


def test_a_column_of_pixels():
    net = Network()
    x = net.conv(net.input((2, 50, 1, 6)), 8, (3, 1))
    net.check(add(net.conv(x, size=(7, 1)), x))


def test_every_activation_fuses():
    net = Network()
    x = net.input((5, 16))
    library = net.check(*(activate(net.dense(x, 12), name) for name in networks.ACTIVATIONS))
    assert set(kernel_names(library)) == {"dense"}


@given(
    st.sampled_from([1, 2, 5, 8, 40]),
    st.integers(1, 300),
    st.integers(1, 70),
    st.sampled_from([0.0, 0.1, 1.0]),
)
def test_fully_connected(rows, depth, units, density):
    net = Network()
    net.check(
        net.dense(activate(net.dense(net.input((rows, depth)), units, density), "relu"), 9, density)
    )


def test_block_sparse_and_quantized_fully_connected():
    net = Network()
    blocks = net.weights((20, 64)) * np.repeat(net.random.random((20, 16)) < 0.1, 4, axis=1)
    outputs = [net.dense(net.input((1, 64)), 20, weights=blocks)]
    for rows, density in [(1, 1), (7, 1), (7, 0.1)]:
        x = net.input((rows, 37), "int8")
        weights = (net.weights((13, 37), density) * 100).clip(-127, 127).astype(np.int8)
        outputs.append(Value(qnn.dense_accumulate(x.expr, weights, -3), (x.array + 3) @ weights.T))
    net.check(*outputs)


def test_open_batch():
    net = Network()
    x = net.conv(net.input((3, 20, 17, 4), open_batch=True), 8, (3, 3))
    block = add(net.conv(net.conv(net.conv(x, 24, density=0.3), size=(3, 3)), 8), x)
    mean = Value(relay.mean(block.expr, axis=[1, 2]), block.array.mean(axis=(1, 2)))
    rows = net.input((9, 30), open_batch=True)
    net.check(block, net.dense(mean, 10), net.dense(rows, 20), net.dense(rows, 20, density=0.1))


def test_batched_matmul_broadcasts():
    net = Network()
    a, b, c = net.input((2, 3, 13, 20)), net.input((3, 20, 37)), net.input((1, 1, 20, 5))
    net.check(*(Value(relax.op.matmul(a.expr, x.expr), a.array @ x.array) for x in (b, c)))


def test_zeros_stored_dense_are_found_and_the_reason_is_recorded():
    net = Network()
    library = net.check(
        net.conv(net.conv(net.input((1, 9, 9, 40)), 40, density=0.2), 40, density=0.9)
    )
    pruned, full = choices(library)
    assert (pruned.method, full.method) == ("sparse", "dense")
    assert pruned.density == pytest.approx(0.2, abs=0.03)
    assert f"{pruned.density:.0%}" in pruned.reason


def test_infinity_does_not_leak_across_an_edge():
    net = Network()
    x = net.input((1, 9, 11, 2))
    net.inputs[0][0, 4, 10] = x.array[0, 4, 10] = np.inf
    out = net.conv(x, size=(3, 3))
    function = relay.Function(net.params, out.expr)
    result = relay.create_executor("graph").evaluate(function)(*net.inputs).numpy()
    np.testing.assert_allclose(result, out.array, atol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "needs"),
    [
        ("x86-64", "sse3"),
        ("core-avx2", "avx2"),
        ("skylake-avx512", "avx512bw"),
        ("core-avx2 -mattr=+avxvnni", "avxvnni"),
    ],
)
def test_instruction_set(cpu, needs):
    if needs not in host_features():
        pytest.skip(f"this CPU lacks {needs}")
    net = Network()
    net.check(*networks.every_layer(net), target=f"llvm -mcpu={cpu}")


def test_vnni_is_used_where_the_cpu_has_it():
    net = Network()
    library = net.build(networks.every_layer(net), "llvm -mcpu=cascadelake")
    assert "vpdpbusd" in library.executable.mod.imports[0].inspect_source("asm")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_shortcuts_that_broadcast_or_add_channels(dtype):
    net = Network()
    x = net.input((2, 9, 8, 5), dtype)
    outputs = [
        net.quantized_add(net.quantized_conv(x, (3, 9), 7), net.input((2, 1, 1, 7), dtype), 4)
    ]
    for fill in (0, 11):
        shortcut = pad(x, [(0, 0)] * 3 + [(0, 3)], fill)
        outputs.append(net.quantized_add(net.quantized_conv(x, (3, 9), 8), shortcut, 4))
    pixel = net.quantized_conv(net.input((3, 1, 1, 6), dtype), (3, 9), 21)
    outputs.append(net.quantized_add(pixel, net.input((3, 1, 1, 21), dtype), 4))
    assert "qnn_add" not in "".join(kernel_names(net.check(*outputs)))


@pytest.mark.parametrize("options", [{"strides": (9, 9)}, {"dilation": (2, 70)}])
def test_a_pruned_convolution_too_wide_for_planes_runs_dense_and_says_why(options):
    net = Network()
    library = net.check(net.conv(net.input((2, 20, 150, 6)), 9, (3, 3), density=0.1, **options))
    (choice,) = choices(library)
    assert choice.rule == "dense_rows"
    assert "stride, dilation or padding" in choice.reason


def test_epilogues_cross_reshapes():
    net = Network()
    rows, other = net.input((12, 20)), net.input((1, 12, 4, 6))
    heads = activate(add(networks.reshape(net.dense(rows, 24), (1, 12, 4, 6)), other), "tanh")
    image = networks.reshape(net.dense(rows, 8), (1, 3, 4, 8))
    gated = networks.multiply(net.bias(image), net.input((1, 1, 1, 8)))
    boxes = networks.reshape(net.conv(net.input((1, 9, 9, 3)), 12, (3, 3)), (1, 243, 4))
    library = net.check(heads, gated, activate(boxes, "sigmoid"))
    assert set(kernel_names(library)) == {"dense", "to_planes", "conv", "from_planes"}
    # This bias has as many entries as the layer has channels, but lies along another axis.
    net.check(net.bias(networks.reshape(net.dense(rows, 6), (6, 12))))


@settings(max_examples=6)
@given(pairs(1, 12), pairs(1, 40), st.integers(1, 37), st.booleans())
def test_a_row_major_image_is_resized_in_place(before, after, channels, has_steps):
    net = Network()
    out = networks.resize(net.input((2, *before, channels), open_batch=True), after, "half_pixel")
    assert rules(net.check(net.prelu(out) if has_steps else out)) == ["resize_rows"]


def test_many_small_images_are_unfolded_a_few_at_a_time():
    net = Network()
    x = net.input((300, 5, 6, 40), open_batch=True)
    assert rules(net.check(add(net.conv(x, 40, (3, 3), density=0.1), x))) == ["sparse_planes"]


@pytest.mark.parametrize("stride", [1, 2, 9])
def test_a_large_convolution_allocates_no_more_than_its_input(stride):
    x = relay.var("x", shape=(1, 1080, 1920, 64))
    weights = relax.const(np.ones((8, 3, 3, 64), "float32"))
    options = {"padding": 1, "data_layout": "NHWC", "kernel_layout": "OHWI"}
    mod = tvm.IRModule.from_expr(
        relay.Function([x], relax.op.nn.conv2d(x, weights, stride, **options))
    )
    lowered = pipeline("llvm", threads=2)(mod)
    calls = find_all(lowered["main"], relax.Call)
    sizes = [
        int(c.args[0].values[0]) for c in calls if "alloc_storage" in getattr(c.op, "name", "")
    ]
    kernels = [
        function for function in lowered.functions.values() if isinstance(function, tirx.PrimFunc)
    ]
    sizes += [4 * int(each.buffer.shape[0]) for each in find_all(kernels, tirx.AllocBuffer)]
    assert 4 * 1080 * 1920 * 64 <= max(sizes) < 1.1 * 4 * 1080 * 1920 * 64


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 70), (5, 70), (128, 70)], None),
        ([(1, 4, 4, 9), (1, 64, 64, 9)], {"size": (5, 5)}),
        ([(1, 16, 16, 9), (1, 40, 50, 9)], {"size": (3, 3)}),
        ([(1, 32, 32, 40), (1, 96, 64, 40)], {"density": 0.2}),
    ],
)
def test_a_layer_packs_the_same_weights_at_every_size(shapes, options):
    packed = set()
    for shape in shapes:
        net = Network()
        x, net.random = net.input(shape), np.random.default_rng(1)
        out = net.dense(x, 100) if options is None else net.conv(x, 30, **options)
        mod = pipeline("llvm", threads=1)(
            tvm.IRModule.from_expr(relay.Function(net.params, out.expr))
        )
        arrays = [constant_array(each) for each in find_all(mod["main"], tvm.ir.GenericConst)]
        packed.add(max((a.tobytes() for a in arrays if a is not None), key=len))
    assert len(packed) == 1


def test_a_gated_activation_joins_both_products():
    net = Network()
    x = net.input((5, 16))
    gate = net.dense(x, 12)
    out = networks.multiply(networks.multiply(activate(gate, "sigmoid"), gate), net.dense(x, 12))
    assert kernel_names(net.check(out)) == ["dense", "dense"]
