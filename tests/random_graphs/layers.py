"""Single operators with random options. Each adds itself to a graph and returns its result."""

import math

import numpy as np

SAME, VALID = 0, 1
CHANNELS = (1, 2, 3, 5, 7, 8, 10, 13, 16, 16, 24, 32, 32, 33, 64)
_MOST_PIXELS = 6000


def fused(g):
    return {"fused_activation_function": g.pick(0, 0, 1, 3)}  # None, RELU or RELU6.


def _geometry(g, x, keeps_size=False, size=None, dilates=True):
    """Size, strides, dilation and padding."""
    image = x.shape[1:3]
    odd = g.pick(1, 2, 3, 4, 5, 7), g.pick(1, 2, 3, 4, 5, 7)
    whole = image if math.prod(image) <= 64 else (3, 3)
    size = size or g.pick((3, 3), (3, 3), (3, 3), (5, 5), (1, 1), odd, odd, whole)
    uneven = g.pick(1, 2, 3, 4), g.pick(1, 2, 3, 5, 9, 17, 40)
    strides = (1, 1) if keeps_size else g.pick((1, 1), (1, 1), (1, 1), (2, 2), (2, 2), uneven)
    wide = g.pick(1, 2, 3, 12), g.pick(1, 2, 5, 12, 36, 100)
    dilation = g.pick(*[(1, 1)] * 4, (2, 2), wide) if dilates and size != (1, 1) else (1, 1)
    fits = all((k - 1) * d < n for k, d, n in zip(size, dilation, image, strict=True))
    return size, strides, dilation, VALID if fits and not keeps_size and g.chance(0.4) else SAME


