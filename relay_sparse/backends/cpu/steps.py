"""The pipeline's steps for CPU targets."""

from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.target import Target

from ...ir.origins import Origins
from ..backend import Backend
from .loops.schedule import schedule
from .machine import machine_for
from .planner import lower_layers, takes_whole
from .skip_dense import skip_dense


def backend(target: Target, threads: int, origins: Origins) -> Backend:
    machine = machine_for(target, threads)
    return Backend(
        layer_steps={
            "skip_dense": lambda mod: skip_dense(mod, origins),
            "layers": lambda mod: lower_layers(mod, origins, machine),
        },
        schedule=lambda function: schedule(function, machine),
        finalize=stock.finalize_passes(target),
        keeps=lambda graph, var: takes_whole(graph, var, machine),
    )
