"""The pipeline's steps for GPU targets."""

from collections.abc import Callable

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cpu_generic.pipeline import finalize_passes

from ..origins import Origins

__all__ = ["build", "finalize_passes", "layer_steps", "schedule"]

build = relax.build


def layer_steps(origins: Origins) -> dict[str, Callable[[tvm.IRModule], tvm.IRModule]]:
    return {}


def schedule(function: tirx.PrimFunc) -> tirx.PrimFunc:
    raise NotImplementedError("GPU targets have no schedules yet")
