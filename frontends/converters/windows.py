"""The geometry of a window that slides over an NHWC image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tflite import Padding

from relay_sparse.kernels.scalars import Expr, ceil_div

from ..model import Options
from ..symbolic import is_static, maximum, require, support


@dataclass(frozen=True)
class SlidingWindow:
    size: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    widths: Sequence[tuple[Expr, Expr]]  # The padding before and after, per axis.

    @property
    def padding(self) -> list[Expr]:
        """In Relax's order: every "before", then every "after"."""
        return [pair[side] for side in (0, 1) for pair in self.widths]

    def output_size(self, image: Sequence[Expr]) -> list[Expr]:
        axes = zip(image, self.size, self.strides, self.dilation, self.widths, strict=True)
        return [
            (extent + before + after - (size - 1) * dilation - 1) // stride + 1
            for extent, size, stride, dilation, (before, after) in axes
        ]


def sliding_window(options: Options, image: Sequence[Expr], size: Sequence[Expr]) -> SlidingWindow:
    support(is_static(*size), "a filter of open size")
    names = "dhw"[-len(size) :]
    strides = [options[f"stride_{name}"] for name in names]
    dilation = [options.get(f"dilation_{name}_factor", 1) for name in names]
    require(
        min(*size, *strides, *dilation) > 0,
        f"filter size {list(size)}, strides {strides} and dilation {dilation} must be positive",
    )
    require(options["padding"] in (Padding.SAME, Padding.VALID), "the padding is unknown")
    widths = []
    for extent, taps, stride, gap in zip(image, size, strides, dilation, strict=True):
        span = (taps - 1) * gap + 1
        total = span - 1
        if options["padding"] == Padding.VALID:
            total = 0
        elif stride > 1:
            total = maximum((ceil_div(extent, stride) - 1) * stride + span - extent, 0)
        widths.append((total // 2, total - total // 2))
    return SlidingWindow(size, strides, dilation, widths)
