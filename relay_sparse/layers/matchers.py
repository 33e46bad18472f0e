"""Find the layers of a graph, each with its padding, bias, activations and residual add folded in.

This only matches; each target decides which layers it writes kernels for.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from tvm import relax

from ..ir.graph import Graph, Var, dtype_name, shape_of
from ..kernels import qnn
from ..kernels.scalars import product, static, static_shape
from .epilogues import extents_of, image_of, match_step, zero_padding
from .kinds import Image, Kind, Layer, Quantization, Window


def find_layers(graph: Graph) -> list[Layer]:
    """The layers, in the order of their results. No operator belongs to two."""
    layers, taken = [], set[Var]()
    for var in graph.values:
        match = _MATCHERS.get(graph.op_name(var), _elementwise)
        if (
            var not in taken
            and (layer := match(graph, var))
            and isinstance(layer.source, relax.Var)
        ):
            layers.append(_with_epilogue(graph, layer, taken))
    return sorted(layers, key=lambda layer: graph.position(layer.result))


def _with_epilogue(graph: Graph, layer: Layer, taken: set[Var]) -> Layer:
    stores_as_is = layer.kind in (Kind.GLOBAL_MEAN, Kind.DEPTH_TO_SPACE)
    while not stores_as_is and (user := graph.sole_user(layer.result)) is not None:
        step = None if user in taken else match_step(graph, user, layer.result, layer.output)
        if step is None or (step.tensor is not None and _is_made_later(graph, step.tensor, layer)):
            break
        takes_bias = layer.weights is not None and layer.bias is None and not layer.steps
        if takes_bias and step.per_channel is not None and graph.op_name(user) == "add":
            layer = replace(layer, bias=step.per_channel, result=user)
        else:
            layer = replace(layer, steps=(*layer.steps, step), result=user)
        if graph.op_name(user) == "sparse.qnn_add" and layer.quantization:
            layer = replace(layer, result_zero_point=graph.values[user].attrs.output_zero_point)
        taken.add(user)
    return layer


def _is_made_later(graph: Graph, tensor: Var, layer: Layer) -> bool:
    """Whether a shortcut's add had better go to the convolution that computes its other side."""
    return (
        layer.weights is None
        and layer.kind != Kind.ELEMENTWISE
        and graph.position(tensor) > graph.position(layer.anchor)
    )


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def _windowed(
    graph: Graph, var: Var, kind: Kind, window: Window, zero: float | None, **fields: Any
) -> Layer | None:
    """A layer over `var`'s first argument; padding with `zero` that made it joins the window."""
    source = graph.values[var].args[0]
    widths = None if zero is None else zero_padding(graph, source, zero)
    if widths and not any(widths[:2] + widths[6:]):
        added = (widths[2], widths[4], widths[3], widths[5])
        window = replace(window, padding=_ints(np.add(window.padding, added)))
        source = graph.values[source].args[0]
    before, after = image_of(source), image_of(var)
    return (
        Layer(kind, var, source, var, before, after, window, **fields) if before and after else None
    )


def _convolution(
    graph: Graph, var: Var, weights: np.ndarray, zero: float, **fields: Any
) -> Layer | None:
    call = graph.values[var]
    attrs, image = call.attrs, image_of(call.args[0])
    if image is None or attrs.groups not in (1, image.channels):
        return None
    window = Window(
        weights.shape[1:3], _ints(attrs.strides), _ints(attrs.dilation), _ints(attrs.padding)
    )
    kind = Kind.CONV if attrs.groups == 1 else Kind.DEPTHWISE
    return _windowed(
        graph, var, kind, window, zero, weights=weights.reshape(len(weights), -1), **fields
    )


