"""One instance of a compiled model: a Relax VM, its input buffers and its latest outputs."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult
from tvm.runtime.vm import VirtualMachine

from . import cuda
from .arrays import ComplexTensor, checked
from .locks import new_executor_lock
from .manifest import (
    COMPLEX,
    COMPLEX_BITS,
    COMPUTE_FUNCTION,
    FORMAT_FUNCTION,
    PREPARE_FUNCTION,
    Names,
    StateSpec,
    TensorSpec,
)
from .threads import Backoff, free_unused_memory, resolve_threads, use_threads

if TYPE_CHECKING:
    from .library import Library

CPU = tvm.cpu().dlpack_device_type()
_NO_VIEW = (None, None, None)
_PLANNED_FUNCTION = "relay_sparse_planned"


@dataclass(slots=True)
class Plan:
    """A static model's tensors, made once for its input buffers. A run is then only kernels."""

    kernels: Callable[[], None]
    outputs: list[Tensor]
    # For a model of one kernel, a call of it, which needs no VM and so no lock.
    sole_kernel: Callable[[], None] | None
    # That call, while it is all that another run would have to do.
    rerun: Callable[[], None] | None = None
    # The outputs that `get_output` has given away, by position.
    given: dict[int, Tensor] = field(default_factory=dict)
    # NumPy's view of each output, with its key, once a caller has needed them.
    views: list[tuple[str, np.ndarray]] | None = None


