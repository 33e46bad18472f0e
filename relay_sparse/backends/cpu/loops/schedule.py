"""Give any fused function its CPU loops."""

from tvm import tirx

from ....kernels.builder import Kernel
from ....kernels.stages import Stage, reschedule
from ..machine import Machine
from .elementwise import emit_elementwise
from .pieces import pieces
from .reduction import emit_reduction
from .transcendental import replace_transcendentals


def schedule(function: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    def emit(k: Kernel, stage: Stage) -> None:
        if stage.reduce:
            emit_reduction(k, machine, stage)
        else:
            emit_elementwise(k, stage)

    scheduled = reschedule(function, emit, cut=pieces)
    return scheduled.with_body(replace_transcendentals(scheduled.body))
