"""The pipeline's steps for GPU targets."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.target import Target

from ...ir.origins import Origins
from ...runtime.cuda import precise_math
from .capture import capture_graphs
from .planner import lower_layers
from .schedule import schedule

__all__ = ["build", "finalize_passes", "layer_steps", "schedule"]


def layer_steps(origins: Origins) -> dict[str, Callable[[tvm.IRModule], tvm.IRModule]]:
    return {"layers": lambda mod: lower_layers(mod, origins)}


def finalize_passes(target: Target) -> list[tvm.transform.Pass]:
    plan_memory, *rest = stock.finalize_passes(target)
    return [plan_memory, *([capture_graphs] if target.kind.name == "cuda" else []), *rest]


def build(mod: tvm.IRModule, target: Target, **options: Any) -> tvm.runtime.Executable:
    with precise_math():
        return relax.build(mod, target, **options)
