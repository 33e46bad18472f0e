"""What the debug executor saw in one run."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from tvm.runtime import Tensor

from . import text
from .profile import KernelTime, Report


@dataclass
class DebugNode:
    """An input or a kernel call. `inputs` holds a node's index and one of its outputs."""

    name: str
    kernel: str | None
    shapes: list[str] = field(default_factory=list)
    inputs: list[tuple[int, int]] = field(default_factory=list)
    operators: str = ""
    method: str = ""
    seconds: list[float] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)


@dataclass
class DebugResult:
    """Kernels' tensors are in the layouts that the kernels use."""

    nodes: list[DebugNode] = field(default_factory=list)

    def get_graph_nodes(self) -> list[dict[str, Any]]:
        return [
            {
                "op": node.kernel or "param",
                "name": node.name,
                "inputs": [self.nodes[source].name for source, _ in node.inputs],
                "attrs": {"operators": node.operators, "outputs": node.shapes},
            }
            for node in self.nodes
        ]

    def get_output_tensors(self) -> dict[str, Tensor]:
        return {
            f"{node.name}____topo-index:{index}____output-num:{number}": tensor
            for index, node in enumerate(self.nodes)
            for number, tensor in enumerate(node.tensors)
        }

    def report(self) -> Report:
        return Report(
            [
                KernelTime(
                    node.kernel,
                    statistics.median(node.seconds) * 1e6,
                    node.operators,
                    node.method,
                    " ".join(node.shapes),
                )
                for node in self.nodes
                if node.kernel
            ]
        )

    def table(self, sort_by_time: bool) -> str:
        """With the columns of Relay's debugger."""
        report = self.report()
        pairs = list(zip((node for node in self.nodes if node.kernel), report.calls, strict=True))
        if sort_by_time:
            pairs.sort(key=lambda pair: -pair[1].microseconds)
        rows: list[list[object]] = [
            [
                node.name,
                call.operators,
                f"{call.microseconds:.1f}",
                f"{report.percent(call.microseconds):.1f}",
                call.outputs,
                len(node.inputs),
                len(node.shapes),
                " ".join(f"{seconds * 1e6:.1f}" for seconds in node.seconds),
            ]
            for node, call in pairs
        ]
        if sort_by_time:
            rows.append(["Total_time", "", f"{report.total_microseconds:.1f}"])
        headers = ["DebugNode Name", "Ops", "Time(us)>", "Time(%)>", "Shape", "Inputs>", "Outputs>"]
        return text.render(text.table([*headers, "Measurements(us)"], rows))
