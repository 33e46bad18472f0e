"""From a row-major layer's sums to its stored results, in vectors across channels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ....ir.graph import Var
from ....kernels import qnn
from ....kernels.builder import Array, Kernel
from ....kernels.fixed_point import convert, like
from ....kernels.scalars import Expr, element_dtype, lanes_of, splat
from ....layers.layer import Weighted
from ....layers.product import MatrixProduct
from ...epilogue import row_major_element
from ..arithmetic import Arithmetic
from ..epilogue import Epilogue
from ..packing import Constants

# store(pixel within the batch, first channel, the sums without their bias)
Store = Callable[[Expr, Expr, Expr], None]


class Results:
    """With a scale per block, a sum is float and has the weights' scales in it already."""

    def __init__(self, layer: Weighted, arithmetic: Arithmetic, constants: Constants) -> None:
        self._layer, add = layer, constants.weights.add
        if layer.dynamic:
            assert layer.bias is not None
            scales, has_blocks = layer.dynamic.scales, layer.dynamic.blocks > 1
            self._scales, self._bias = None if has_blocks else add(scales), add(layer.bias)
            # Only bytes are stored with an offset, which the weights' sums take out again.
            self._sums = None
            if arithmetic.pack == 4:
                sums = layer.weights.reshape(*scales.shape, -1).sum(axis=-1, dtype=np.int32)
                self._sums = add((sums * scales).sum(axis=1) if has_blocks else sums)
            layer = replace(layer, quantized=None, dynamic=None, bias=None)
            arithmetic = Arithmetic(arithmetic.machine)
        self._epilogue = Epilogue(layer, arithmetic, constants, across_channels=True)

    def store(
        self, k: Kernel, tensors: Mapping[Var, Array], out: Array, sources: Sequence[Array]
    ) -> Store:
        """`sources` are those of `stored_source`."""
        layer = self._layer

        def store(pixel: Expr, channel: Expr, total: Expr) -> None:
            lanes = lanes_of(total)
            if layer.dynamic:
                owner = pixel if isinstance(layer, MatrixProduct) else pixel // layer.output.pixels
                total = self._dequantized(total, sources[1], owner, channel)
            else:
                total = total + self._epilogue.initial(channel, lanes)
            element = row_major_element(layer, tensors, pixel, channel, lanes)
            result = self._epilogue.finish(k, k.let(total), channel, element)
            out[pixel * layer.output.channels + channel] = convert(result, out.dtype)

        return store

    def _dequantized(self, total: Expr, ranges: Array, number: Expr, channel: Expr) -> Expr:
        """`number` is the row or image whose range the input was quantised by."""
        lanes = lanes_of(total)
        scale, zero = (splat(ranges[2 * number + field], lanes) for field in (0, 1))
        return qnn.dequantize_sum(
            total,
            convert(zero, element_dtype(total)) if self._sums else like(total, 0),
            self._sums.load(channel, lanes) if self._sums else like(total, 0),
            scale,
            self._scales.load(channel, lanes) if self._scales else like(scale, 1),
            self._bias.load(channel, lanes),
        )
