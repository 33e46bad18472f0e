"""What a backend adds to the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from ..ir.graph import Dataflow, Var

Pass = Callable[[tvm.IRModule], tvm.IRModule]


@dataclass(frozen=True)
class Backend:
    layer_steps: Mapping[str, Pass]  # They replace layers by tuned kernels.
    schedule: Callable[[tirx.PrimFunc], tirx.PrimFunc]  # It writes the loops of all else.
    finalize: Sequence[tvm.transform.Pass]  # They plan memory and lower to the VM.
    # Whether a compound operator should reach the rules whole.
    keeps: Callable[[Dataflow, Var], bool] = lambda _graph, _var: False
