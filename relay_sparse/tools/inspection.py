"""What is in a model, and which kernel each of its layers gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..driver.build import BuiltLibrary
from ..driver.compile import BuildOptions, build_model
from ..errors import UnsupportedOperatorError
from ..frontends import ModelSummary, describe
from .source_map import SourceMap


@dataclass(frozen=True)
class Layer:
    """A convolution or product. `density` is the share of its weights that are not zero."""

    operator: str
    tensor: str
    density: float | None
    method: str
    reason: str
    kernel: str


@dataclass(frozen=True)
class Inspection:
    """If the model cannot be built, `refusal` says why and there are no layers."""

    summary: ModelSummary
    layers: tuple[Layer, ...] = ()
    kernel_calls: int = 0
    refusal: str | None = None


def inspect(
    model: Any, options: BuildOptions, on_stage: Callable[[str], None] = lambda stage: None
) -> Inspection:
    inspection = Inspection(describe(model))
    try:
        library = build_model(model, options, on_stage)
    except UnsupportedOperatorError as error:
        return replace(inspection, refusal=str(error))
    return replace(inspection, layers=layers(library), kernel_calls=len(library.kernels))


def layers(library: BuiltLibrary) -> tuple[Layer, ...]:
    source = SourceMap(library.ir_mod["main"])
    found = []
    for kernel in library.kernels:
        for choice in kernel.layers:
            origin = source.owner(choice.variable)
            names = (origin.operator, origin.tensor_name) if origin else ("", choice.variable)
            found.append(Layer(*names, choice.density, choice.method, choice.reason, kernel.name))
    return tuple(found)
