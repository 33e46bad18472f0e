"""Layers that slide a window over each channel alone: depthwise convolution and pooling."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ..ir.graph import Dataflow, Var, dtype_name, integers
from .epilogues import constant_padding
from .layer import Layer, Step, Weighted, Window, Windowed, image_of
from .resample import GlobalMean

_Kind = TypeVar("_Kind", bound=Windowed)


@dataclass(frozen=True, eq=False, kw_only=True)
class Depthwise(Weighted):
    name = "depthwise"


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Windowed):
    name = "max_pool"


def windowed(
    kind: type[_Kind], graph: Dataflow, var: Var, window: Window, zero: float, **fields: Any
) -> _Kind | None:
    """A layer over `var`'s first argument. If that is padded with `zero`, the window pads."""
    source = graph.values[var].args[0]
    pad = constant_padding(graph, source)
    if pad and pad.fill == zero and not any(pad.widths[:2] + pad.widths[6:]):
        top, bottom, left, right = pad.widths[2:6]
        padding = np.add(window.padding, (top, left, bottom, right))
        source, window = pad.source, replace(window, padding=integers(padding))
    before, after = image_of(source), image_of(var)
    if not (before and after):
        return None
    return kind(
        anchor=var, source=source, result=var, input=before, output=after, window=window, **fields
    )


def match_pool(graph: Dataflow, var: Var) -> Layer | None:
    call = graph.values[var]
    attrs, image = call.attrs, image_of(call.args[0])
    is_plain = not attrs.ceil_mode and {attrs.layout, attrs.out_layout} == {"NHWC"}
    if image is None or dtype_name(var) != "float32" or not is_plain:
        return None
    window = Window(*map(integers, (attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)))
    if graph.op_name(var) == "nn.max_pool2d":
        return windowed(MaxPool, graph, var, window, -math.inf)
    if any(window.padding):
        return None
    if window.size == (image.height, image.width):
        return GlobalMean.of(var, call.args[0], image)
    # Scaling the sum, and not each tap, keeps a sum of integers exact.
    ones = np.ones((image.channels, window.taps), np.float32)
    mean = Step(lambda total: total * (1 / window.taps))
    return windowed(Depthwise, graph, var, window, 0, weights=ones, steps=(mean,))
