"""A compiled model as a function from NumPy arrays to NumPy arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import errors
from .library import CPU, Library, require_cpu
from .manifest import Manifest, Names, UnknownNameError
from .native import Instance
from .runners import NativeRunner, Outputs, VmRunner
from .threads import resolve_threads

if TYPE_CHECKING:
    from tvm.runtime import Device


class Signature:
    """Call it with arrays by position, by keyword or in one mapping, from any thread.

    Each concurrent call takes an instance of its own, unless all calls share `stateful`.
    """

    def __init__(
        self,
        library: Library,
        manifest: Manifest,
        device: "Device | None",
        threads: int,
        stateful: Any,
    ) -> None:
        self.library = library
        self.inputs = manifest.inputs + manifest.weights
        self.outputs = manifest.outputs
        self.input_names = Names(self.inputs, "input")
        self.output_names = Names(self.outputs, "output")
        self.threads = threads
        self._manifest, self._device = manifest, device
        # The keywords of the last call that used only keywords, in the order of the inputs.
        self._keywords: tuple[str, ...] = ()
        self._stateful = stateful
        self._idle: list[Any] = []

    @property
    def device(self) -> "Device":
        return self.library.usable(self._device)

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        # The shortcuts matter to a small model.
        ordered: Any = arrays
        if named and not arrays and len(named) == len(keywords := self._keywords):
            ordered = []
            for key in keywords:
                if key not in named:
                    ordered = self._order(arrays, named)
                    break
                ordered.append(named[key])
        elif (
            named
            or len(arrays) != len(self.inputs)
            or (arrays and type(arrays[0]) is not np.ndarray)
        ):
            ordered = self._order(arrays, named)
        if self._stateful:
            return self._stateful.run(ordered)
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self._new_runner()
        try:
            return runner.run(ordered)
        finally:
            self._idle.append(runner)

    def _new_runner(self) -> NativeRunner | VmRunner:
        library, manifest = self.library, self._manifest
        if library.native:
            return NativeRunner(Instance(library.native), manifest, self.threads)
        runner = VmRunner(library.instantiate_vm(self._device, self.threads))
        return runner if manifest is library.manifest else runner.sibling(manifest)

    def _order(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        ordered = order_arguments(self.input_names, arrays, named)
        if not arrays:
            self._keywords = tuple(sorted(named, key=self.input_names.position))
        return ordered

    def reset_state(self) -> None:
        """Return the state of every signature to what it was before the first call."""
        if self._stateful:
            self._stateful.reset_state()


class Signatures(dict[str, Signature]):
    refused: Mapping[str, str]

    def __missing__(self, key: str) -> Signature:
        if key in self.refused:
            raise errors.UnsupportedOperatorError(f"signature {key!r}: {self.refused[key]}")
        raise UnknownNameError(f"the model has no signature {key!r}; it has {list(self)}")


class CompiledModel(Signature):
    """A model's default signature. All of its `signatures` share its weights and its state."""

    def __init__(
        self, library: Library, device: "Device | None" = None, threads: int | None = None
    ) -> None:
        manifest = library.manifest
        if device is not None or library.runtime_module is not None or manifest.device_type != CPU:
            library.usable(device)
        else:
            require_cpu(manifest.architecture, manifest.cpu_features)
        threads = resolve_threads(manifest.threads if threads is None else threads)
        super().__init__(library, manifest, device, threads, None)
        first = self._new_runner()
        if manifest.all_states():
            self._stateful = first
        else:
            self._idle.append(first)
        self.signatures = Signatures()
        self.signatures.refused = dict(manifest.refused)
        for entry in manifest.entries:
            if entry.signature is not None:
                stateful = self._stateful and first.sibling(entry)
                self.signatures[entry.signature] = Signature(
                    library, entry, device, threads, stateful
                )
                if entry is manifest:
                    self.signatures[entry.signature]._idle = self._idle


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
