"""Small networks built twice in step: as a Relax graph, and in NumPy as the expected answer."""

from dataclasses import dataclass

import numpy as np
import scipy.special
from tvm import relax

import relay_sparse as relay
from relay_sparse.ops import qnn
from relay_sparse.ops.activation import hard_swish
from relay_sparse.ops.registry import as_tensor
from tests import devices


@dataclass
class Value:
    expr: relax.Expr
    array: np.ndarray

    def __post_init__(self):
        self.expr = as_tensor(self.expr)

    @property
    def channels(self):
        return self.array.shape[-1]


def windows(array, size, strides, dilation, padding, fill=0):
    """[N, H, W, C, kh, kw]"""
    top, left, bottom, right = padding
    padded = np.pad(array, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    span = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]


def convolve(array, weights, groups, strides, dilation, padding):
    taps = windows(array, weights.shape[1:3], strides, dilation, padding)
    if groups == 1:
        return np.einsum("nhwcyx,oyxc->nhwo", taps, weights, optimize=True)
    repeated = np.repeat(taps, len(weights) // groups, axis=3)
    return np.einsum("nhwcyx,cyx->nhwc", repeated, weights[..., 0])


ACTIVATIONS = {
    "relu": (relax.op.nn.relu, lambda x: np.maximum(x, 0)),
    "relu6": (lambda x: relax.op.clip(x, 0.0, 6.0), lambda x: np.clip(x, 0, 6)),
    "leaky": (lambda x: relax.op.nn.leakyrelu(x, 0.2), lambda x: np.where(x > 0, x, 0.2 * x)),
    "sigmoid": (relax.op.sigmoid, scipy.special.expit),
    "tanh": (relax.op.tanh, np.tanh),
    "silu": (relax.op.nn.silu, lambda x: x * scipy.special.expit(x)),
    "gelu": (relax.op.nn.gelu, lambda x: x * scipy.special.ndtr(x)),
    "gelu_tanh": (
        relax.op.nn.gelu_tanh,
        lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ),
    "hard_swish": (hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
}


class Network:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.params, self.inputs = [], []

    def input(self, shape, dtype="float32", open_batch=False):
        if dtype == "float32":
            array = self.random.standard_normal(shape).astype(dtype)
        else:
            array = self.random.integers(0, 256, shape).astype(dtype)
        declared = [None, *shape[1:]] if open_batch else shape
        self.params.append(relay.var(f"x{len(self.params)}", shape=declared, dtype=dtype))
        self.inputs.append(array)
        return Value(self.params[-1], array.astype(np.float64 if dtype == "float32" else np.int64))

    def weights(self, shape, density=1.0):
        fan_in = np.prod(shape[1:]) * density
        values = self.random.standard_normal(shape) * (self.random.random(shape) < density)
        return (values / np.sqrt(max(fan_in, 1))).astype(np.float32)

    def conv(
        self,
        x,
        channels=None,
        size=(1, 1),
        strides=(1, 1),
        dilation=(1, 1),
        padding=None,
        density=1.0,
        multiplier=1,
    ):
        """Depthwise if `channels` is None."""
        groups, shape, options = _geometry(
            x, channels, size, strides, dilation, padding, multiplier
        )
        weights = self.weights(shape, density)
        expr = relax.op.nn.conv2d(
            x.expr,
            relax.const(weights),
            groups=groups,
            data_layout="NHWC",
            kernel_layout="OHWI",
            **options,
        )
        return self.bias(Value(expr, convolve(x.array, weights, groups, **options)))

    def quantized_conv(
        self,
        x,
        zero_points,
        channels=None,
        size=(1, 1),
        strides=(1, 1),
        dilation=(1, 1),
        padding=None,
        density=1.0,
    ):
        groups, shape, options = _geometry(x, channels, size, strides, dilation, padding, 1)
        dtype = str(x.expr.ty.dtype)
        limits, centre = np.iinfo(dtype), 131 * (dtype == "uint8")
        centred = self.random.integers(-120, 120, shape) * (self.random.random(shape) < density)
        bias = self.random.integers(-500, 500, shape[0]).astype(np.int32)
        scale = (self.random.uniform(0.5, 1, shape[0]) / (100 * np.sqrt(centred[0].size))).astype(
            np.float32
        )
        expr = qnn.conv2d(
            x.expr,
            (centred + centre).astype(dtype),
            bias,
            scale,
            groups=groups,
            input_zero_point=zero_points[0],
            weight_zero_point=centre,
            output_zero_point=zero_points[1],
            bounds=(limits.min + 3, limits.max),
            **options,
        )
        totals = convolve(x.array - zero_points[0], centred, groups, **options) + bias
        rounded = np.rint(totals.astype(np.float32) * scale).astype(np.int64)
        return Value(expr, np.clip(rounded + zero_points[1], limits.min + 3, limits.max))

    def quantized_add(self, a, b, zero_point):
        limits = np.iinfo(str(a.expr.ty.dtype))
        expr = qnn.add(a.expr, b.expr, (600, 400), -777, 10, zero_point, (limits.min, limits.max))
        total = ((a.array * 600 + b.array * 400 - 777) >> 10) + zero_point
        return Value(expr, np.clip(total, limits.min, limits.max))

    def dense(self, x, units, density=1.0, weights=None):
        weights = self.weights((units, x.channels), density) if weights is None else weights
        expr = relax.op.matmul(x.expr, relax.op.permute_dims(relax.const(weights)))
        return self.bias(Value(expr, x.array @ weights.T))

    def bias(self, x):
        bias = self.random.standard_normal(x.channels).astype(np.float32) / 4
        return Value(x.expr + relax.const(bias), x.array + bias)

    def prelu(self, x):
        slopes = self.random.standard_normal(x.channels).astype(np.float32)
        expr = relax.op.nn.prelu(x.expr, relax.const(slopes), axis=3)
        return Value(expr, np.where(x.array > 0, x.array, x.array * slopes))

    def build(self, outputs, target="llvm", threads=2):
        return relay.build(
            relay.Function(self.params, [out.expr for out in outputs]), target, threads=threads
        )

    def check(self, *outputs, target="llvm", threads=2):
        """Build, run twice and compare; returns the library."""
        library = self.build(outputs, target, threads)
        module = relay.graph_executor.GraphModule(library["default"](devices.device(target)))
        for number, array in enumerate(self.inputs):
            module.set_input(number, array)
        for _ in range(2):
            module.run()
            assert_outputs([module.get_output(i).numpy() for i in range(len(outputs))], outputs)
        return library


def assert_outputs(results, outputs):
    for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
        tolerance = 2e-5 * np.abs(output.array).max() if result.dtype.kind == "f" else 0
        assert result.shape == output.array.shape
        np.testing.assert_allclose(
            result, output.array, atol=tolerance, rtol=0, err_msg=f"output {number}"
        )


def _geometry(x, channels, size, strides, dilation, padding, multiplier):
    if padding is None:
        padding = [(n - 1) * d // 2 for n, d in zip(size, dilation, strict=True)] * 2
    groups = 1 if channels else x.channels
    shape = (channels or x.channels * multiplier, *size, x.channels // groups)
    return groups, shape, {"strides": strides, "dilation": dilation, "padding": tuple(padding)}


def activate(x, name):
    operator, function = ACTIVATIONS[name]
    return Value(operator(x.expr), function(x.array))


def add(a, b):
    return Value(a.expr + b.expr, a.array + b.array)


def multiply(a, b):
    return Value(a.expr * b.expr, a.array * b.array)


def pad(x, widths, fill=0):
    expr = relax.op.nn.pad(x.expr, np.ravel(widths).tolist(), pad_value=fill)
    return Value(expr, np.pad(x.array, widths, constant_values=fill))


def reshape(x, shape):
    return Value(relax.op.reshape(x.expr, shape), x.array.reshape(shape))


def pool(x, kind, size, strides, padding=(0, 0, 0, 0)):
    operator = relax.op.nn.max_pool2d if kind == "max" else relax.op.nn.avg_pool2d
    taps = windows(x.array, size, strides, (1, 1), padding, np.nan)
    array = (np.nanmax if kind == "max" else np.nanmean)(taps, axis=(4, 5))
    return Value(operator(x.expr, size, strides, padding, layout="NHWC"), array)


def resize(x, size, mode):
    array = x.array
    for axis, new in zip((1, 2), size, strict=True):
        old, steps = array.shape[axis], np.arange(new)
        at = {
            "half_pixel": (steps + 0.5) * old / new - 0.5,
            "align_corners": steps * (old - 1) / max(new - 1, 1),
            "asymmetric": steps * old / new,
        }[mode]
        array = np.apply_along_axis(
            lambda line, at=at: np.interp(at, np.arange(len(line)), line), axis, array
        )
    return Value(
        relax.op.image.resize2d(x.expr, size, layout="NHWC", coordinate_transformation_mode=mode),
        array,
    )


def depth_to_space(x, block):
    batch, height, width, channels = x.array.shape
    split = [batch, height, width, block, block, channels // block**2]
    order, merged = [0, 1, 3, 2, 4, 5], [batch, height * block, width * block, channels // block**2]
    expr = relax.op.reshape(relax.op.permute_dims(relax.op.reshape(x.expr, split), order), merged)
    return Value(expr, x.array.reshape(split).transpose(order).reshape(merged))


def every_layer(net):
    """One of each CPU kernel, for checking an instruction set."""
    stem = activate(net.conv(net.input((1, 44, 38, 3)), 12, (3, 3), (2, 2)), "relu6")
    wide = activate(net.conv(stem, 40, density=0.3), "hard_swish")
    block = add(net.conv(net.conv(wide, size=(3, 3)), 12, density=0.3), stem)
    small = net.conv(net.conv(pool(block, "max", (2, 2), (2, 2)), size=(5, 5), strides=(2, 2)), 20)
    large = resize(small, (12, 10), "half_pixel")
    units = activate(net.dense(net.input((7, 33)), 21), "gelu")
    eight_bit = net.quantized_conv(net.input((1, 18, 17, 5), "int8"), (3, -5), 14)
    eight_bit = net.quantized_conv(
        net.quantized_conv(eight_bit, (-5, 2), size=(3, 3)), (2, 0), 6, density=0.2
    )
    best = Value(relay.argmax(block.expr, axis=3), block.array.argmax(axis=3))
    return [large, net.dense(units, 30, density=0.1), eight_bit, best]
