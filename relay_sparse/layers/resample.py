"""Layers that change an image's size with no weights: resizing, depth to space and the mean."""

from dataclasses import dataclass, replace

import numpy as np

from ..ir.graph import Dataflow, Var, dtype_name, integers, shape_of
from .layer import Image, Layer, image_of

_RESIZE_MODES = ("half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True)
class Samples:
    """Output `i` along an axis is input `low[i]`, moved `fraction[i]` of the way to `high[i]`."""

    low: np.ndarray
    high: np.ndarray
    fraction: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(Layer):
    """Bilinear."""

    name = "resize"
    rows: Samples
    columns: Samples


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthToSpace(Layer):
    name = "depth_to_space"
    has_epilogue = False
    block: tuple[int, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class GlobalMean(Layer):
    name = "global_mean"
    has_epilogue = False

    @staticmethod
    def of(var: Var, source: Var, image: Image) -> "GlobalMean":
        pixel = replace(image, height=1, width=1)
        return GlobalMean(anchor=var, source=source, result=var, input=image, output=pixel)


def match_mean(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    image = image_of(call.args[0])
    if image is None or dtype_name(var) != "float32" or list(call.attrs.axes) != [1, 2]:
        return None
    return GlobalMean.of(var, call.args[0], image)


def match_resize(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    source, attrs = call.args[0], call.attrs
    before, after, mode = image_of(source), image_of(var), attrs.coordinate_transformation_mode
    is_bilinear = (attrs.layout, attrs.method) == ("NHWC", "linear") and mode in _RESIZE_MODES
    is_float = {dtype_name(var), dtype_name(source)} == {"float32"}
    if not (before and after and is_bilinear and is_float):
        return None

    def samples(old: int, new: int) -> Samples:
        ratio = (old - 1) / max(new - 1, 1) if mode == "align_corners" else old / new
        centre = 0.5 * (mode == "half_pixel")
        at = np.clip((np.arange(new) + centre) * ratio - centre, 0, old - 1)
        return Samples(np.floor(at).astype(int), np.ceil(at).astype(int), at - np.floor(at))

    return Resize(
        anchor=var,
        source=source,
        result=var,
        input=before,
        output=after,
        rows=samples(before.height, after.height),
        columns=samples(before.width, after.width),
    )


def match_depth_to_space(graph: Dataflow, var: Var) -> Layer | None:
    """reshape to [N, H, W, y, x, C], swap W and y, reshape to [N, H * y, W * x, C]."""
    swap = graph.call(graph.values[var].args[0], "permute_dims")
    split = None if swap is None else graph.call(swap.args[0], "reshape")
    if swap is None or split is None or integers(swap.attrs.axes or ()) != (0, 1, 3, 2, 4, 5):
        return None
    source = split.args[0]
    before, after, blocks = image_of(source), image_of(var), shape_of(swap.args[0])
    if not (before and after and blocks) or dtype_name(var) != "float32":
        return None
    _, height, width, tall, wide, channels = blocks
    if (before.height, before.width, before.channels) != (height, width, tall * wide * channels):
        return None
    if (after.height, after.width, after.channels) != (height * tall, width * wide, channels):
        return None
    return DepthToSpace(
        anchor=var, source=source, result=var, input=before, output=after, block=(tall, wide)
    )
