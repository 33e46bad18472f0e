"""A compiled model as a function from NumPy arrays to NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm.runtime import Device, Tensor

from .executor import Executor
from .library import Library
from .manifest import Names


class Outputs(dict[str, np.ndarray]):
    """Arrays by tensor name, in the model's order. A position or signature name also finds one."""

    __slots__ = ("names",)
    names: Names

    def __missing__(self, key: int | str) -> np.ndarray:
        return self[self.names.keys[self.names.position(key)]]


def _copy_results(executor: Executor, results: list[Tensor], outputs: Outputs) -> Outputs:
    """Always a copy: a result may be a view of an input buffer or of a weight."""
    named = zip(outputs.names.keys, results, strict=True)
    if not executor.can_view_outputs:
        outputs.update((key, tensor.numpy()) for key, tensor in named)
        return outputs
    views = [(key, np.from_dlpack(tensor)) for key, tensor in named]
    if executor.plan:
        executor.plan.views = views
    outputs.update((key, view.copy()) for key, view in views)
    return outputs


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
        # The keywords of the last call that used only keywords, in the order of the inputs.
        self._keywords: tuple[str, ...] = ()
        # Each concurrent call takes an executor of its own, unless calls share the model's state.
        self._stateful = first if library.manifest.states else None
        self._idle = [first]

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        # For a small model this method is most of the time. Hence the shortcuts, and the counter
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
        if stateful := self._stateful:
            executor = stateful
            executor.lock.acquire()
        else:
            try:
                executor = self._idle.pop()
            except IndexError:
                executor = self.library.instantiate(self.device, self.threads)
        try:
            position = 0
            for array in ordered:
                executor.set_input(position, array)
                position += 1  # noqa: SIM113
            results, outputs = executor.run(), Outputs()
            outputs.names = self.output_names
            plan = executor.plan
            if plan is None or plan.views is None:
                return _copy_results(executor, results, outputs)
            for key, view in plan.views:
                outputs[key] = view.copy()
            return outputs
        finally:
            if stateful:
                executor.lock.release()
            else:
                self._idle.append(executor)

    def _order(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        ordered = order_arguments(self.input_names, arrays, named)
        if not arrays:
            self._keywords = tuple(sorted(named, key=self.input_names.position))
        return ordered

    def reset_state(self) -> None:
        """Return a recurrent model's state to what it was before the first call."""
        if self._stateful:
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
