"""From a dynamic-range layer's sums to its float results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....kernels import qnn
from ....kernels.builder import Array, Kernel
from ....kernels.fixed_point import convert, like
from ....kernels.scalars import Expr, element_dtype, lanes_of, splat
from ....layers.layer import StepTensor, Weighted
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..packing import Constants


class Dequantizer:
    """Works on vectors across channels. With blocks, a sum is float and has its scales in it."""

    def __init__(self, layer: Weighted, arithmetic: Arithmetic, constants: Constants) -> None:
        assert layer.dynamic and layer.bias is not None
        scales, add = layer.dynamic.scales, constants.weights.add
        self.has_blocks = scales.shape[1] > 1
        sums = layer.weights.reshape(*scales.shape, -1).sum(axis=-1, dtype=np.int32)
        # Only bytes are stored with an offset, which the weights' sums take out again.
        self._sums = None
        if arithmetic.pack == 4:
            self._sums = add((sums * scales).sum(axis=1) if self.has_blocks else sums)
        self._scales, self._bias = None if self.has_blocks else add(scales), add(layer.bias)
        floats = replace(layer, quantized=None, dynamic=None, bias=None)
        self._steps = Epilogue(floats, Arithmetic(arithmetic.machine), constants, True)

    def finish(
        self,
        k: Kernel,
        total: Expr,
        ranges: Array,
        number: Expr,
        channel: Expr,
        element: Callable[[StepTensor], Expr],
    ) -> Expr:
        """`number` is the row or image whose range the input was quantised by."""
        lanes = lanes_of(total)
        scale, zero = (splat(ranges[2 * number + field], lanes) for field in (0, 1))
        zero = convert(zero, element_dtype(total))
        value = qnn.dequantize_sum(
            total,
            zero if self._sums else like(total, 0),
            self._sums.load(channel, lanes) if self._sums else like(total, 0),
            scale,
            self._scales.load(channel, lanes) if self._scales else like(scale, 1),
            self._bias.load(channel, lanes),
        )
        return self._steps.finish(k, k.let(value), channel, element)