def _conv2d(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, weights = call.attrs, graph.constant(call.args[1])
    is_plain = (attrs.data_layout, attrs.out_layout) == ("NHWC", "NHWC") and len(
        attrs.kernel_layout
    ) == 4
    if weights is None or not is_plain or {dtype_name(var), str(weights.dtype)} != {"float32"}:
        return None
    return _convolution(
        graph, var, weights.transpose([attrs.kernel_layout.index(axis) for axis in "OHWI"]), 0
    )


def _is_8_bit(*values: relax.Expr) -> bool:
    return all(dtype_name(value) in ("int8", "uint8") for value in values)


def _centred(graph: Graph, call: relax.Call) -> tuple[np.ndarray, Quantization] | None:
    """The constant 8-bit weights of a layer less their zero point, and how to sum over them."""
    weights = graph.constant(call.args[1])
    if weights is None or not _is_8_bit(*call.args[:2]):
        return None
    is_int8 = (
        dtype_name(call.args[0]) == weights.dtype == "int8" and not call.attrs.weight_zero_point
    )
    centred = weights.astype(np.int16) - call.attrs.weight_zero_point
    return centred, Quantization(is_int8, call.attrs.input_zero_point)


def _quantized_conv2d(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, found, (bias, scale) = (
        call.attrs,
        _centred(graph, call),
        map(graph.constant, call.args[2:]),
    )
    if found is None or bias is None or scale is None:
        return None
    zero_point, bounds = attrs.output_zero_point, qnn.centred_bounds(attrs)
    return _convolution(
        graph,
        var,
        found[0],
        attrs.input_zero_point,
        bias=bias,
        quantization=replace(found[1], output_zero_point=zero_point, scale=scale, bounds=bounds),
        result_zero_point=zero_point,
    )


def _quantized_conv2d_sums(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    if call.attrs.groups != 1 or (found := _centred(graph, call)) is None:
        return None
    return _convolution(graph, var, found[0], call.attrs.input_zero_point, quantization=found[1])


def _product(var: Var, source: relax.Expr, weights: Any, **fields: Any) -> Layer | None:
    extents = extents_of(source)
    if not extents or static(extents[-1]) != weights.shape[1] or 0 in weights.shape:
        return None
    rows = product(extents[:-1])
    if static(rows) == 0:
        return None
    before, after = (Image(1, 1, rows, channels) for channels in reversed(weights.shape))
    return Layer(Kind.MATMUL, var, source, var, before, after, weights=weights, **fields)


def _matmul(graph: Graph, var: Var) -> Layer | None:
    source, right = graph.values[var].args
    weights = graph.constant(right)
    if weights is None or weights.ndim != 2 or {dtype_name(var), str(weights.dtype)} != {"float32"}:
        return None
    return _product(var, source, weights.T)


def _quantized_dense(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    found = _centred(graph, call)
    return found and _product(var, call.args[0], found[0], quantization=found[1])


def _sparse_dense(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    source, parts = call.args[0], [graph.constant(arg) for arg in call.args[1:]]
    extents, out = extents_of(source), extents_of(var)
    is_layer = (
        call.attrs.dense_transposed and call.attrs.out_transposed and dtype_name(var) == "float32"
    )
    if not (is_layer and extents and out) or any(part is None for part in parts):
        return None
    if (shape := static_shape([out[1], extents[1]])) is None:
        return None
    try:
        layout = scipy.sparse.bsr_array if call.args[1].ty.ndim == 3 else scipy.sparse.csr_array
        matrix = layout(tuple(parts), shape=shape, copy=True)
        matrix.check_format(full_check=True)
    except ValueError:
        return None  # The operator's own kernel reports a malformed matrix.
    return _product(var, source, matrix.tocsr())


def _pool(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, image = call.attrs, image_of(call.args[0])
    if (
        image is None
        or dtype_name(var) != "float32"
        or attrs.ceil_mode
        or {attrs.layout, attrs.out_layout} != {"NHWC"}
    ):
        return None
    window = Window(*map(_ints, (attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)))
    if graph.op_name(var) == "nn.max_pool2d":
        return _windowed(graph, var, Kind.MAX_POOL, window, None)
    if any(window.padding):
        return None
    if window.size == (image.height, image.width):
        return _windowed(graph, var, Kind.GLOBAL_MEAN, window, None)
    weights = np.full((image.channels, window.taps), 1 / window.taps, np.float32)
    return _windowed(graph, var, Kind.DEPTHWISE, window, 0, weights=weights)


def _mean(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    image = image_of(call.args[0])
    if image is None or dtype_name(var) != "float32" or list(call.attrs.axes) != [1, 2]:
        return None
    return Layer(Kind.GLOBAL_MEAN, var, call.args[0], var, image, replace(image, height=1, width=1))


def _resize(graph: Graph, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, before, after = call.attrs, image_of(call.args[0]), image_of(var)
    mode = attrs.coordinate_transformation_mode
    is_bilinear = (attrs.layout, attrs.method, dtype_name(var), dtype_name(call.args[0])) == (
        "NHWC",
        "linear",
        "float32",
        "float32",
    )
    if not (before and after and is_bilinear) or mode not in (
        "half_pixel",
        "align_corners",
        "asymmetric",
    ):
        return None

    def coordinates(old: int, new: int) -> np.ndarray:
        ratio = (old - 1) / max(new - 1, 1) if mode == "align_corners" else old / new
        centre = 0.5 * (mode == "half_pixel")
        return np.clip((np.arange(new) + centre) * ratio - centre, 0, old - 1)

    grid = coordinates(before.height, after.height), coordinates(before.width, after.width)
    return Layer(Kind.RESIZE, var, call.args[0], var, before, after, coordinates=grid)


def _depth_to_space(graph: Graph, var: Var) -> Layer | None:
    """reshape to [N, H, W, y, x, C], swap W and y, reshape to [N, H * y, W * x, C]."""
    swap = graph.call(graph.values[var].args[0], "permute_dims")
    split = None if swap is None else graph.call(swap.args[0], "reshape")
    if swap is None or split is None or _ints(swap.attrs.axes or ()) != (0, 1, 3, 2, 4, 5):
        return None
    before, after, blocks = image_of(split.args[0]), image_of(var), shape_of(swap.args[0])
    if not (before and after and blocks) or dtype_name(var) != "float32":
        return None
    _, height, width, tall, wide, channels = blocks
    if (before.height, before.width, before.channels) != (height, width, tall * wide * channels):
        return None
    if (after.height, after.width, after.channels) != (height * tall, width * wide, channels):
        return None
    return Layer(Kind.DEPTH_TO_SPACE, var, split.args[0], var, before, after, Window((tall, wide)))


def _elementwise(graph: Graph, var: Var) -> Layer | None:
    image = image_of(var)
    if image is None or dtype_name(var) != "float32" or not graph.op_name(var):
        return None
    for source in graph.values[var].args:
        if isinstance(source, relax.Var) and (step := match_step(graph, var, source, image)):
            return Layer(Kind.ELEMENTWISE, var, source, var, image, image, steps=(step,))
    return None


_MATCHERS: dict[str, Callable[[Graph, Var], Layer | None]] = {
    "nn.conv2d": _conv2d,
    "sparse.qnn_conv2d": _quantized_conv2d,
    "sparse.qnn_conv2d_accumulate": _quantized_conv2d_sums,
    "matmul": _matmul,
    "sparse.qnn_dense_accumulate": _quantized_dense,
    "sparse.sparse_dense": _sparse_dense,
    "nn.max_pool2d": _pool,
    "nn.avg_pool2d": _pool,
    "sparse.mean": _mean,
    "image.resize2d": _resize,
    "reshape": _depth_to_space,
}
