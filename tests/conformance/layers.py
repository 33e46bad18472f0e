"""Models of convolutions, products, pooling and resizing. Each function fills a `Case`."""

import itertools
import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite import ActivationFunctionType as Activation
from tflite import Padding

from models.builder import Sparse

GEOMETRIES = [
    {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1},
    {"padding": Padding.SAME, "stride_h": 2, "stride_w": 3},
    {"padding": Padding.VALID, "stride_h": 2, "stride_w": 1},
]
RESIZE_MODES = [{"align_corners": False}, {"align_corners": True}, {"half_pixel_centers": True}]


def as_image(tensor):
    """XNNPACK takes a convolution only if the file gives its result four axes."""
    tensor.table.shape = [1, 1, 1, 1]
    return tensor


def layers(c, x, weights, bias, out, transposed=True):
    """`x` has shape [2, 7, 8, 6]. The other arguments make each layer's operands."""
    relu6 = {"fused_activation_function": Activation.RELU6}
    for geometry in GEOMETRIES[1:]:
        w = weights([5, 3, 2, 6], 0)
        c.check("CONV_2D", x, w, bias(w, 5), out=out(), **geometry, **relu6)
    w = weights([1, 3, 3, 12], 3)
    dilated = {**GEOMETRIES[0], "dilation_h_factor": 2, "depth_multiplier": 2}
    c.check("DEPTHWISE_CONV_2D", x, w, bias(w, 12), out=out(), **dilated)
    w = weights([9, 6], 0)
    c.check("FULLY_CONNECTED", x, w, bias(w, 9), out=out(), keep_num_dims=True, **relu6)
    c.check("FULLY_CONNECTED", x, weights([7, 48], 0), None, out=out(), keep_num_dims=False)
    if transposed:
        w = weights([4, 3, 4, 6], 0)
        c.check("TRANSPOSE_CONV", [2, 14, 23, 4], w, x, bias(w, 4), out=out(), **GEOMETRIES[1])


def pools(c, x, opcodes=("AVERAGE_POOL_2D", "MAX_POOL_2D")):
    for opcode, geometry in itertools.product(opcodes, GEOMETRIES[1:]):
        c.check(opcode, x, filter_height=3, filter_width=4, fused_activation_function=1, **geometry)
    c.check(opcodes[0], x, filter_height=2, filter_width=2, **GEOMETRIES[0])