def _taps(reach, size, strides, dilation, padding):
    """[2, N, H, W, C, kernel height, kernel width]"""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    widths = [(0, 0)] * 5
    if padding == SAME:
        for axis, (span, stride) in enumerate(zip(spans, strides, strict=True), 2):
            total = max((reach.shape[axis] - 1) // stride * stride + span - reach.shape[axis], 0)
            widths[axis] = total // 2, total - total // 2
    view = np.lib.stride_tricks.sliding_window_view(np.pad(reach, widths), spans, axis=(2, 3))
    return view[:, :, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]


def _window_options(strides, dilation, padding):
    names = ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor", "padding")
    return dict(zip(names, (*strides, *dilation, padding), strict=True))


def _connect(subscripts, *masks):
    return np.einsum(subscripts, *(mask.astype("float32") for mask in masks), optimize=True) > 0


def conv(g, x, channels=None, size=None, keeps_size=False):
    size, *window = _geometry(g, x, keeps_size, size)
    shape = (channels or g.pick(*CHANNELS), *size, x.channels)
    weights, bias, kept, note = g.weights(x, shape)
    reach = _connect("knhwcyx,koyxc->knhwo", _taps(x.reach, size, *window), kept)
    options = _window_options(*window) | fused(g)
    reach |= g.rounded(x, (1, 2, 3))
    return g.op("CONV_2D", x, weights, bias, reach=reach, note=note, **options)


def pointwise(g, x, channels=None):
    return conv(g, x, channels, (1, 1), keeps_size=True)


def depthwise(g, x, keeps_size=False, is_whole=False):
    whole = x.shape[1:3], (1, 1), (1, 1), VALID
    size, *window = whole if is_whole else _geometry(g, x, keeps_size)
    multiplier = 1 if keeps_size or x.channels > 16 else g.pick(1, 1, 1, 2, 3)
    shape = (1, *size, x.channels * multiplier)
    weights, bias, kept, note = g.weights(x, shape, axis=3, may_prune=g.chance(0.2))
    taps = _taps(np.repeat(x.reach, multiplier, -1), size, *window)
    reach = _connect("knhwcyx,kyxc->knhwc", taps, kept[:, 0]) | g.rounded(x, (1, 2, 3))
    options = _window_options(*window) | fused(g) | {"depth_multiplier": multiplier}
    return g.op("DEPTHWISE_CONV_2D", x, weights, bias, reach=reach, note=note, **options)


def transposed_conv(g, x):
    batch, height, width, _ = x.shape
    if math.prod(x.shape[:3]) * 4 > _MOST_PIXELS or g.open_axes or g.numbers.weights == "int4":
        return conv(g, x)
    size, stride, channels = g.pick(2, 3, 4), g.pick(1, 2, 2), g.pick(*CHANNELS[:-2])
    weights, bias, kept, note = g.weights(x, (channels, size, size, x.channels))
    extents = [(n - 1) * stride + size for n in (height, width)]
    reach = np.zeros((2, batch, *extents, channels), bool)
    for row, column in np.ndindex(size, size):
        places = reach[:, :, row::stride, column::stride][:, :, :height, :width]
        places |= _connect("knhwc,koc->knhwo", x.reach, kept[:, :, row, column])
    reach |= g.rounded(x, (1, 2, 3))
    operands = list(reach.shape[1:]), weights, x, bias
    options = {"padding": VALID, "stride_h": stride, "stride_w": stride}
    return g.op("TRANSPOSE_CONV", *operands, reach=reach, note=note, **options)


def pool(g, x):
    size, strides, dilation, padding = _geometry(g, x, size=g.pick(None, (2, 2)), dilates=False)
    return g.op(
        g.pick("MAX_POOL_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
        x,
        reach=_taps(x.reach, size, strides, dilation, padding).any((5, 6)),
        like=x,
        padding=padding,
        stride_h=strides[0],
        stride_w=strides[1],
        filter_height=size[0],
        filter_width=size[1],
    )


def mean(g, x, keep_dims=None):
    keep_dims = g.chance(0.5) if keep_dims is None else keep_dims
    reach = x.reach.any((2, 3), keepdims=keep_dims)
    return g.op("MEAN", x, [1, 2], reach=reach, keep_dims=keep_dims)


def pad(g, x, channels=None):
    """By `channels` at the end of the last axis, or else at random."""
    widths = [[0, 0], [0, 0], [0, 0], [0, channels or 0]]
    if channels is None:
        for axis in g.pick((1, 2), (1, 2), (3,), (1, 2, 3)):
            widths[axis] = g.rng.integers(0, 4, 2).tolist()
    return g.op("PAD", x, widths, reach=np.pad(x.reach, [(0, 0), *widths]), like=x)


def resize(g, x, opcode=None):
    factor = g.pick(2, 2, 2, 3, 1.4, 0.6) if math.prod(x.shape[:3]) * 9 < _MOST_PIXELS else 0.6
    size = [max(int(n * factor), 1) for n in x.shape[1:3]]
    corners, centres = g.pick((False, False), (True, False), (False, True))
    reach = x.reach
    for axis, new in enumerate(size, 2):
        # Every mode reads within this distance of the plain ratio.
        old = reach.shape[axis]
        near = abs(np.arange(new)[:, None] * old / new - np.arange(old)) <= 2 + old / new
        reach = np.moveaxis(_connect("...o,no->...n", np.moveaxis(reach, axis, -1), near), -1, axis)
    opcode = opcode or g.pick("RESIZE_BILINEAR", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    return g.op(
        opcode, x, size, reach=reach, like=x, align_corners=corners, half_pixel_centers=centres
    )


def depth_to_space(g, x):
    if g.numbers.activations == "int16" or math.prod(x.shape[:3]) * 4 > _MOST_PIXELS:
        return pool(g, x)
    x = pointwise(g, x, 4 * g.pick(1, 3, 8))
    n, h, w, c = x.shape
    reach = x.reach.reshape(2, n, h, w, 2, 2, c // 4).swapaxes(3, 4).reshape(2, n, 2 * h, 2 * w, -1)
    return g.op("DEPTH_TO_SPACE", x, reach=reach, like=x, block_size=2)


def _unit_range(g, is_signed):
    """The scale and zero point that the quantisation spec fixes for [0, 1] or [-1, 1]."""
    dtype = g.numbers.activations
    if dtype == "int16":
        return 1 / 32768, 0
    return (1 + is_signed) / 256, 128 * (is_signed - (dtype == "int8"))


def activation(g, x, opcode=None):
    choices = ["RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH"]
    choices += ["HARD_SWISH", "PRELU"] * (g.numbers.activations != "int16") + ["GELU"] * g.is_float
    opcode = opcode or g.pick(*choices)
    operands = [g.constant((x.channels,))] if opcode == "PRELU" else []
    options = {"alpha": 0.2} if opcode == "LEAKY_RELU" else {}
    fixed = _unit_range(g, opcode == "TANH") if opcode in ("LOGISTIC", "TANH") else None
    return g.op(opcode, x, *operands, reach=x.reach, fixed=fixed, **options)


def softmax(g, x):
    reach = np.broadcast_to(x.reach.any(-1, keepdims=True), x.reach.shape)
    return g.op("SOFTMAX", x, reach=reach, fixed=_unit_range(g, False), beta=1.0)


def binary(g, x, y, opcode=None):
    opcode = opcode or g.pick("ADD", "ADD", "ADD", "SUB", "MUL")
    g.squarings += opcode == "MUL"
    reach = x.reach | y.reach.reshape(2, *[1] * (len(x.shape) - len(y.shape)), *y.shape)
    options = fused(g) | ({} if opcode == "MUL" else {"pot_scale_int16": False})
    return g.op(opcode, *g.pick((x, y), (x, y), (y, x)), reach=reach, **options)


def concatenate(g, x, y):
    # LiteRT wants one quantisation for all, so `y` is made as a view of `x`'s.
    y.tensor.table.quantization = x.tensor.table.quantization
    return g.op(
        "CONCATENATION", x, y, reach=np.concatenate([x.reach, y.reach], -1), like=x, axis=-1
    )


def reshape(g, x, *extents):
    reach = x.reach.reshape(2, x.shape[0], *extents)
    return g.op("RESHAPE", x, [-1, *reach.shape[2:]], reach=reach, like=x)


def dense(g, x, units=None):
    shape = (units or g.pick(*CHANNELS, 64, 100, 128), x.channels)
    weights, bias, kept, note = g.weights(x, shape, is_matrix=True)
    reach = _connect("k...c,koc->k...o", x.reach, kept) | g.rounded(x, [len(x.shape) - 1])
    options = fused(g) | {"keep_num_dims": len(x.shape) > 2}
    if g.numbers.is_dynamic:
        options["asymmetric_quantize_inputs"] = g.chance(0.7)
    bias = None if g.chance(0.2) and "sparse" not in note else bias
    return g.op("FULLY_CONNECTED", x, weights, bias, reach=reach, note=note, **options)


def scatter(g, x, width):
    """Each element of a matrix goes to a random place in a row of `width` zeros."""
    rows, count = x.shape
    places = [(r, int(c)) for r in range(rows) for c in g.rng.choice(width, count, replace=False)]
    places = np.int32(sorted(places))
    values = g.op("RESHAPE", x, [-1], reach=x.reach.reshape(2, -1))
    reach = np.zeros((2, rows, width), bool)
    reach[:, *places.T] = values.reach
    return g.op(
        "SPARSE_TO_DENSE", g.builder.constant(places), [rows, width], values, 0.0, reach=reach
    )


def row_sums(g, x):
    return g.op("SUM", x, [-1], reach=x.reach.any(-1, keepdims=True), keep_dims=True)


def matmul(g, x, y, adj_y):
    """Of two run-time tensors, [N, rows, depth] and [N, depth, columns] or its transpose."""
    columns = y.reach.any(3 if adj_y else 2)[:, :, None]
    g.squarings += 1
    fixed = None if g.is_float else (x.scale * math.sqrt(x.channels), None)
    reach = x.reach.any(3, keepdims=True) | columns
    return g.op("BATCH_MATMUL", x, y, reach=reach, fixed=fixed, adj_y=adj_y)