class Executor:
    """What `lib["default"](device)` returns, and what every kind of executor runs on.

    A slot is an input or a weight that was not bound at build time. Inputs come first.
    """

    _has_local_memory = False

    def __init__(self, library: "Library", device: Device, threads: int | None = None) -> None:
        self.library = library
        self.manifest = manifest = library.manifest
        self.device = device
        self.threads = resolve_threads(manifest.threads if threads is None else threads)
        is_local = library.runtime_module.kind != "rpc"
        runs_here = is_local and manifest.target == "llvm"
        self._backoff = Backoff(self.threads if runs_here else 1)
        self.slots = manifest.inputs + manifest.weights
        self.input_names = Names(self.slots, "input")
        self.output_names = Names(manifest.outputs, "output")

        # The pool reuses a block only for a request of the same size. Were sizes to vary from run
        # to run, it would grow without limit; on a GPU, TVM empties it when memory runs out.
        pooled = manifest.static or manifest.device_type != CPU
        allocator = "pooled" if pooled else "naive"
        # The VM releases the GIL and is not reentrant.
        self.lock = new_executor_lock()
        with self.lock:
            self.vm = cuda.allocating(VirtualMachine, library.runtime_module, device, allocator)
        self._has_local_memory = is_local
        self._main = self._entry_point()
        self._is_plannable = not manifest.states and self._has_plan_functions()
        self.plan: Plan | None = None
        # The VM holds on to its last result until some other function returns.
        self._release_result = self.vm[FORMAT_FUNCTION]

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
        self._has_run = False
        self.can_view_outputs = all(map(self._can_view, manifest.outputs))
        # Tensors that `get_output` has given away, and that each run must copy its outputs to.
        self._mirrors: dict[int, Tensor] = {}
        self._complex = [i for i, spec in enumerate(manifest.outputs) if spec.dtype == COMPLEX]
        self.reset_state()

    def __del__(self) -> None:
        if self._has_local_memory and not sys.is_finalizing():
            vars(self).clear()  # The tensors go back to TVM's pool, which never shrinks by itself.
            free_unused_memory()

    def _entry_point(self) -> Callable[..., Any]:
        return cuda.entry_point(self.vm, "main", self.device)

    def _has_plan_functions(self) -> bool:
        return bool(self.vm.module.implements_function(COMPUTE_FUNCTION))

    def _make_plan(self) -> Plan:
        result, tensors, sole = self.vm[PREPARE_FUNCTION](*self.arguments)
        self.vm.save_function(COMPUTE_FUNCTION, _PLANNED_FUNCTION, *tensors, include_return=False)
        sole_kernel = functools.partial(*sole) if sole else None
        self.plan = Plan(self.vm[_PLANNED_FUNCTION], self._typed(flatten(result)), sole_kernel)
        return self.plan

    def _drop_plan(self) -> None:
        if self.plan:
            self._mirrors |= self.plan.given
            self.plan = None

    @contextlib.contextmanager
    def unplanned(self) -> Iterator[None]:
        """Have runs call `main` itself, so that an instrument sees each tensor being made."""
        with self.lock:
            self._drop_plan()
            saved = self._main, self._is_plannable
            self._main, self._is_plannable = self.vm["main"], False
            try:
                yield
            finally:
                self._main, self._is_plannable = saved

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
            buffer = cuda.allocating(tvm.runtime.empty, value.shape, str(value.dtype), self.device)
            self._install(slot, buffer, borrowed=False)
        if isinstance(value, Tensor):
            cuda.after_callers_stream(self.device)
            buffer.copyfrom(value)
            cuda.before_callers_stream(self.device)
        else:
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
        self._drop_plan()
        self._unset.discard(slot)
        (self._borrowed.add if borrowed else self._borrowed.discard)(slot)
        self._views[slot] = _NO_VIEW
        if not borrowed and self._can_view(self.slots[slot]):
            view = np.from_dlpack(buffer)
            self._views[slot] = view, view.shape, view.dtype

    def _can_view(self, spec: TensorSpec) -> bool:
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
        initial = [_initial_value(spec) for spec in self.manifest.states]
        current, spare = ([self._on_device(array) for array in initial] for _ in range(2))
        with self.lock:
            self.arguments[self._state_arguments], self._spare_states = current, spare

    def _on_device(self, array: np.ndarray) -> Tensor:
        return cuda.allocating(tvm.runtime.tensor, array, self.device)

    def require_inputs(self) -> None:
        if self._unset:
            missing = ", ".join(repr(self.input_names.keys[slot]) for slot in sorted(self._unset))
            raise ValueError(f"these inputs have not been set: {missing}")

    def run(self, advance_state: bool = True) -> list[Tensor]:
        """Run, and keep the results as `outputs`."""
        with self.lock:
            if self._unset:
                self.require_inputs()
            had_outputs = self._outputs is not None
            self._outputs, self._has_run = None, True
            if self._is_plannable:
                plan = self.plan or self._make_plan()
                plan.rerun = None
                self._backoff.run(plan.kernels)
                outputs = plan.outputs
                if not self._mirrors:
                    self._outputs, plan.rerun = outputs, plan.sole_kernel
                    return outputs
            else:
                if had_outputs:
                    # Back in the pool, their memory serves this run while it is still in cache.
                    self._release_result()
                results = flatten(self._backoff.run(self._main, *self.arguments))
                count = len(self.manifest.outputs)
                if self._spare_states and advance_state:
                    self._advance_states(results[count:])
                outputs = self._typed(results[:count])
            for position, mirror in self._mirrors.items():
                outputs[position].copyto(mirror)
            if self._mirrors:
                cuda.before_callers_stream(self.device)
            self._outputs = outputs
            return outputs

    def get_output(self, position: int) -> Tensor:
        """An output of the latest run. If its shape is fixed, it follows later runs too."""
        plan, outputs = self.plan, self._outputs
        if plan and outputs is plan.outputs and position in plan.given:
            return plan.given[position]
        spec = self.manifest.outputs[position]
        if (shape := spec.static_shape) is None:
            return self.outputs[position]
        latest = self.outputs[position] if self._has_run else None
        if position not in self._mirrors:
            if plan and outputs is plan.outputs and self._can_give(outputs[position]):
                return plan.given.setdefault(position, latest)
            dtype = COMPLEX_BITS if spec.dtype == COMPLEX else spec.dtype
            self._mirrors[position] = self._on_device(np.zeros(shape, dtype))
            if latest is not None:
                latest.copyto(self._mirrors[position])
                cuda.before_callers_stream(self.device)
            if plan:
                plan.rerun = None
        mirror = self._mirrors[position]
        return ComplexTensor(mirror) if spec.dtype == COMPLEX else mirror

    def _can_give(self, output: Tensor) -> bool:
        """Whether later runs may write to it. A view of an input may be the caller's memory."""
        return isinstance(output, Tensor) and all(
            output.data_ptr() != argument.data_ptr() for argument in self.arguments
        )

    def forget_outputs(self) -> None:
        """After a `rerun` that failed and left them half written."""
        self._outputs = None
        if self.plan:
            self.plan.rerun = None

    def _typed(self, results: list[Tensor]) -> list[Tensor]:
        for position in self._complex:
            results[position] = ComplexTensor(results[position])
        return results

    def _advance_states(self, states: list[Tensor]) -> None:
        # A result may be a view of an input or of an old state, so it goes to a second set.
        old, fresh = self.arguments[self._state_arguments], self._spare_states
        for buffer, state in zip(fresh, states, strict=True):
            state.copyto(buffer)
        self.arguments[self._state_arguments], self._spare_states = fresh, old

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
            with self.lock:
                use_threads(self.threads)
                return self._time(dev, options)

        return evaluate

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        if self._is_plannable:
            self.plan = self.plan or self._make_plan()
            return self.vm.module.time_evaluator(_PLANNED_FUNCTION, device, **options)()
        name = cuda.fastest_variant(self.vm, "main")
        return self.vm.module.time_evaluator(name, device, **options)(*self.arguments)


class RemoteExecutor(Executor):
    """An executor on the far side of TVM's RPC, which cannot return a tuple from a call."""

    def _entry_point(self) -> Callable[..., Any]:
        vm = self.vm

        def main(*arguments: Tensor) -> Any:
            vm.set_input("main", *arguments)
            vm.invoke_stateful("main")
            return vm.get_outputs("main")

        return main

    def _has_plan_functions(self) -> bool:
        return False

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        self.vm.set_input("main", *self.arguments)
        return self.vm.module.time_evaluator("invoke_stateful", device, **options)("main")


def _initial_value(spec: StateSpec) -> np.ndarray:
    shape, dtype = spec.static_shape or (), np.dtype(spec.dtype)
    if spec.initial is None:
        return np.frombuffer(os.urandom(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return np.full(shape, spec.initial, dtype)


def flatten(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for part in result for tensor in flatten(part)]
