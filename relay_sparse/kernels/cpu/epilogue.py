"""From a layer's sums to its results: bias, requantisation and the fused steps."""

from collections.abc import Callable

import numpy as np

from .. import qnn
from ..builder import Kernel
from ..layers import Layer, Step
from ..scalars import Expr, lanes_of, splat
from .arithmetic import arithmetic_of
from .constants import Constants, Table


class Epilogue:
    """Works on vectors across pixels of one channel, or, with `across_channels`, of one pixel."""

    def __init__(self, layer: Layer, constants: Constants, across_channels: bool = False) -> None:
        self._layer, self._arithmetic, self._across_channels = (
            layer,
            arithmetic_of(layer),
            across_channels,
        )

        def table(values: np.ndarray | None) -> Table | None:
            return None if values is None else constants.add(self._arithmetic.padded(values))

        self._bias = table(layer.bias)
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
