"""Finds the first tensor of a model that differs from LiteRT's."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from ...driver.build import BuiltLibrary
from ...runtime.executor import Executor
from ...runtime.manifest import COMPLEX
from ..source_map import Probe, SourceMap
from .compare import compare
from .litert import Interpreter
from .report import Divergence


def first_divergence(
    library: BuiltLibrary, executor: Executor, oracle: Interpreter, tolerance: float
) -> Divergence | None:
    """Both `executor` and `oracle`, which keeps all its tensors, have just run the same inputs."""
    source = SourceMap(library.ir_mod["main"])

    def search(variables: Sequence[str]) -> Divergence | None:
        if not variables:
            return None
        probe = Probe(library, variables, executor.device)
        for variable, tensor in probe.read(executor.replay_arguments()).items():
            origin, actual = source.origins[variable], tensor.numpy()
            expected = oracle.tensor(origin.tensor_index)
            if expected.dtype == np.dtype(COMPLEX):
                actual = actual.view(COMPLEX)
            comparison = compare(origin.tensor_name, actual, expected, tolerance)
            if not comparison.matches:
                return Divergence(**asdict(origin), detail=comparison.detail)
        return None

    tensors = [variable for variable in source.origins if variable in source.variables]
    if found := search(tensors):
        return found
    # Exposing every tensor undid the fusion, and the fault with it. Expose only what kernels write.
    kernels = {
        source.original(kernel.variables[-1]): kernel
        for kernel in library.kernels
        if kernel.variables
    }
    if found := search([variable for variable in tensors if variable in kernels]):
        return replace(found, fused=source.label(kernels[f"t{found.tensor_index}"].variables))
    return None
