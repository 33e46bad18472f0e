"""From a layer's sums to its results: bias, requantisation and the fused steps."""

from collections.abc import Callable, Mapping

import numpy as np

from ...kernels import qnn
from ...kernels.builder import Array, Kernel
from ...kernels.scalars import Expr, lanes_of, splat
from ...layers.kinds import Kind, Layer, Step, Var
from .arithmetic import arithmetic_of
from .constants import Constants, Table

# body(kernel, source, output, the tensors that steps read), all of them row-major
RowBody = Callable[[Kernel, Array, Array, Mapping[Var, Array]], None]


def row_operand(
    layer: Layer, tensors: Mapping[Var, Array], pixel: Expr, channel: Expr, lanes: int
) -> Callable[[Step], Expr]:
    """Reads steps' row-major tensors; `pixel` counts through the whole batch."""

    def operand(step: Step) -> Expr:
        is_gate = layer.kind != Kind.MATMUL and step.tensor_image and step.tensor_image.pixels == 1
        row = pixel // layer.output.pixels if is_gate else pixel
        return tensors[step.tensor].load(row * layer.output.channels + channel, lanes)

    return operand


class Epilogue:
    """Works on vectors across pixels of one channel, or, with `across_channels`, of one pixel."""

    def __init__(self, layer: Layer, constants: Constants, across_channels: bool = False) -> None:
        self._layer, self._arithmetic = layer, arithmetic_of(layer)
        self._across_channels = across_channels

        def table(values: np.ndarray | None) -> Table | None:
            return None if values is None else constants.add(self._arithmetic.padded(values))

        bias = layer.bias
        if zero := self._arithmetic.stored_zero(layer):
            excess = zero * layer.weights.sum(axis=1, dtype=np.int32)
            bias = -excess if bias is None else bias - excess
        self._bias = table(bias)
        self._scale = table(layer.quantization.scale if layer.quantization else None)
        self._per_channel = [table(step.per_channel) for step in layer.steps]

    def _read(self, table: Table, channel: Expr, lanes: int) -> Expr:
        return table.load(channel, lanes) if self._across_channels else splat(table[channel], lanes)

    def initial(self, channel: Expr, lanes: int) -> Expr:
        """What a sum starts from."""
        return (
            self._arithmetic.zero(lanes)
            if self._bias is None
            else self._read(self._bias, channel, lanes)
        )

    def finish(
        self, k: Kernel, total: Expr, channel: Expr, operand: Callable[[Step], Expr]
    ) -> Expr:
        """The result for `total`; `operand(step)` reads the matching part of a step's tensor."""
        lanes, quantization, value = lanes_of(total), self._layer.quantization, total
        if quantization and self._scale:
            value = qnn.rescale(
                total, self._read(self._scale, channel, lanes), *quantization.bounds
            )
            value += quantization.output_zero_point
        for number, (step, table) in enumerate(
            zip(self._layer.steps, self._per_channel, strict=True)
        ):
            # A step may use its input several times.
            value = k.hold([value])[0] if number > 1 else k.let(value) if number else value
            if table:
                value = step.apply(value, self._read(table, channel, lanes))
            else:
                value = (
                    step.apply(value) if step.tensor is None else step.apply(value, operand(step))
                )
        return value
