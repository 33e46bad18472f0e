"""Instruments an executor's VM, to see each kernel call."""

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from tvm.runtime import Tensor

from .executor import VmExecutor

_PROCEED = 0  # VMInstrumentReturnKind.NO_OP


@dataclass(frozen=True)
class KernelCall:
    """A call that has just returned. Its tensors are valid only until the next kernel starts."""

    name: str
    arguments: tuple[Any, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]
    within: str | None  # The outermost of the traced `functions` that is running, if any.


@contextlib.contextmanager
def traced(
    executor: VmExecutor,
    observe: Callable[[KernelCall], None] = lambda call: None,
    functions: Container[str] = (),
) -> Iterator[None]:
    """Wait for each kernel and show it to `observe`. An error gets a note naming its kernel."""
    running: str | None = None
    callers: list[str] = []
    unwritten: set[int] = set()  # A kernel's outputs are the tensors that none before it has seen.

    def instrument(_function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
        nonlocal running
        if name == "vm.builtin.alloc_tensor" and not before:
            unwritten.add(result.__chandle__())
        elif name in functions:
            callers.append(str(name)) if before else callers.pop()
        elif _is_kernel(executor, name):
            running = str(name)
            if not before:
                executor.device.sync()
                running = None
                tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
                inputs = [tensor for tensor in tensors if tensor.__chandle__() not in unwritten]
                outputs = [tensor for tensor in tensors if tensor.__chandle__() in unwritten]
                unwritten.difference_update(tensor.__chandle__() for tensor in outputs)
                observe(
                    KernelCall(str(name), arguments, inputs, outputs, next(iter(callers), None))
                )
        return _PROCEED

    with executor.uncaptured():
        executor.vm.set_instrument(instrument)
        try:
            yield
        except Exception as error:
            if running:
                error.add_note(f"in kernel {running}")
            raise
        finally:
            # An instrument cannot be removed, only replaced; this one holds nothing alive.
            executor.vm.set_instrument(_proceed)


def _is_kernel(executor: VmExecutor, name: str) -> bool:
    """The VM's own arithmetic on sizes and on a loop's depth is compiled like a kernel."""
    is_compiled = executor.library.runtime_module.implements_function(name, query_imports=True)
    return is_compiled and not name.startswith(("shape_func", "tflite_interruptible_less"))


def _proceed(*_arguments: Any) -> int:
    return _PROCEED
