"""Loops in which every element is computed on its own."""

from collections.abc import Callable, Sequence

from ...kernels.scalars import Expr, ceil_div, estimate
from .launch import BLOCK, RESIDENT_THREADS, DeviceKernel

_ELEMENTS_PER_THREAD = 4


def emit_map(
    k: DeviceKernel,
    size: Expr,
    element: Callable[[Expr], Sequence[Expr]],
    store: Callable[[Expr, Sequence[Expr]], None],
) -> None:
    """`store(i, element(i))` for each i. In a large loop, a thread loads several at once."""
    each = _ELEMENTS_PER_THREAD if estimate(size) > RESIDENT_THREADS else 1
    if each == 1:
        with k.grid(size) as position:
            store(position, element(position))
        return
    with k.launch(ceil_div(size, BLOCK * each)) as (block, thread):
        first = block * (BLOCK * each) + thread

        def whole() -> None:
            positions = [first + step * BLOCK for step in range(each)]
            values = [k.hold(element(position)) for position in positions]
            for position, fields in zip(positions, values, strict=True):
                store(position, fields)

        def ragged() -> None:
            with k.loop(each) as step, k.when(first + step * BLOCK < size):
                store(first + step * BLOCK, element(first + step * BLOCK))

        k.branch((block + 1) * (BLOCK * each) <= size, whole, ragged)
