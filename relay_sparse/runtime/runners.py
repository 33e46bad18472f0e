"""One signature of one instance, from NumPy arrays to NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import strings
from .arrays import checked
from .manifest import Manifest, Names, TensorSpec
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


class _Input:
    """An aligned buffer that grows. An array of `shape` and `dtype` may go straight to `view`."""

    def __init__(self, spec: TensorSpec, key: str, point: Callable[[int, Any], None]) -> None:
        self._spec, self._key, self._point = spec, key, point
        self._buffer, self._address = np.empty(0, np.uint8), 0
        self._fixed = [(axis, n) for axis, n in enumerate(spec.shape or ()) if n is not None]
        self.view: Any = None
        self.shape: Any = None
        self.dtype: Any = None

    def set(self, value: Any) -> None:
        if not self._differs_only_where_open(value):
            value = checked(value, self._spec, self._key)
            value = value if isinstance(value, np.ndarray) else value.numpy()
            # Strings and complex numbers are stored as something else.
            self.dtype = value.dtype if value.dtype.name == self._spec.dtype else None
        self.shape = None  # Ctrl-C may stop what follows.
        if self._buffer.size <= value.nbytes + _ALIGNMENT:
            memory = np.empty(value.nbytes * 5 // 4 + 3 * _ALIGNMENT, np.uint8)
            buffer = memory[-memory.ctypes.data % _ALIGNMENT :]
            self._buffer, self._address = buffer, buffer.ctypes.data
        self.view = np.ndarray(value.shape, value.dtype, self._buffer)
        self.view[...] = value
        self._point(self._address, value.shape)
        self.shape = value.shape

    def _differs_only_where_open(self, value: Any) -> bool:
        """Sparse features change size at every call, and `checked` takes longer than a run."""
        if type(value) is not np.ndarray or value.dtype is not self.dtype:
            return False
        shape = value.shape
        if len(shape) != len(self._spec.shape or ()):
            return False
        for axis, extent in self._fixed:  # noqa: SIM110  # A generator is slower.
            if shape[axis] != extent:
                return False
        return True


class _StringInput(_Input):
    """Encodes a bytes array like the last one straight into the buffer."""

    _layout: Any = None
    _encode: Callable[[np.ndarray], Any]

    def set(self, value: Any) -> None:
        layout = (value.dtype, value.shape) if type(value) is np.ndarray else None
        if layout and layout == self._layout:
            self._encode(value)
            return
        self._layout = None
        super().set(value)
        if layout and value.dtype.kind == "S":
            self._encode, self._layout = strings.encoder_into(self.view), layout


class NativeRunner:
    def __init__(self, instance: Instance, manifest: Manifest, threads: int) -> None:
        self.lock = instance.lock
        self.reset_state = instance.reset
        self._call, self._threads = Call(instance, manifest, threads), threads
        slots = manifest.inputs + manifest.weights
        self._inputs = [
            (_StringInput if spec.dtype == strings.STRING else _Input)(
                spec, key, functools.partial(self._call.point_input, slot)
            )
            for slot, (spec, key) in enumerate(zip(slots, Names(slots, "input").keys, strict=True))
        ]
        self._names = Names(manifest.outputs, "output")
        self._texts = [i for i, x in enumerate(manifest.outputs) if x.dtype == strings.STRING]
        self._is_fixed = all(x.static_shape is not None for x in manifest.outputs)
        self._outputs: list[tuple[str, np.ndarray]] = []
        self._placement = b""
        self._has_steady_outputs = False

    def sibling(self, manifest: Manifest) -> "NativeRunner":
        """Another signature, on the same state."""
        return NativeRunner(self._call.instance, manifest, self._threads)

    def run(self, arrays: Sequence[Any]) -> Outputs:
        # For a small model this method is most of the time. Hence the shortcuts, and the counter
        # in place of enumerate, which costs as much as a small kernel.
        with self.lock:
            slot = 0
            for array in arrays:
                own = self._inputs[slot]
                if (
                    type(array) is np.ndarray
                    and array.dtype is own.dtype
                    and array.shape == own.shape
                ):
                    own.view[...] = array
                else:
                    own.set(array)
                slot += 1  # noqa: SIM113
            self._call.run()
            if not self._has_steady_outputs:
                self._find_outputs()
            outputs = Outputs()
            outputs.names = self._names
            for key, view in self._outputs:
                outputs[key] = view.copy()
            return outputs

    def _find_outputs(self) -> None:
        if self._outputs and not self._texts and self._placement == self._call.placement():
            return
        arrays = self._call.outputs()
        for position in self._texts:
            arrays[position] = strings.decode(arrays[position])
        self._outputs = list(zip(self._names.keys, arrays, strict=True))
        self._placement = self._call.placement()
        self._has_steady_outputs = self._is_fixed and not self._texts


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