def float_layers(c, open_axes=()):
    x = c.data([2, 7, 8, 6], open_axes=open_axes)
    layers(
        c,
        x,
        lambda shape, _: c.random(shape),
        lambda _, n: c.random([n]),
        lambda: "float32",
        transposed=not open_axes,
    )
    pools(c, x, ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"))


def float_layers_of_open_size(c):
    float_layers(c, open_axes=[0, 1, 2])


def float_layer_forms(c):
    x = c.data([2, 7, 8, 6])
    c.check("CONV_2D", x, c.random([4, 3, 3, 3]), c.random([4]), **GEOMETRIES[0])
    c.check("CONV_2D", x, c.random([4, 8, 3, 6]), c.random([4]), **GEOMETRIES[2])
    c.check("CONV_2D", x, c.data([4, 1, 1, 6]), c.data([4]), **GEOMETRIES[0])
    c.check(
        "DEPTHWISE_CONV_2D",
        x,
        c.data([1, 3, 3, 6]),
        c.data([6]),
        depth_multiplier=1,
        **GEOMETRIES[1],
    )
    c.check(
        "TRANSPOSE_CONV", [2, 16, 10, 3], c.data([3, 3, 3, 6]), x, out="float32", **GEOMETRIES[2]
    )
    c.check(
        "TRANSPOSE_CONV",
        c.feed([2, 13, 24, 3]),
        c.random([3, 1, 2, 6]),
        x,
        out="float32",
        **GEOMETRIES[1],
    )
    c.check("LOCAL_RESPONSE_NORMALIZATION", x, radius=2, bias=1.5, alpha=0.3, beta=0.75)
    volume, strides = c.data([1, 4, 5, 6, 2]), {"stride_d": 2, **GEOMETRIES[1]}
    c.check("CONV_3D", volume, c.random([2, 3, 2, 2, 3]), c.random([3]), **strides)
    c.check(
        "CONV_3D_TRANSPOSE",
        [1, 8, 9, 18, 3],
        c.random([2, 3, 2, 3, 2]),
        volume,
        c.random([3]),
        out="float32",
        **strides,
    )
    c.check("BATCH_MATMUL", c.data([2, 1, 3, 4]), c.data([5, 4, 6]), adj_x=False)
    c.check("BATCH_MATMUL", c.data([2, 4, 3]), c.random([6, 4]), adj_x=True, adj_y=True)


def activations_pass_nan(c):
    c.kernels = "xnnpack"
    values = c.random([1, 4, 5, 16], low=-8, high=8)
    values[0, 1, 2, 3] = np.nan
    x, flat = c.feed(values), c.feed(values.ravel())
    for opcode in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
        c.check(opcode, flat)
    for activation in (Activation.RELU, Activation.RELU6):
        fused = {"fused_activation_function": activation}
        image = {**fused, **GEOMETRIES[0]}
        weights, bias = c.random([16, 1, 1, 16]), c.random([16])
        c.check("CONV_2D", x, weights, bias, out=as_image(c.tensor()), **image)
        c.check("MAX_POOL_2D", x, filter_height=2, filter_width=2, **image)
        c.check("FULLY_CONNECTED", x, weights[:, 0, 0], bias, **fused)
        c.check("ADD", flat, flat, **fused)


def mediapipe_layers(c):
    c.kernels = "xnnpack"  # Only the delegate knows this operator.
    x = c.data([1, 5, 4, 3])
    for padding, taps, size in ((1, 2, [10, 8]), (1, 4, [10, 8]), (2, 3, [11, 9])):
        operands = x, c.random([2, taps, taps, 3]), c.random([2])
        options = struct.pack("<3i", padding, 2, 2)
        c.check(
            "Convolution2DTransposeBias", *operands, out=c.tensor([1, *size, 2]), custom=options
        )


def resizing(c):
    x = c.data([2, 5, 7, 3])
    for opcode in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for mode, size in itertools.product(RESIZE_MODES, ([11, 4], [1, 14])):
            c.check(opcode, x, size, **mode)
        c.check(opcode, x, [10, 28], half_pixel_centers=False)
        c.check(opcode, x, [15, 49], half_pixel_centers=True)
        for mode in RESIZE_MODES:
            c.check(opcode, x, c.feed([9, 3]), **mode)
    c.check(
        "RESIZE_BILINEAR",
        c.data([1, 5, 7, 3], "int8", scale=0.1),
        [11, 4],
        slack=1,
        align_corners=True,
    )


def integer_resizing(c):
    for dtype, mode in itertools.product(("int8", "uint8", "int16"), RESIZE_MODES):
        x, size = c.data([1, 5, 7, 3], dtype, scale=0.1), c.op("NEG", [-13, -4])
        c.check("RESIZE_BILINEAR", x, size, slack=dtype == "uint8", **mode)


def integer_layers(c, dtype, per_channel):
    unit, middle = (256, 0) if dtype == "int16" else (1, 128 * (dtype == "uint8"))
    scale, offset = 0.02 / unit, int(dtype != "int16")
    x = c.data([2, 7, 8, 6], dtype, scale=scale, zero_point=middle - 11 * offset)

    def weights(shape, axis):
        if dtype == "uint8":
            return c.constant(c.random(shape, dtype), scale=0.004, zero_point=121)
        scales = c.rng.uniform(0.002, 0.006, shape[axis] if per_channel else 1)
        return c.constant(c.random(shape, "int8", -127), scale=scales, axis=axis)

    def bias(w, count):
        values = c.random([count], "int64" if dtype == "int16" else "int32", -5000, 5000)
        return c.constant(values, scale=w.table.quantization.scale * np.float32(scale))

    def out():
        return as_image(c.quantized(dtype, 0.05 / unit, middle + 6 * offset))

    layers(c, x, weights, bias, out)
    pools(c, x)


def int8_layers(c):
    integer_layers(c, "int8", per_channel=True)
    a = c.data([2, 5, 40], "int8", scale=0.02, zero_point=3)
    b = c.data([2, 40, 30], "int8", scale=0.01, zero_point=-5)
    c.check("BATCH_MATMUL", a, b, out=c.quantized("int8", 0.1, 2), adj_x=False)


def uint8_layers(c):
    integer_layers(c, "uint8", per_channel=False)


def int16_layers(c):
    integer_layers(c, "int16", per_channel=True)


def hybrid_layers(c):
    x = c.data([2, 7, 8, 6], low=-1, high=3)

    def weights(shape, axis, per_channel=True):
        scales = c.rng.uniform(0.002, 0.006, shape[axis] if per_channel else 1)
        return c.constant(c.random(shape, "int8", -127), scale=scales, axis=axis)

    layers(c, x, weights, lambda _, n: c.random([n]), lambda: as_image(c.tensor()))
    c.check("CONV_2D", x, weights([5, 3, 3, 6], 0, False), c.random([5]), **GEOMETRIES[0])
    c.check("FULLY_CONNECTED", x, weights([7, 48], 0, False), None, asymmetric_quantize_inputs=True)
    c.check("BATCH_MATMUL", x, weights([6, 5], 0, False), adj_x=False)


def narrow_weights(c):
    x, ids = c.data([3, 32], "int8", scale=0.02, zero_point=-3), c.feed([4, 0, 2])
    for kind, bits in ((schema.TensorType.INT4, 4), (schema.TensorType.INT2, 2)):
        w = c.constant(c.random([5, 4 * bits], "int8"), scale=c.rng.uniform(0.02, 0.06, 5))
        w.table.type, w.table.shape = kind, [5, 32]
        c.check("FULLY_CONNECTED", x, w, None, out=c.quantized("int8", 0.04), keep_num_dims=False)
        c.check("EMBEDDING_LOOKUP", ids, w, out="float32")


def blockwise_weights(c):
    scales = c.constant(c.random([6, 2], "float16", 0.01, 0.1))
    w = c.constant(c.random([6, 32], "int8"))
    w.table.type, w.table.shape = schema.TensorType.INT4, [6, 64]
    w.table.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, -1, 32),
    )
    c.check("FULLY_CONNECTED", c.data([3, 64]), w, c.random([6]), keep_num_dims=False)
    c.check("EMBEDDING_LOOKUP", c.feed([4, 0, 2]), w, out="float32")


