"""An executor that runs a library's native entry, on TVM's tensors."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult

from .executor import Executor
from .manifest import COMPLEX, COMPLEX_BITS
from .native import Call, Instance, NativeCode

if TYPE_CHECKING:
    from .library import Library


class NativeExecutor(Executor):
    def __init__(
        self, library: "Library", code: NativeCode, device: Device, threads: int | None = None
    ) -> None:
        super().__init__(library, library.manifest, device, threads)
        self._instance = Instance(code)
        self.lock = self._instance.lock
        self._call = Call(self._instance, self.manifest, self.threads)
        self._in_place = [
            spec.static_shape is not None and self._can_view(spec) for spec in self.manifest.outputs
        ]

    def _install(self, slot: int, buffer: Tensor, *, borrowed: bool) -> None:
        super()._install(slot, buffer, borrowed=borrowed)
        self._call.point_input(slot, buffer.data_ptr(), tuple(buffer.shape))

    def reset_state(self) -> None:
        self._instance.reset()

    def run(self) -> list[Tensor]:
        outputs = self._outputs
        if not outputs or self._mirrors or len(self._steady) < len(outputs):
            return super().run()
        # The last run left every output where this one will. That matters to a small operator.
        with self.lock:
            self._outputs = None
            self._call.run()
            self._outputs = outputs
        return outputs

    def _compute(self) -> list[Tensor]:
        self._call.run()
        results = []
        for position, view in enumerate(self._call.outputs()):
            if self._in_place[position] and position not in self._steady:
                self._steady[position] = tvm.runtime.from_dlpack(view)
            results.append(self._steady[position] if position in self._steady else _copy(view))
        return results

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        """On an instance of its own, so that the state does not advance."""
        call = Call(Instance(self._instance.code), self.manifest, self.threads)
        for slot, buffer in enumerate(self.inputs):
            call.point_input(slot, buffer.data_ptr(), tuple(buffer.shape))
        call.run()
        number, means = options.get("number", 10), list[float]()
        while len(means) < options.get("repeat", 1):
            start = time.perf_counter()
            for _ in range(number):
                call.run()
            seconds = time.perf_counter() - start
            if seconds * 1e3 < options.get("min_repeat_ms", 0):
                number *= 2
                continue
            means.append(seconds / number)
            if len(means) % options.get("repeats_to_cooldown", 1) == 0:
                time.sleep(options.get("cooldown_interval_ms", 0) / 1e3)
        return BenchmarkResult(means)


def _copy(view: np.ndarray) -> Tensor:
    return tvm.runtime.tensor(view.view(COMPLEX_BITS) if view.dtype == COMPLEX else view)
