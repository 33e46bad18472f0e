"""From a layer's sums to its results: bias, requantisation and the fused steps."""

from collections.abc import Callable

import numpy as np

from ...kernels import qnn
from ...kernels.builder import Kernel
from ...kernels.scalars import Expr, lanes_of, splat
from ...layers.layer import Layer, StepTensor, Weighted
from ..epilogue import apply_steps
from .arithmetic import Arithmetic
from .packing import Constants, Table


class Epilogue:
    """Works on vectors across pixels of one channel, or, with `across_channels`, of one pixel."""

    def __init__(
        self,
        layer: Layer,
        arithmetic: Arithmetic,
        constants: Constants,
        across_channels: bool = False,
    ) -> None:
        self._layer, self._arithmetic = layer, arithmetic
        self._across_channels = across_channels

        def table(values: np.ndarray) -> Table:
            return constants.weights.add(arithmetic.padded(values))

        bias, factors = layer.bias, layer.quantized.factors if layer.quantized else ()
        if isinstance(layer, Weighted) and (zero := arithmetic.stored_zero(layer)):
            excess = zero * layer.weights.sum(axis=1, dtype=np.int32)
            bias = -excess if bias is None else bias - excess
        self._bias, self._factors = None if bias is None else table(bias), [*map(table, factors)]
        self._per_channel = {
            number: table(step.per_channel)
            for number, step in enumerate(layer.steps)
            if step.per_channel is not None
        }

    def _read(self, table: Table, channel: Expr, lanes: int) -> Expr:
        return table.load(channel, lanes) if self._across_channels else splat(table[channel], lanes)

    def initial(self, channel: Expr, lanes: int) -> Expr:
        """What a sum starts from."""
        if self._bias is None:
            return self._arithmetic.zero(lanes)
        return self._read(self._bias, channel, lanes)

    def finish(
        self, k: Kernel, total: Expr, channel: Expr, element: Callable[[StepTensor], Expr]
    ) -> Expr:
        """The result for `total`; `element` reads the matching part of a step's tensor."""
        lanes, quantized = lanes_of(total), self._layer.quantized
        if quantized and self._factors:
            factors = [self._read(table, channel, lanes) for table in self._factors]
            total = qnn.requantize(total, factors, quantized.rounding, *quantized.bounds)
            total += quantized.output_zero_point

        def per_channel(number: int) -> Expr:
            return self._read(self._per_channel[number], channel, lanes)

        return apply_steps(k, self._layer, total, per_channel, element)
