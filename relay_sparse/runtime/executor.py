"""One instance of a compiled model: its input buffers and its latest outputs, as TVM's tensors."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult
from tvm.runtime.vm import VirtualMachine

from . import cuda
from .arrays import ComplexTensor, StringTensor, checked
from .locks import new_executor_lock
from .manifest import (
    COMPLEX,
    COMPLEX_BITS,
    FORMAT_FUNCTION,
    Manifest,
    Names,
    StateSpec,
    TensorSpec,
)
from .strings import STRING
from .threads import Backoff, free_unused_memory, resolve_threads, use_threads

if TYPE_CHECKING:
    from .library import Library

CPU = tvm.cpu().dlpack_device_type()
_NO_VIEW = (None, None, None)
_STAND_INS = {COMPLEX: ComplexTensor, STRING: StringTensor}


class Executor:
    """What `lib["default"](device)` returns, and what every kind of executor runs on.

    A slot is an input or a weight that was not bound at build time. Inputs come first.
    """

    lock: "threading.RLock"

    def __init__(
        self, library: "Library", manifest: Manifest, device: Device, threads: int | None = None
    ) -> None:
        self.library = library
        self.manifest = manifest
        self.device = device
        self.threads = resolve_threads(manifest.threads if threads is None else threads)
        self.slots = manifest.inputs + manifest.weights
        self.input_names = Names(self.slots, "input")
        self.output_names = Names(manifest.outputs, "output")
        self.inputs: list[Any] = [None] * len(self.slots)
        self._unset = set(range(len(self.slots)))
        self._borrowed: set[int] = set()
        # For a slot whose buffer is ours and in main memory, NumPy's view, shape and dtype.
        self._views: list[tuple[Any, Any, Any]] = [_NO_VIEW] * len(self.slots)
        self._outputs: list[Tensor] | None = None
        self._has_run = False
        # The outputs that every run writes to the same tensor, by position.
        self._steady: dict[int, Tensor] = {}
        # Tensors that `get_output` has given away, and that each run must copy its outputs to.
        self._mirrors: dict[int, Tensor] = {}
        self._stand_ins = {
            position: _STAND_INS[spec.dtype]
            for position, spec in enumerate(manifest.outputs)
            if spec.dtype in _STAND_INS
        }

    def reset_state(self) -> None:
        raise NotImplementedError

    def _compute(self) -> list[Tensor]:
        raise NotImplementedError

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        raise NotImplementedError

    def set_input(self, slot: int, value: Any) -> None:
        """Copy `value` into the slot's buffer."""
        view, shape, dtype = self._views[slot]
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            view[...] = value
            return
        spec = self.slots[slot]
        value = checked(value, spec, self.input_names.keys[slot])
        buffer = self.inputs[slot]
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
        if self.slots[slot].dtype == STRING:
            raise ValueError(f"input {key!r} holds strings, which set_input must copy")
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
        self.inputs[slot] = buffer
        self._unset.discard(slot)
        (self._borrowed.add if borrowed else self._borrowed.discard)(slot)
        self._views[slot] = _NO_VIEW
        if not borrowed and self._can_view(self.slots[slot]):
            view = np.from_dlpack(buffer)
            self._views[slot] = view, view.shape, view.dtype

    def _can_view(self, spec: TensorSpec) -> bool:
        """Whether NumPy can share such a tensor's memory. It cannot for bfloat16, for one."""
        shareable = spec.dtype not in _STAND_INS and np.dtype(spec.dtype).isbuiltin == 1
        return shareable and self.device.dlpack_device_type() == CPU

    def get_input(self, slot: int) -> Tensor:
        """The slot's buffer. If it was never set and its shape is known, it holds zeros."""
        if slot in self._unset:
            spec = self.slots[slot]
            if spec.static_shape is None:
                raise ValueError(f"input {self.input_names.keys[slot]!r} has not been set")
            dtype = "S" if spec.dtype == STRING else spec.dtype
            self.set_input(slot, np.zeros(spec.static_shape, dtype))
        is_text = self.slots[slot].dtype == STRING
        return StringTensor(self.inputs[slot]) if is_text else self.inputs[slot]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return cuda.allocating(tvm.runtime.tensor, array, self.device)

    def require_inputs(self) -> None:
        if self._unset:
            missing = ", ".join(repr(self.input_names.keys[slot]) for slot in sorted(self._unset))
            raise ValueError(f"these inputs have not been set: {missing}")

    def run(self) -> list[Tensor]:
        """Run, and keep the results as `outputs`."""
        with self.lock:
            if self._unset:
                self.require_inputs()
            self._outputs, self._has_run = None, True
            outputs = self._compute()
            for position, stand_in in self._stand_ins.items():
                outputs[position] = stand_in(outputs[position])
            for position, mirror in self._mirrors.items():
                outputs[position].copyto(mirror)
            if self._mirrors:
                cuda.before_callers_stream(self.device)
            self._outputs = outputs
            return outputs

    def get_output(self, position: int) -> Tensor:
        """An output of the latest run. If its shape is fixed, it follows later runs too."""
        if self._outputs and position in self._steady and position not in self._mirrors:
            return self._steady[position]
        spec = self.manifest.outputs[position]
        if (shape := spec.static_shape) is None or spec.dtype == STRING:
            return self.outputs[position]
        latest = self.outputs[position] if self._has_run else None
        if position not in self._mirrors:
            dtype = COMPLEX_BITS if spec.dtype == COMPLEX else spec.dtype
            self._mirrors[position] = self._on_device(np.zeros(shape, dtype))
            if latest is not None:
                latest.copyto(self._mirrors[position])
                cuda.before_callers_stream(self.device)
        mirror = self._mirrors[position]
        return ComplexTensor(mirror) if spec.dtype == COMPLEX else mirror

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


