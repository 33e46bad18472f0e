"""One signature of one instance, from NumPy arrays to NumPy arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import strings
from .arrays import checked
from .manifest import Manifest, Names
from .native import Call, Instance

if TYPE_CHECKING:
    from .executor import VmExecutor

_ALIGNMENT = 64


class Outputs(dict[str, np.ndarray]):
    """Arrays by tensor name, in the model's order. A position or signature name also finds one."""

    __slots__ = ("names",)
    names: Names

    def __missing__(self, key: int | str) -> np.ndarray:
        return self[self.names.keys[self.names.position(key)]]


class NativeRunner:
    def __init__(self, instance: Instance, manifest: Manifest, threads: int) -> None:
        self.lock = instance.lock
        self.reset_state = instance.reset
        self._call, self._threads = Call(instance, manifest, threads), threads
        self._slots = manifest.inputs + manifest.weights
        self._input_keys = Names(self._slots, "input").keys
        self._names = Names(manifest.outputs, "output")
        self._buffers = [np.empty(0, np.uint8)] * len(self._slots)
        # For each input, the latest view of its buffer, with that view's shape and dtype.
        self._inputs: list[tuple[Any, Any, Any]] = [(None, None, None)] * len(self._slots)
        self._texts = [i for i, x in enumerate(manifest.outputs) if x.dtype == strings.STRING]
        self._is_fixed = all(x.static_shape is not None for x in manifest.outputs)
        self._outputs: list[tuple[str, np.ndarray]] = []

    def sibling(self, manifest: Manifest) -> "NativeRunner":
        """Another signature, on the same state."""
        return NativeRunner(self._call.instance, manifest, self._threads)

    def run(self, arrays: Sequence[Any]) -> Outputs:
        # For a small model this method is most of the time. Hence the shortcuts, and the counter
        # in place of enumerate, which costs as much as a small kernel.
        with self.lock:
            slot = 0
            for array in arrays:
                view, shape, dtype = self._inputs[slot]
                if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
                    view[...] = array
                else:
                    self._set_input(slot, array)
                slot += 1  # noqa: SIM113
            self._call.run()
            outputs = Outputs()
            outputs.names = self._names
            for key, view in self._outputs or self._find_outputs():
                outputs[key] = view.copy()
            return outputs

    def _set_input(self, slot: int, value: Any) -> None:
        value = checked(value, self._slots[slot], self._input_keys[slot])
        array = value if isinstance(value, np.ndarray) else value.numpy()
        self._inputs[slot] = None, None, None  # Ctrl-C may stop what follows.
        if self._buffers[slot].size < array.nbytes + 2 * _ALIGNMENT:
            self._buffers[slot] = np.empty(array.nbytes + 2 * _ALIGNMENT, np.uint8)
        buffer = self._buffers[slot]
        start = buffer.ctypes.data
        view = np.ndarray(array.shape, array.dtype, buffer, -start % _ALIGNMENT)
        view[...] = array
        self._call.point_input(slot, start + -start % _ALIGNMENT, array.shape)
        self._inputs[slot] = view, view.shape, view.dtype

    def _find_outputs(self) -> list[tuple[str, np.ndarray]]:
        arrays = self._call.outputs()
        for position in self._texts:
            arrays[position] = strings.decode(arrays[position])
        views = list(zip(self._names.keys, arrays, strict=True))
        if self._is_fixed and not self._texts:
            self._outputs = views
        return views


class VmRunner:
    def __init__(self, executor: "VmExecutor") -> None:
        self.lock = executor.lock
        self.reset_state = executor.reset_state
        self._executor = executor

    def sibling(self, manifest: Manifest) -> "VmRunner":
        return VmRunner(self._executor.sibling(manifest))

    def run(self, arrays: Sequence[Any]) -> Outputs:
        executor = self._executor
        with self.lock:
            for slot, array in enumerate(arrays):
                executor.set_input(slot, array)
            copies = (tensor.numpy() for tensor in executor.run())
            outputs = Outputs(zip(executor.output_names.keys, copies, strict=True))
        outputs.names = executor.output_names
        return outputs
