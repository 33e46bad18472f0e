"""Apply a layer's steps to a sum that is still in registers, on any backend."""

from collections.abc import Callable, Mapping

from tvm import tirx

from ..ir.graph import Var
from ..kernels.builder import Array, Kernel
from ..kernels.scalars import (
    Expr,
    as_index,
    element_dtype,
    is_float,
    lanes_of,
    smaller,
    splat,
    static,
    vector_dtype,
)
from ..layers.layer import Layer, StepTensor


def apply_steps(
    k: Kernel,
    layer: Layer,
    value: Expr,
    per_channel: Callable[[int], Expr],
    element: Callable[[StepTensor], Expr],
) -> Expr:
    """`per_channel(n)` reads the constant of step `n`, and `element` a step's tensor."""
    for number, step in enumerate(layer.steps):
        # A step may use its input several times, and TVM inlines a chain of lets.
        value = k.hold([value])[0] if number > 1 else k.let(value) if number else value
        if step.per_channel is not None:
            value = step.apply(value, per_channel(number))
        elif step.tensor is not None:
            value = step.apply(value, element(step.tensor))
        else:
            value = step.apply(value)
    return value


def row_major_element(
    layer: Layer, arrays: Mapping[Var, Array], pixel: Expr, channel: Expr, lanes: int = 1
) -> Callable[[StepTensor], Expr]:
    """Reads `lanes` channels of a step's NHWC tensor. `pixel` counts through the whole batch.

    A tensor with fewer channels than the layer can be read only one lane at a time.
    """

    def element(tensor: StepTensor) -> Expr:
        row = pixel
        if tensor.is_per_image:
            row = 0 if static(layer.output.batch) == 1 else pixel // layer.output.pixels
        is_padded = tensor.channels < layer.output.channels
        column = smaller(channel, tensor.channels - 1) if is_padded else channel
        stored = arrays[tensor.var].load(row * tensor.channels + column, lanes)
        value = stored.astype(vector_dtype(layer.step_dtype, lanes))
        return padded(tensor, channel, value) if is_padded else value

    return element


def padded(tensor: StepTensor, channel: Expr, value: Expr) -> Expr:
    """`value`, or the tensor's fill if `channel` is past its last."""
    dtype = element_dtype(value)
    fill = tirx.const(tensor.fill if is_float(dtype) else int(tensor.fill), dtype)
    return tirx.Select(as_index(channel) < tensor.channels, value, splat(fill, lanes_of(value)))