def pruned(c, shape, dtype, block=1):
    kept = np.repeat(c.rng.random([*shape[:-1], shape[-1] // block]) < 0.3, block, axis=-1)
    return np.where(kept, c.random(shape, dtype, -127 if dtype == "int8" else None), 0).astype(
        dtype
    )


def sparse_weights(c):
    values = c.random([3, 32])
    values[0, :2], values[1, 5] = np.inf, -np.inf  # Absent weights must not turn these into NaN.
    x, blocks = c.feed(values), Sparse("dsd", blocks={1: 4})
    c.check(
        "FULLY_CONNECTED",
        x,
        c.constant(pruned(c, [9, 32], "float32"), Sparse()),
        None,
        keep_num_dims=False,
    )
    x = c.data([2, 3, 32])
    w = c.constant(pruned(c, [9, 32], "float32", 4), blocks)
    c.check("FULLY_CONNECTED", x, w, c.random([9]), keep_num_dims=True, fused_activation_function=1)
    w = c.constant(pruned(c, [40, 32], "int8", 16), Sparse("dsd", blocks={1: 16}), scale=0.004)
    c.check("FULLY_CONNECTED", x, w, c.random([40]), keep_num_dims=False)
    stored = c.data([30, 32], "int8", scale=0.02, zero_point=4)
    c.check(
        "FULLY_CONNECTED", stored, w, None, out=c.quantized("int8", 0.03, -3), keep_num_dims=False
    )
    half = c.constant(pruned(c, [8, 1, 1, 32], "float16"), Sparse("ddds", index_dtype="uint8"))
    w = c.op("DEQUANTIZE", c.op("DENSIFY", half), out=c.tensor([8, 1, 1, 32]))
    c.check("CONV_2D", c.data([1, 3, 3, 32]), w, c.random([8]), **GEOMETRIES[0])
