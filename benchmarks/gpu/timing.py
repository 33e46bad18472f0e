"""Times calls that queue work on a device."""

import statistics
import time
from collections.abc import Callable, Mapping

_BLOCKS = 7
_BLOCK_SECONDS = 0.01


def median_seconds(calls: Mapping[str, Callable], wait: Callable[[], None]) -> dict[str, float]:
    """Per call, by the host's clock: the calls take turns at running back to back for a block."""

    def block(call: Callable, count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = {}
    for name, call in calls.items():
        block(call, 2)
        counts[name] = max(3, round(_BLOCK_SECONDS / block(call, 3)))
    rounds = [{name: block(calls[name], counts[name]) for name in calls} for _ in range(_BLOCKS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def kernel_microseconds(call: Callable, wait: Callable[[], None]) -> list[tuple[str, float]]:
    """The GPU's own time for each launch of one call, in order, from PyTorch's profiler."""
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
        call()
        wait()
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    return [(event.name, event.device_time) for event in events if event.device_time]
