"""The pipeline's steps for GPU targets."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.target import Target

from ...ir.origins import Origins
from ...runtime.cuda import precise_math
from ..backend import Backend
from .capture import capture_graphs
from .machine import machine_for
from .planner import lower_layers
from .schedule import schedule


def backend(target: Target, _threads: int, origins: Origins) -> Backend:
    machine = machine_for(target)
    plan_memory, *rest = stock.finalize_passes(target)
    return Backend(
        layer_steps={"layers": lambda mod: lower_layers(mod, origins, machine)},
        schedule=lambda function: schedule(function, machine),
        finalize=[plan_memory, *([capture_graphs] if target.kind.name == "cuda" else []), *rest],
    )


def build(mod: tvm.IRModule, target: Target, **options: Any) -> tvm.runtime.Executable:
    with precise_math():
        return relax.build(mod, target, **options)
