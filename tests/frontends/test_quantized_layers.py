"""Quantised products and convolutions give default LiteRT's integers, whichever kernel it runs."""

import itertools

import numpy as np
import pytest
import tvm
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from tflite import Padding, TensorType
from tvm import relax, tirx

import relay_sparse as relay
from models.builder import Sparse
from relay_sparse.frontends.delegation import delegated
from relay_sparse.frontends.reader import read_model
from relay_sparse.kernels import qnn
from relay_sparse.kernels.scalars import dtype_of
from relay_sparse.ops.quantized_layers import pack
from tests import devices
from tests.conformance.layers import as_image, pruned
from tests.frontends.support import Case

SAME = {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1}
CHANNELS = 12  # The builtin kernels round the channels after the last multiple of 8 differently.


def narrow(c, values, bits, **details):
    if bits == 8:
        return c.constant(values, **details)
    weights = c.constant(pack(values.ravel(), bits).view("int8"), **details)
    weights.table.type = getattr(schema.TensorType, f"INT{bits}")
    weights.table.shape = list(values.shape)
    return weights


def any_weights(c, shape, bits):
    return c.random(shape, "int8", -(2 ** (bits - 1)) + (bits == 8), 2 ** (bits - 1) - 1)


class Layers:
    """Layers of one number type. Small integers and large factors make every rounding rule show."""

    def __init__(self, dtype, bias_dtype="int32"):
        self.c, self.dtype, self.bias_dtype = Case(), dtype, bias_dtype
        self.middle = 128 * (dtype == "uint8")
        self.x = self.data([2, 9, 10, CHANNELS])

    def data(self, shape):
        if self.dtype == "float32":
            return self.c.data(shape, low=-1, high=3)
        zero_point = self.middle + 2 * (self.dtype != "int16")
        reach = 3000 if self.dtype == "int16" else 7
        low, high = zero_point - reach, zero_point + reach
        return self.c.data(shape, self.dtype, low, high, scale=0.37, zero_point=zero_point)

    def weights(self, shape, axis=0, bits=8, per_channel=True, zero_point=0, sparse=None):
        values = self.c.random(shape, "int8", -2, 1)
        if self.dtype == "uint8":
            return self.c.constant((values + 100).view("uint8"), scale=0.3, zero_point=100)
        scale = self.c.rng.uniform(0.2, 0.4, shape[axis] if per_channel else 1)
        details = {"scale": scale, "axis": axis * per_channel, "zero_point": zero_point}
        if sparse:
            out = self.c.tensor(shape, "int8", **details)
            return self.c.op("DENSIFY", self.c.constant(values, sparse, **details), out=out)
        return narrow(self.c, values, bits, **details)

    def bias(self, weights, count, is_fed=False):
        make = self.c.feed if is_fed else self.c.constant
        if self.dtype == "float32":
            return make(self.c.random([count]))
        scale = weights.table.quantization.scale * np.float32(0.37)
        return make(self.c.random([count], self.bias_dtype, -50, 50), scale=scale)

    def out(self):
        if self.dtype == "float32":
            return as_image(self.c.tensor())
        return as_image(self.c.quantized(self.dtype, 0.41, self.middle))

    def conv(self, groups=1, is_fed=False, size=(2, 3), **details):
        w = self.weights([CHANNELS, *size, CHANNELS // groups], **details)
        self.c.check("CONV_2D", self.x, w, self.bias(w, CHANNELS, is_fed), out=self.out(), **SAME)

    def depthwise(self, is_fed=False, **details):
        w = self.weights([1, 3, 3, CHANNELS], axis=3, **details)
        operands = self.x, w, self.bias(w, CHANNELS, is_fed)
        self.c.check("DEPTHWISE_CONV_2D", *operands, out=self.out(), depth_multiplier=1, **SAME)

    def transposed(self, is_fed=False):
        w = self.weights([CHANNELS, 3, 2, CHANNELS])
        operands = [2, 18, 10, CHANNELS], w, self.x, self.bias(w, CHANNELS, is_fed)
        self.c.check("TRANSPOSE_CONV", *operands, out=self.out(), **SAME | {"stride_h": 2})

    def dense(self, is_fed=False, asymmetric=False, **details):
        w = self.weights([10, 3 * CHANNELS], **details)
        operands = self.x, w, self.bias(w, 10, is_fed)
        options = {"asymmetric_quantize_inputs": asymmetric}
        self.c.check("FULLY_CONNECTED", *operands, out=self.out(), **options)

    def each_kind(self, is_fed=False):
        for add in (self.conv, self.depthwise, self.transposed, self.dense):
            add(is_fed=is_fed)
        self.conv(groups=2, is_fed=is_fed)
        self.conv(size=(1, 1), is_fed=is_fed)  # XNNPACK quantises each pixel by itself.

    def assert_matches(self, on_xnnpack):
        assert len(delegated(read_model(self.c.build()))) == on_xnnpack
        self.c.assert_matches()


@pytest.mark.parametrize(("dtype", "on_xnnpack"), [("int8", 6), ("uint8", 6), ("float32", 5)])
def test_each_layer_rounds_as_the_kernel_that_litert_chooses(dtype, on_xnnpack):
    layers = Layers(dtype)
    layers.each_kind()
    layers.each_kind(is_fed=True)  # XNNPACK leaves a layer whose bias is computed.
    layers.assert_matches(on_xnnpack)


@pytest.mark.parametrize("bias_dtype", ["int32", "int64"])
def test_the_type_of_the_bias_sets_16_bit_rounding(bias_dtype):
    layers = Layers("int16", bias_dtype)
    for add in (layers.conv, layers.transposed, layers.dense):
        add()
    declared = getattr(TensorType, bias_dtype.upper())
    operands = layers.x, layers.weights([10, CHANNELS]), None
    layers.c.check("FULLY_CONNECTED", *operands, out=layers.out(), quantized_bias_type=declared)
    layers.assert_matches(on_xnnpack=0)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_narrow_and_per_tensor_weights(dtype):
    layers = Layers(dtype)
    for bits, is_fed in itertools.product((4, 2), (False, True)):
        layers.dense(bits=bits, is_fed=is_fed, asymmetric=True)
    layers.dense(bits=2, per_channel=False)
    layers.conv(bits=4)
    layers.conv(per_channel=False, is_fed=True)
    layers.assert_matches(on_xnnpack=2)


def test_a_computed_shape_does_not_turn_xnnpack_off():
    layers = Layers("float32")
    layers.dense()
    layers.c.check("FILL", layers.c.feed([2, 3]), np.float32(1), out="float32")
    layers.assert_matches(on_xnnpack=1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda layers: layers.dense(sparse=Sparse()),
        lambda layers: layers.depthwise(per_channel=False, zero_point=7),
    ],
    ids=["densified_product", "weights_with_a_zero_point"],
)
def test_a_model_that_xnnpack_fails_on_follows_the_builtin_kernels_throughout(spoil):
    layers = Layers("int8")
    layers.conv()
    spoil(layers)
    layers.assert_matches(on_xnnpack=0)


def test_integer_batch_matmul():
    layers = Layers("int8")
    for zero_point, shape in itertools.product((0, 1), ([CHANNELS, 7], [9, CHANNELS, 7])):
        right = layers.weights(shape, per_channel=False, zero_point=zero_point)
        layers.c.check("BATCH_MATMUL", layers.x, right, out=layers.out(), adj_x=False)
    layers.c.check("BATCH_MATMUL", layers.x, layers.x, out=layers.out(), adj_y=True)
    layers.assert_matches(on_xnnpack=2)


def test_dynamic_range_batch_matmul_with_per_channel_scales():
    layers = Layers("float32")
    for shape, axis in (([CHANNELS, 7], 1), ([7, CHANNELS], 0), ([9, CHANNELS, 7], 2)):
        layers.c.check("BATCH_MATMUL", layers.x, layers.weights(shape, axis), adj_y=axis == 0)
    layers.assert_matches(on_xnnpack=3)


@pytest.mark.parametrize(("shape", "axis"), [([8, 5], 1), ([3, 8, 5], 2), ([3, 8, 5], 0)])
def test_integer_batch_matmul_with_per_channel_scales(shape, axis):
    """LiteRT takes such scales for zero, so the answer is worked out here."""
    c = Case()
    x = c.data([3, 4, 8], "int8", scale=0.02, zero_point=3)
    values, scales = any_weights(c, shape, 8), c.rng.uniform(0.002, 0.006, shape[axis])
    right = c.constant(values, scale=scales, axis=axis)
    c.check("BATCH_MATMUL", x, right, out=c.quantized("int8", 0.03, -1), adj_x=False)
    reals = np.moveaxis(np.moveaxis(values, axis, -1) * scales, -1, axis)
    expected = np.clip((c.arrays[0] - 3.0) * 0.02 @ reals / 0.03 - 1, -128, 127)
    (actual,) = c.compile()(*c.arrays).values()
    np.testing.assert_allclose(actual, expected, atol=0.51)


def blockwise(c, bits=4, block=(1, 32), is_old=False, scale_dtype="float16"):
    scales = c.constant(c.random([8 // block[0], 64 // block[1]], scale_dtype, 0.01, 0.1))
    weights = narrow(c, any_weights(c, [8, 64], bits), bits)
    size = {"blockSize": block[1]} if is_old else {"blockShape": list(block)}
    weights.table.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, -1, **size),
    )
    return weights


def test_blockwise_products():
    c = Case()
    x = c.data([5, 64], low=-1, high=3, open_axes=[0])
    for weights, asymmetric in (
        (blockwise(c), False),
        (blockwise(c, block=(1, 16), is_old=True), False),
        (blockwise(c, block=(2, 32), scale_dtype="float32"), True),
        (blockwise(c, bits=2), False),
        (blockwise(c, bits=8), False),
    ):
        options = {"asymmetric_quantize_inputs": asymmetric, "fused_activation_function": 1}
        c.check("FULLY_CONNECTED", x, weights, c.random([8]), **options)
    stored = c.data([5, 64], "int8", scale=0.02, zero_point=3)
    bias = c.constant(c.random([8], "int32", -500, 500), scale=0.003)
    c.check("FULLY_CONNECTED", stored, blockwise(c), bias, out=c.quantized("int8", 0.05, -2))
    c.assert_matches()


def with_spec(c, x, **spec):
    weights = narrow(c, any_weights(c, [8, 64], 2), 2, scale=c.rng.uniform(0.05, 0.1, 8))
    c.check("FULLY_CONNECTED", x, weights, c.random([8]), quant_spec=list(flexbuffers.Dumps(spec)))


def test_quant_specs():
    c = Case()
    values = c.random([40, 64]) * c.random([40, 1], low=0.1, high=9)
    values[0], values[1, :32] = 0, np.arange(-16, 16) / 2  # Halves, and a block that just fits.
    x = c.feed(values)
    with_spec(c, x, spec="int2_fp32_int4_e8m0_drq", act_dilation=1.0)
    with_spec(c, x, spec="cint2_fp32_int4_e8m0_drq", act_dilation=1.5)
    c.assert_matches()


def test_an_unknown_quant_spec_is_refused_by_name():
    c = Case()
    with_spec(c, c.data([1, 64]), spec="int3_drq", act_dilation=0.0)
    with pytest.raises(relay.UnsupportedOperatorError, match="int3_drq"):
        c.compile()


@pytest.mark.parametrize(
    ("make_weights", "bits", "operator"),
    [
        (lambda c: narrow(c, any_weights(c, [8, 64], 4), 4, scale=[0.1] * 8), 4, "dynamic_dense"),
        (lambda c: narrow(c, any_weights(c, [8, 64], 2), 2, scale=[0.1] * 8), 2, "dynamic_dense"),
        (blockwise, 4, "blockwise_dense"),
    ],
)
def test_narrow_weights_keep_their_width_and_need_not_be_bound(make_weights, bits, operator):
    c = Case()
    c.check("FULLY_CONNECTED", c.data([3, 64]), make_weights(c), None, keep_num_dims=False)
    mod, params = relay.frontend.from_tflite(c.build())
    assert f"qnn_{operator}" in mod.script()
    assert max(value.numpy().nbytes for value in params.values()) == 8 * 64 * bits // 8
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    actual = machine["main"](tvm.runtime.tensor(c.arrays[0]), *params.values())
    (expected,) = c.compile()(*c.arrays).values()
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, atol=1e-5)


def test_nan_spoils_its_own_row_of_a_dynamic_range_product_and_no_other():
    layers = Layers("float32")
    layers.dense()
    layers.dense(is_fed=True)
    model, (x, bias) = layers.c.compile(), layers.c.arrays
    clean = model(x, bias).values()
    x[0, 0, 0, 5] = np.nan
    for spoilt, expected in zip(model(x, bias).values(), clean, strict=True):
        assert np.isnan(spoilt[0]).all()
        np.testing.assert_array_equal(spoilt[1:], expected[1:])


@pytest.mark.parametrize("open_axes", [(), (0, 1, 2)])
def test_the_border_of_a_large_or_open_dynamic_range_image_is_zero(open_axes):
    layers = Layers("float32")
    layers.x = layers.c.data([2, 33, 34, CHANNELS], low=1, high=3, open_axes=open_axes)
    layers.conv()
    layers.conv(size=(1, 1))
    layers.assert_matches(on_xnnpack=2)


def test_millions_of_floats_are_quantised_to_the_same_steps_as_in_litert():
    c = Case()
    values = c.rng.normal(0.7, size=[40_000, 64]).astype("float32")
    values[:1000, 32:] = -values[:1000, :32]  # The zero point of a symmetric range is a tie.
    values[1000], values[1001] = 0, np.arange(64) * 4 + 3
    x, identity = c.feed(values), c.constant(np.eye(64, dtype="int8"), scale=1.0)
    c.check("FULLY_CONNECTED", x, identity, None, keep_num_dims=False)
    for asymmetric in (False, True):
        bias = c.feed(np.zeros(64, "float32"))
        c.check("FULLY_CONNECTED", x, identity, bias, asymmetric_quantize_inputs=asymmetric)
    c.assert_matches()


@pytest.mark.parametrize("gpu", devices.GPU_NAMES)
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_the_portable_lowering_runs_on_the_gpu_schedules(gpu, dtype):
    target = devices.target(gpu)
    layers = Layers(dtype, "int64" if dtype == "int16" else "int32")
    layers.conv()
    layers.dense(bits=4, is_fed=True, asymmetric=True)
    c = layers.c
    if dtype == "float32":
        x = c.data([3, 64])
        c.check("FULLY_CONNECTED", x, blockwise(c), None, keep_num_dims=False)
        with_spec(c, x, spec="cint2_fp32_int4_e8m0_drq", act_dilation=1.5)
    c.kernels = "xnnpack"
    model = relay.compile(c.build(), target, cache=False)
    c.assert_same(model(*c.arrays).values(), c.interpreter()(*c.arrays))


def test_the_formulas_take_vectors():
    real, integer = (tirx.Var("x", f"{dtype}x8") for dtype in ("float32", "int32"))
    for rounding in qnn.Rounding:
        tables = qnn.factor_tables([0.3], rounding)
        factors = [tirx.Var("factor", f"{table.dtype}x8") for table in tables]
        assert dtype_of(qnn.requantize(integer, factors, rounding, -5, 5)) == "int32x8"
    for scheme in (qnn.Scheme.XNNPACK, qnn.Scheme.ASYMMETRIC, qnn.Scheme.SYMMETRIC):
        multiplier, scale, zero_point = qnn.dynamic_range(-real, real, scheme)
        assert dtype_of(qnn.quantize_dynamic(real, multiplier, zero_point, scheme)) == "int8x8"
        result = qnn.dequantize_sum(integer, zero_point, integer, scale, real, real)
        assert dtype_of(result) == "float32x8"
    assert dtype_of(qnn.round_to_int4(real, real, 7.0)) == "float32x8"
    assert dtype_of(qnn.unpack(integer, 1, 4)) == "int32x8"


def test_a_stored_sparse_layer_is_one_kernel_with_its_bias_activation_and_clamp():
    c = Case()
    weights = c.constant(pruned(c, [9, 32], "float32"), Sparse())
    c.check("FULLY_CONNECTED", c.data([3, 32]), weights, c.random([9]), fused_activation_function=1)
    mod, params = relay.frontend.from_tflite(c.build())
    kernels = relay.build(mod, "llvm", params=params).kernels
    assert [len(kernel.variables) for kernel in kernels if kernel.variables] == [4]


@pytest.mark.parametrize(
    "make_table", [blockwise, lambda c: narrow(c, any_weights(c, [8, 64], 4), 4, scale=[0.1] * 8)]
)
def test_a_narrow_embedding_table_keeps_its_width(make_table):
    c = Case()
    c.check("EMBEDDING_LOOKUP", c.feed([7, 0, 2]), make_table(c), out="float32")
    c.assert_matches()
    _, params = relay.frontend.from_tflite(c.build())
    assert max(value.numpy().nbytes for value in params.values()) == 8 * 64 // 2
