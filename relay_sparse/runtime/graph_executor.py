"""Relay's graph executor interface."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult

from .executor import Executor
from .library import Library
from .manifest import describe


class GraphModule:
    """Set inputs, run, read outputs. Give each Python thread a module of its own.

    An input or output is picked by position, tensor name or signature name.
    """

    def __init__(self, module: Executor) -> None:
        if not isinstance(module, Executor):
            raise TypeError(f'expected lib["default"](device), got {type(module).__name__}')
        self.module = module
        self._destinations: dict[int, Tensor] = {}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return getattr(self, name)

    def set_input(self, key: int | str | None = None, value: Any = None, **params: Any) -> None:
        """Copy one input, and any that are given by keyword."""
        self._assign(self.module.set_input, key, value, params)

    def set_input_zero_copy(
        self, key: int | str | None = None, value: Any = None, **params: Any
    ) -> None:
        """Make later runs read the caller's tensor, which must be aligned and on the device."""
        self._assign(self.module.lend_input, key, value, params)

    def _assign(
        self,
        store: Callable[[int, Any], None],
        key: int | str | None,
        value: Any,
        params: dict[str, Any],
    ) -> None:
        if key is not None:
            store(self.module.input_names.position(key), value)
        elif value is not None:  # set_input(**inputs), where an input is named "value"
            params = {"value": value, **params}
        for name, array in params.items():
            # Relay scripts pass their weights both to build and to set_input.
            bound = self.module.library.bound_params.get(name)
            if bound is None:
                store(self.module.input_names.position(name), array)
            elif not np.array_equal(bound.numpy(), _to_numpy(array), equal_nan=True):
                raise ValueError(f"{name!r} was bound at build time; build again to change it")

    def set_output_zero_copy(self, key: int | str, value: Tensor) -> None:
        """Make later runs leave this output in `value`. It costs one copy."""
        if not isinstance(value, Tensor):
            raise TypeError(f"the destination must be a TVM tensor, got {type(value).__name__}")
        self._destinations[self.module.output_names.position(key)] = value

    def run(self, /, **inputs: Any) -> None:
        if inputs:
            self._assign(self.module.set_input, None, None, inputs)
        self.module.run()
        if self._destinations:
            for position, destination in self._destinations.items():
                self.get_output(position, destination)

    def get_output(self, index: int | str, out: Tensor | None = None) -> Tensor:
        """An output, in the executor's memory. `.numpy()` or `out` copies it.

        If its shape is fixed, each later run overwrites the tensor that this returns.
        """
        position = self.module.output_names.position(index)
        if out is None:
            return self.module.get_output(position)
        return copy_out(self.module.outputs[position], out)

    def get_input(self, index: int | str, out: Tensor | None = None) -> Tensor:
        return copy_out(self.module.get_input(self.module.input_names.position(index)), out)

    def get_num_outputs(self) -> int:
        return len(self.module.manifest.outputs)

    def get_num_inputs(self) -> int:
        """The model's inputs, plus any weights that were not bound at build time."""
        return len(self.module.slots)

    def get_input_index(self, name: str) -> int:
        return self.module.input_names.positions.get(name, -1)

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The shapes and the dtypes of the model's inputs, by name."""
        named = list(zip(self.module.input_names.keys, self.module.manifest.inputs, strict=False))
        return {key: spec.shape for key, spec in named}, {key: spec.dtype for key, spec in named}

    def load_params(self, params_bytes: bytes) -> None:
        """Set weights from the bytes that `save_param_dict` returned."""
        self._assign(self.module.set_input, None, None, _load_params(params_bytes))

    def share_params(self, other: "GraphModule", params_bytes: bytes) -> None:
        """Use `other`'s copy of each weight named in `params_bytes`."""
        for name in _load_params(params_bytes).keys() - self.module.library.bound_params.keys():
            self.set_input_zero_copy(name, other.get_input(name))

    def reset_state(self) -> None:
        """Return a recurrent model's state to what it was before the first run."""
        self.module.reset_state()

    def debug_get_output(self, node: int | str, out: Tensor | None = None) -> Tensor:
        raise NotImplementedError("intermediate tensors need debug_executor.create")

    def benchmark(
        self,
        device: Device,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: int | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        **inputs: Any,
    ) -> BenchmarkResult:
        """Seconds per run. `end_to_end` includes copying `inputs` in and the outputs out."""
        self._assign(self.module.set_input, None, None, inputs)
        result = self.module.time_evaluator(
            func_name,
            device,
            repeat=repeat,
            number=number,
            min_repeat_ms=min_repeat_ms or 0,
            limit_zero_time_iterations=limit_zero_time_iterations,
            cooldown_interval_ms=cooldown_interval_ms,
            repeats_to_cooldown=repeats_to_cooldown,
        )()
        if not end_to_end:
            return result
        calls = max(number, round((min_repeat_ms or 0) / 1e3 / result.median))
        return BenchmarkResult([self._time_with_copies(inputs, calls) for _ in range(repeat)])

    def _time_with_copies(self, inputs: dict[str, Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self._assign(self.module.set_input, None, None, inputs)
            for output in self.module.run():
                output.numpy()
        return (time.perf_counter() - start) / calls


def create(graph_json_str: str | None, libmod: Library, device: Device) -> GraphModule:
    """The graph is part of the library here, so `graph_json_str` is not read."""
    return GraphModule(libmod.instantiate(device))


def copy_out(tensor: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return tensor
    if (out.shape, out.dtype) != (tensor.shape, tensor.dtype):
        wanted, found = describe(tensor.dtype, tensor.shape), describe(out.dtype, out.shape)
        raise ValueError(f"the destination must be {wanted}, got {found}")
    return tensor.copyto(out)


def _load_params(params_bytes: bytes) -> dict[str, Tensor]:
    return {str(name): value for name, value in tvm.runtime.load_param_dict(params_bytes).items()}


def _to_numpy(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)
