"""One instance of a compiled model: a Relax VM, its input buffers and its latest outputs."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult
from tvm.runtime.vm import VirtualMachine

from .arrays import ComplexTensor, checked
from .manifest import (
    COMPLEX,
    COMPUTE_FUNCTION,
    FORMAT_FUNCTION,
    PREPARE_FUNCTION,
    Names,
    TensorSpec,
)
from .threads import Backoff, resolve_threads, use_threads

if TYPE_CHECKING:
    from .library import Library

CPU = tvm.cpu().dlpack_device_type()
_NO_VIEW = (None, None, None)
_BOUND = "relay_sparse_bound"


class Executor:
    """What `lib["default"](device)` returns, and what every kind of executor runs on.

    A slot is an input or a weight that was not bound at build time. Inputs come first.
    """

    def __init__(self, library: "Library", device: Device, threads: int | None = None) -> None:
        self.library = library
        self.manifest = manifest = library.manifest
        self.device = device
        self.threads = resolve_threads(manifest.threads if threads is None else threads)
        self._backoff = Backoff(self.threads)
        self.slots = manifest.inputs + manifest.weights
        self.input_names = Names(self.slots, "input")
        self.output_names = Names(manifest.outputs, "output")

        # The pool reuses a block only for a request of the same size. Were sizes to vary from run
        # to run, it would grow without limit; on a GPU, TVM empties it when memory runs out.
        pooled = manifest.static or manifest.device_type != CPU
        self.vm = VirtualMachine(library.runtime_module, device, "pooled" if pooled else "naive")
        self.main = self._entry_point()
        # A static model's tensors are made once, and a run is then only its kernel calls.
        self.is_planned = not manifest.states and self._can_plan()
        self._kernels: Callable[[], None] | None = None
        self._planned_outputs: list[Tensor] = []
        self._sole_kernel: Callable[[], None] | None = None
        # For a model of one kernel, a call that repeats the last run with no VM and so no lock.
        self.rerun: Callable[[], None] | None = None
        # The VM holds on to its last result until some other function returns.
        self._release_result = self.vm[FORMAT_FUNCTION]
        # The VM releases the GIL and is not reentrant.
        self._lock = threading.Lock()

        first_weight = len(manifest.inputs) + len(manifest.states)
        self._state_arguments = slice(len(manifest.inputs), first_weight)
        self._argument_of = [
            *range(len(manifest.inputs)),
            *range(first_weight, first_weight + len(manifest.weights)),
        ]
        self.arguments: list[Any] = [None] * (first_weight + len(manifest.weights))
        self._unset = set(range(len(self.slots)))
        self._borrowed: set[int] = set()
        # For a slot whose buffer is ours and in main memory, NumPy's view, shape and dtype.
        self._views: list[tuple[Any, Any, Any]] = [_NO_VIEW] * len(self.slots)
        self._outputs: list[Tensor] | None = None
        self._complex = [i for i, spec in enumerate(manifest.outputs) if spec.dtype == COMPLEX]
        self.reset_state()

    def _entry_point(self) -> Callable[..., Any]:
        return self.vm["main"]

    def _can_plan(self) -> bool:
        return bool(self.vm.module.implements_function(COMPUTE_FUNCTION))

    def _plan(self) -> Callable[[], None]:
        result, tensors, sole = self.vm[PREPARE_FUNCTION](*self.arguments)
        self._sole_kernel = functools.partial(*sole) if sole else None
        self._planned_outputs = self._typed(flatten(result))
        self.vm.save_function(COMPUTE_FUNCTION, _BOUND, *tensors, include_return=False)
        self._kernels = self.vm[_BOUND]
        return self._kernels

    def set_input(self, slot: int, value: Any) -> None:
        """Copy `value` into the slot's buffer."""
        view, shape, dtype = self._views[slot]
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            view[...] = value
            return
        spec = self.slots[slot]
        value = checked(value, spec, self.input_names.keys[slot])
        buffer = self.arguments[self._argument_of[slot]]
        if buffer is None or slot in self._borrowed or buffer.shape != value.shape:
            buffer = tvm.runtime.empty(value.shape, str(value.dtype), self.device)
            self._install(slot, buffer, borrowed=False)
        buffer.copyfrom(value)

    def lend_input(self, slot: int, value: Any) -> None:
        """Read the slot from `value` itself at each run, with no copy."""
        key = self.input_names.keys[slot]
        value = checked(value, self.slots[slot], key)
        try:
            # Kernels use aligned loads and do not check, so a misaligned array would crash them.
            tensor = tvm.runtime.from_dlpack(value)
        except (RuntimeError, TypeError, BufferError) as error:
            raise ValueError(
                f"input {key!r} can be used without a copy only if it is contiguous and aligned "
                "to 64 bytes, as tvm.runtime.tensor makes it; otherwise use set_input"
            ) from error
        if tensor.device != self.device:
            raise ValueError(f"input {key!r} must be on {self.device}, got {tensor.device}")
        self._install(slot, tensor, borrowed=True)

    def _install(self, slot: int, buffer: Tensor, *, borrowed: bool) -> None:
        self.arguments[self._argument_of[slot]] = buffer
        self._kernels = self.rerun = None
        self._unset.discard(slot)
        (self._borrowed.add if borrowed else self._borrowed.discard)(slot)
        self._views[slot] = _NO_VIEW
        if not borrowed and self.can_view(self.slots[slot]):
            view = np.from_dlpack(buffer)
            self._views[slot] = view, view.shape, view.dtype

    def can_view(self, spec: TensorSpec) -> bool:
        """Whether NumPy can share such a tensor's memory. It cannot for bfloat16, for one."""
        shareable = np.dtype(spec.dtype).isbuiltin == 1 and spec.dtype != COMPLEX
        return shareable and self.device.dlpack_device_type() == CPU

    def get_input(self, slot: int) -> Tensor:
        """The slot's buffer. If it was never set and its shape is known, it holds zeros."""
        if slot in self._unset:
            spec = self.slots[slot]
            if spec.static_shape is None:
                raise ValueError(f"input {self.input_names.keys[slot]!r} has not been set")
            self.set_input(slot, np.zeros(spec.static_shape, spec.dtype))
        return self.arguments[self._argument_of[slot]]

    def reset_state(self) -> None:
        def initial() -> list[Tensor]:
            return [
                tvm.runtime.tensor(
                    np.full(spec.static_shape or (), spec.initial, spec.dtype), self.device
                )
                for spec in self.manifest.states
            ]

        self.arguments[self._state_arguments] = initial()
        self._spare_states = initial()

    def require_inputs(self) -> None:
        if self._unset:
            missing = ", ".join(repr(self.input_names.keys[slot]) for slot in sorted(self._unset))
            raise ValueError(f"these inputs have not been set: {missing}")

    def run(self, advance_state: bool = True) -> list[Tensor]:
        """Run, and keep the results as `outputs`."""
        with self._lock:
            if self._unset:
                self.require_inputs()
            use_threads(self._backoff.threads)
            started = perf_counter()
            had_outputs = self._outputs is not None
            self._outputs = self.rerun = None
            if self.is_planned:
                (self._kernels or self._plan())()
                self._backoff.after_run(started, perf_counter())
                self._outputs, self.rerun = self._planned_outputs, self._sole_kernel
                return self._outputs
            if had_outputs:
                # Back in the pool, the last outputs' memory serves this run while still in cache.
                self._release_result()
            results = flatten(self.main(*self.arguments))
            self._backoff.after_run(started, perf_counter())
            count = len(self.manifest.outputs)
            if self._spare_states and advance_state:
                self._advance_states(results[count:])
            self._outputs = self._typed(results[:count])
            return self._outputs

    def forget_outputs(self) -> None:
        """After a `rerun` that failed and left them half written."""
        self._outputs = self.rerun = None

    def _typed(self, results: list[Tensor]) -> list[Tensor]:
        for position in self._complex:
            results[position] = ComplexTensor(results[position])
        return results

    def _advance_states(self, states: list[Tensor]) -> None:
        # A result may be a view of an input or of an old state, so it goes to a second set.
        fresh, self._spare_states = self._spare_states, self.arguments[self._state_arguments]
        for buffer, state in zip(fresh, states, strict=True):
            buffer.copyfrom(state)
        self.arguments[self._state_arguments] = fresh

    def replay_arguments(self) -> list[Tensor]:
        """`main`'s arguments: the current inputs, and the state that the latest run began with."""
        self.require_inputs()
        arguments = self.arguments.copy()
        arguments[self._state_arguments] = self._spare_states
        return arguments

    @property
    def outputs(self) -> list[Tensor]:
        if self._outputs is None:
            raise RuntimeError("there are no outputs: call run() first")
        return self._outputs

    def time_evaluator(
        self, func_name: str, dev: Device, **options: Any
    ) -> Callable[[], BenchmarkResult]:
        """TVM's `Module.time_evaluator` for "run", on the current inputs (zeros where unset)."""
        if func_name != "run":
            raise ValueError(f'only "run" can be timed, got {func_name!r}')

        def evaluate() -> BenchmarkResult:
            for slot in sorted(self._unset):
                self.get_input(slot)
            with self._lock:
                use_threads(self.threads)
                return self._time(dev, options)

        return evaluate

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        if self.is_planned:
            self._kernels = self._kernels or self._plan()
            return self.vm.module.time_evaluator(_BOUND, device, **options)()
        return self.vm.module.time_evaluator("main", device, **options)(*self.arguments)


class RemoteExecutor(Executor):
    """An executor on the far side of TVM's RPC, which cannot return a tuple from a call."""

    def _entry_point(self) -> Callable[..., Any]:
        vm = self.vm

        def main(*arguments: Tensor) -> Any:
            vm.set_input("main", *arguments)
            vm.invoke_stateful("main")
            return vm.get_outputs("main")

        return main

    def _can_plan(self) -> bool:
        return False

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        self.vm.set_input("main", *self.arguments)
        return self.vm.module.time_evaluator("invoke_stateful", device, **options)("main")


def flatten(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for field in result for tensor in flatten(field)]
