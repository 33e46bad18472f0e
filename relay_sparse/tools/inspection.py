"""What is in a model, and which kernel each of its layers gets."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..driver.build import BuiltLibrary
from ..driver.compile import BuildOptions, build_model
from ..errors import UnsupportedOperatorError
from ..frontends import ModelSummary, describe
from .source_map import Origin, SourceMap

# Each of these is listed, whatever became of it.
_LAYER_OPCODES = re.compile(r".*CONV.*|FULLY_CONNECTED|BATCH_MATMUL|.*POOL_2D|RESIZE_.*", re.I)


@dataclass(frozen=True)
class LayerRow:
    """`density` is the share of the layer's weights that are not zero.

    `rule` names the backend's rule that took it, and `declined` gives the earlier rules' reasons.
    """

    operator: str
    tensor: str
    density: float | None
    method: str
    reason: str
    kernel: str
    rule: str = ""
    declined: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection:
    """If the model cannot be built, `refusal` says why and there are no layers."""

    summary: ModelSummary
    layers: tuple[LayerRow, ...] = ()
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


def layers(library: BuiltLibrary) -> tuple[LayerRow, ...]:
    """In the order of the model's operators."""
    source = SourceMap(library.ir_mod["main"])
    rows: list[tuple[int, LayerRow]] = []
    kernel_of: dict[Origin | None, str] = {}
    for kernel in library.kernels:
        kernel_of |= {source.owner(variable): kernel.name for variable in kernel.variables}
        for choice in kernel.layers:
            origin = source.owner(choice.variable)
            row = LayerRow(
                origin.operator if origin else "",
                origin.tensor_name if origin else choice.variable,
                choice.density,
                choice.method,
                choice.reason,
                kernel.name,
                choice.rule,
                dict(choice.declined),
            )
            rows.append((origin.operator_index if origin else len(rows), row))
    tuned = {kernel.name for kernel in library.kernels if kernel.layers}
    listed = {row.operator for _, row in rows}
    for origin in source.origins.values():
        if origin.operator not in listed and _LAYER_OPCODES.fullmatch(origin.opcode):
            name = kernel_of.get(origin, "")
            row = LayerRow(origin.operator, origin.tensor_name, None, *_fate(name, tuned), name)
            rows.append((origin.operator_index, row))
    return tuple(row for _, row in sorted(rows, key=lambda pair: pair[0]))


def _fate(kernel: str, tuned: set[str]) -> tuple[str, str]:
    """The method and the reason, for an operator that no rule was asked about."""
    if not kernel:
        return "removed", "its result is a constant, a view of its input, or never used"
    if kernel in tuned:
        return "fused", "it is a step of a neighbouring layer's kernel"
    return "portable", "no kind of layer has its types, open sizes or run-time weights"