class VmExecutor(Executor):
    """Runs on a Relax VM: for a GPU, for debugging, and where a library has no native entry."""

    _has_local_memory = False

    def __init__(
        self,
        library: "Library",
        manifest: Manifest,
        device: Device,
        threads: int | None = None,
        sharing: "VmExecutor | None" = None,
    ) -> None:
        super().__init__(library, manifest, device, threads)
        is_local = library.runtime_module.kind != "rpc"
        self._backoff = Backoff(self.threads if is_local and manifest.target == "llvm" else 1)
        self.advances_state = True
        # Each state, and then the tensor that held it before the latest run, by key.
        self._states: dict[str, list[Tensor]] = sharing._states if sharing else {}
        # The VM releases the GIL and is not reentrant.
        self.lock = sharing.lock if sharing else new_executor_lock()
        self.vm: VirtualMachine = sharing.vm if sharing else self._new_vm()
        self._has_local_memory = is_local
        self._main = self._entry_point()
        # The VM holds on to its last result until some other function returns.
        self._release_result = self.vm[FORMAT_FUNCTION]
        if not sharing:
            self.reset_state()

    def __del__(self) -> None:
        if self._has_local_memory and not sys.is_finalizing():
            vars(self).clear()  # The tensors go back to TVM's pool, which never shrinks by itself.
            free_unused_memory()

    def _new_vm(self) -> VirtualMachine:
        # The pool reuses a block only for a request of the same size. Were sizes to vary from run
        # to run, it would grow without limit; on a GPU, TVM empties it when memory runs out.
        manifest, module = self.library.manifest, self.library.runtime_module
        pooled = all(entry.static for entry in manifest.entries) or manifest.device_type != CPU
        with self.lock:
            return cuda.allocating(
                VirtualMachine, module, self.device, "pooled" if pooled else "naive"
            )

    def sibling(self, manifest: Manifest) -> "VmExecutor":
        """Another signature, on the same weights and state."""
        return type(self)(self.library, manifest, self.device, self.threads, sharing=self)

    def _entry_point(self) -> Callable[..., Any]:
        return cuda.entry_point(self.vm, self.manifest.function, self.device)

    @contextlib.contextmanager
    def uncaptured(self) -> Iterator[None]:
        """Have runs replay no CUDA graph, so that an instrument sees each kernel."""
        with self.lock:
            saved, self._main = self._main, self.vm[self.manifest.function]
            try:
                yield
            finally:
                self._main = saved

    def reset_state(self) -> None:
        initial = {key: _initial_value(x) for key, x in self.library.manifest.all_states().items()}
        states = {key: [self._on_device(x) for _ in range(2)] for key, x in initial.items()}
        with self.lock:
            self._states.update(states)

    def _arguments(self, age: int = 0) -> list[Tensor]:
        count = len(self.manifest.inputs)
        states = (self._states[spec.key][age] for spec in self.manifest.states)
        return [*self.inputs[:count], *states, *self.inputs[count:]]

    def replay_arguments(self) -> list[Tensor]:
        """`main`'s arguments: the current inputs, and the state that the latest run began with."""
        self.require_inputs()
        return self._arguments(age=1)

    def _compute(self) -> list[Tensor]:
        self._release_result()  # Back in the pool, its memory serves this run while in cache.
        results = flatten(self._backoff.run(self._main, *self._arguments()))
        count = len(self.manifest.outputs)
        if self.manifest.states and self.advances_state:
            # A result may be a view of an input or of an old state, so it goes to a second tensor.
            pairs = [self._states[spec.key] for spec in self.manifest.states]
            for pair, state in zip(pairs, results[count:], strict=True):
                state.copyto(pair[1])
            for pair in pairs:
                pair.reverse()
        return results[:count]

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        name = cuda.fastest_variant(self.vm, self.manifest.function)
        return self.vm.module.time_evaluator(name, device, **options)(*self._arguments())


class RemoteExecutor(VmExecutor):
    """An executor on the far side of TVM's RPC, which cannot return a tuple from a call."""

    def _entry_point(self) -> Callable[..., Any]:
        vm, name = self.vm, self.manifest.function

        def main(*arguments: Tensor) -> Any:
            vm.set_input(name, *arguments)
            vm.invoke_stateful(name)
            return vm.get_outputs(name)

        return main

    def _time(self, device: Device, options: dict[str, Any]) -> BenchmarkResult:
        name = self.manifest.function
        self.vm.set_input(name, *self._arguments())
        return self.vm.module.time_evaluator("invoke_stateful", device, **options)(name)


def _initial_value(spec: StateSpec) -> np.ndarray:
    shape, dtype = spec.static_shape or (), np.dtype(spec.dtype)
    if spec.initial is None:
        return np.frombuffer(os.urandom(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return np.full(shape, spec.initial, dtype)


def flatten(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for part in result for tensor in flatten(part)]
