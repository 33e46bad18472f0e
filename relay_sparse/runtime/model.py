"""A compiled model as a function from NumPy arrays to NumPy arrays."""

import ctypes
import math
from collections.abc import Mapping
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from tvm.runtime import Device, Tensor

from .executor import Executor
from .library import Library
from .manifest import Names

# Above this, reusing the last result's memory saves more than the call that frees it costs.
_SMALL_ELEMENTS = 4096
_MOST_WINDOWS = 64


class Outputs(dict[str, np.ndarray]):
    """Arrays by tensor name, in the model's order. A position or signature name also finds one."""

    __slots__ = ("names",)
    names: Names

    def __missing__(self, key: int | str) -> np.ndarray:
        return self[self.names.keys[self.names.position(key)]]


class CompiledModel:
    """Call it with arrays by position, by keyword or in one mapping, from any thread."""

    def __init__(
        self, library: Library, device: Device | None = None, threads: int | None = None
    ) -> None:
        first = library.instantiate(device, threads)
        self.library = library
        self.inputs = first.slots
        self.outputs = library.manifest.outputs
        self.input_names = first.input_names
        self.output_names = first.output_names
        self.device = first.device
        self.threads = first.threads
        self._viewable = all(first.can_view(spec) for spec in self.outputs)
        self._has_small_outputs = all(
            spec.static_shape is not None and 0 < math.prod(spec.static_shape) <= _SMALL_ELEMENTS
            for spec in self.outputs
        )
        # Per output: its key, and NumPy's view of each address that the VM has left it at.
        self._windows: list[tuple[str, dict[int, np.ndarray]]] = [
            (key, {}) for key in self.output_names.keys
        ]
        # The keywords of the last call that used only keywords, in the order of the inputs.
        self._keywords: tuple[str, ...] = ()
        # Each concurrent call takes an executor of its own, unless calls share the model's state.
        self._is_stateful = bool(library.manifest.states)
        self._idle: SimpleQueue[Executor] = SimpleQueue()
        self._idle.put(first)

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        # For a small model this method is most of the time. Hence the shortcuts, and the counters
        # in place of enumerate, which costs as much as a small kernel.
        ordered: Any = arrays
        if named and not arrays and len(named) == len(keywords := self._keywords):
            ordered = []
            for key in keywords:
                if key not in named:
                    ordered = self._order(arrays, named)
                    break
                ordered.append(named[key])
        elif named or len(arrays) != len(self.inputs) or (arrays and _is_mapping(arrays[0])):
            ordered = self._order(arrays, named)
        try:
            executor = self._idle.get(self._is_stateful)
        except Empty:
            executor = self.library.instantiate(self.device, self.threads)
        try:
            position = 0
            for array in ordered:
                executor.set_input(position, array)
                position += 1  # noqa: SIM113
            outputs = Outputs()
            outputs.names = self.output_names
            position = 0
            # Always a copy: a result may be a view of an input buffer or of a weight.
            for tensor in executor.compute():
                key, windows = self._windows[position]
                window = windows.get(tensor.data_ptr()) if windows else None
                outputs[key] = self._read(tensor, windows) if window is None else window.copy()
                position += 1  # noqa: SIM113
            if not self._has_small_outputs:
                executor.release_result()
            return outputs
        finally:
            self._idle.put(executor)

    def _order(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        ordered = order_arguments(self.input_names, arrays, named)
        if not arrays:
            self._keywords = tuple(sorted(named, key=self.input_names.position))
        return ordered

    def _read(self, tensor: Tensor, windows: dict[int, np.ndarray]) -> np.ndarray:
        if not self._viewable:
            return tensor.numpy()
        view = np.from_dlpack(tensor)
        if self._has_small_outputs and len(windows) < _MOST_WINDOWS:
            # It owns nothing, so the block returns to the pool. It is read only while this output,
            # whose shape is fixed, is at this address again.
            memory = (ctypes.c_byte * view.nbytes).from_address(tensor.data_ptr())
            windows[tensor.data_ptr()] = np.ndarray(view.shape, view.dtype, memoryview(memory))
        return view.copy()

    def reset_state(self) -> None:
        """Return a recurrent model's state to what it was before the first call."""
        if self._is_stateful:
            executor = self._idle.get()
            try:
                executor.reset_state()
            finally:
                self._idle.put(executor)


def _is_mapping(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, Mapping)


def order_arguments(
    names: Names, arrays: tuple[Any, ...], named: Mapping[Any, Any]
) -> tuple[Any, ...]:
    """One value per input, in order, from a call's positional and keyword arguments."""
    pairs = list(named.items())
    if len(arrays) == 1 and _is_mapping(arrays[0]):
        pairs += arrays[0].items()
        arrays = ()
    count = len(names.keys)
    if len(arrays) > count:
        raise ValueError(f"the model takes {count} inputs, got {len(arrays)}")
    ordered = [*arrays, *[None] * (count - len(arrays))]
    for key, value in pairs:
        slot = names.position(key)
        if ordered[slot] is not None:
            raise ValueError(f"input {names.keys[slot]!r} was given twice")
        ordered[slot] = value
    for slot, value in enumerate(ordered):
        if value is None:
            raise ValueError(f"input {names.keys[slot]!r} is missing")
    return tuple(ordered)
