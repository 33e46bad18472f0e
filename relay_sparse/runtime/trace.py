"""Runs a model once with the VM instrumented, to see each kernel call."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm.runtime import Tensor

from .executor import Executor

_PROCEED = 0  # VMInstrumentReturnKind.NO_OP


@dataclass(frozen=True)
class KernelCall:
    """A call that has just returned. Its tensors are valid only until the next kernel starts."""

    name: str
    arguments: tuple[Any, ...]
    start: float
    seconds: float

    @property
    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.arguments if isinstance(argument, Tensor)]


def trace(executor: Executor, observe: Callable[[KernelCall], None] | None = None) -> None:
    """Run `executor`, calling `observe` after each kernel. A failure is noted with its kernel."""
    running: str | None = None
    start = 0.0

    def instrument(_function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
        nonlocal running, start
        if name.startswith("vm.builtin."):
            return _PROCEED
        executor.device.sync()
        if before:
            running, start = str(name), time.perf_counter()
        else:
            seconds, running = time.perf_counter() - start, None
            if observe:
                observe(KernelCall(str(name), arguments, start, seconds))
        return _PROCEED

    executor.vm.set_instrument(instrument)
    try:
        executor.run()
    except Exception as error:
        if running:
            error.add_note(f"in kernel {running}")
        raise
    finally:
        # An instrument cannot be removed, only replaced; this one holds nothing alive.
        executor.vm.set_instrument(_proceed)


def _proceed(*_arguments: Any) -> int:
    return _PROCEED
