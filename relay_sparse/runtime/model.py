"""A compiled model as a function from NumPy arrays to NumPy arrays."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm.runtime import Device

from .executor import Executor
from .library import Library
from .manifest import Names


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
        # Each concurrent call takes an executor of its own, unless calls share the model's state.
        self._idle = [first]
        self._stateful = first if library.manifest.states else None
        self._state_lock = threading.Lock()

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        if named or len(arrays) != len(self.inputs) or (arrays and _is_mapping(arrays[0])):
            arrays = order_arguments(self.input_names, arrays, named)
        if self._stateful:
            with self._state_lock:
                return self._run(self._stateful, arrays)
        try:
            executor = self._idle.pop()
        except IndexError:
            executor = self.library.instantiate(self.device, self.threads)
        try:
            return self._run(executor, arrays)
        finally:
            self._idle.append(executor)

    def _run(self, executor: Executor, arrays: tuple[Any, ...]) -> Outputs:
        for slot, array in enumerate(arrays):
            executor.set_input(slot, array)
        outputs = Outputs()
        outputs.names = names = self.output_names
        # Always a copy: a result may be a view of an input buffer or of a weight.
        for position, tensor in enumerate(executor.run()):
            array = np.from_dlpack(tensor).copy() if self._viewable else tensor.numpy()
            outputs[names.keys[position]] = array
        return outputs

    def reset_state(self) -> None:
        """Return a recurrent model's state to what it was before the first call."""
        if self._stateful:
            with self._state_lock:
                self._stateful.reset_state()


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
