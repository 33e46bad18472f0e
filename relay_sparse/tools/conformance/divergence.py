"""Finds the first tensor of a model that differs from LiteRT's."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from ...driver.build import BuiltLibrary
from ...runtime.manifest import COMPLEX
from ..source_map import Probe, SourceMap
from .compare import compare
from .litert import Arrays
from .report import Divergence
from .stepwise import Values


def first_divergence(
    library: BuiltLibrary, calls: Sequence[Arrays], values: Values, tolerance: float
) -> Divergence | None:
    """`values` are what the tensors should hold in the last of `calls`."""
    executor = library.instantiate_vm()
    for arrays in calls:
        for slot, array in enumerate(arrays):
            executor.set_input(slot, array)
        executor.run()
    source = SourceMap(library.ir_mod["main"])

    def search(variables: Sequence[str]) -> Divergence | None:
        if not variables:
            return None
        probe = Probe(library, variables, executor.device)
        for variable, tensor in probe.read(executor.replay_arguments()).items():
            origin, actual = source.origins[variable], tensor.numpy()
            expected = values[origin.tensor_index]
            if expected.dtype == np.dtype(COMPLEX):
                actual = actual.view(COMPLEX)
            comparison = compare(origin.tensor_name, actual, expected, tolerance)
            if not comparison.matches:
                return Divergence(**asdict(origin), detail=comparison.detail)
        return None

    tensors = [
        variable
        for variable, origin in source.origins.items()
        if variable in source.variables and origin.tensor_index in values
    ]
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
