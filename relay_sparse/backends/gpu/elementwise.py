"""Loops in which every element is computed on its own."""

from collections.abc import Callable, Sequence

from ...kernels.scalars import Expr, ceil_div, estimate
from .launch import DeviceKernel

_ELEMENTS_PER_THREAD = 4


def emit_map(
    k: DeviceKernel,
    size: Expr,
    element: Callable[[Expr], Sequence[Expr]],
    store: Callable[[Expr, Sequence[Expr]], None],
) -> None:
    """`store(i, element(i))` for each i. In a large loop, a thread loads several at once."""
    threads = k.machine.block_threads
    each = _ELEMENTS_PER_THREAD if estimate(size) > k.machine.resident_threads else 1
    if each == 1:
        with k.grid(size) as position:
            store(position, element(position))
        return
    with k.launch(ceil_div(size, threads * each)) as (block, thread):
        first = block * (threads * each) + thread

        def whole() -> None:
            positions = [first + step * threads for step in range(each)]
            values = [k.hold(element(position)) for position in positions]
            for position, fields in zip(positions, values, strict=True):
                store(position, fields)

        def ragged() -> None:
            with k.loop(each) as step, k.when(first + step * threads < size):
                store(first + step * threads, element(first + step * threads))

        k.branch((block + 1) * (threads * each) <= size, whole, ragged)
