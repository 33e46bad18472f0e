"""Relay's debug executor: time per kernel, tensor dumps, and any tensor of the model by name."""

import contextlib
import json
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult

from .builder import BuiltLibrary
from .probes import Probe, SourceMap
from .runtime.files import PathLike, replacing
from .runtime.graph_executor import GraphModule, copy_out
from .runtime.manifest import describe
from .runtime.profile import KernelTime, Report
from .runtime.trace import KernelCall, traced

__all__ = ["GraphModuleDebug", "Report", "create"]

GRAPH_FILE = "_tvmdbg_graph_dump.json"
TENSOR_FILE = "output_tensors.params"
TRACE_FILE = "_tvmdbg_execution_trace.json"


@dataclass
class Node:
    """An input or a kernel call. `inputs` holds a node's index and one of its outputs."""

    name: str
    kernel: str | None
    shapes: list[str]
    inputs: list[tuple[int, int]] = field(default_factory=list)
    operators: str = ""
    method: str = ""
    seconds: list[float] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)


@dataclass
class DebugResult:
    """What the latest `run` saw. Kernels' tensors are in the layouts that the kernels use."""

    nodes: list[Node] = field(default_factory=list)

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


class GraphModuleDebug(GraphModule):
    """Its nodes are the inputs, then the kernel calls in the order that they run.

    Timing options are those of TVM's `time_evaluator`. Only `run` advances a model's state.
    """

    def __init__(
        self, library: BuiltLibrary, device: Device | None, dump_root: PathLike | None
    ) -> None:
        if not isinstance(library, BuiltLibrary):
            raise TypeError("debugging needs what build() returned: an exported file has no source")
        super().__init__(library.instantiate(device))
        self.debug_datum = DebugResult()
        self._library = library
        self._source = SourceMap(library.ir_mod["main"])
        self._probe: Probe | None = None
        self._dump_root = None if dump_root is None else Path(dump_root)
        self._made: list[Path] = []

    def run(
        self,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: int = 1,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        sort_by_time: bool = True,
        **inputs: Any,
    ) -> None:
        """Run the model, time each kernel, print the table and write the dumps."""
        self.set_input(None, None, **inputs)
        timed = self._timed_nodes(
            number=number,
            repeat=repeat,
            min_repeat_ms=min_repeat_ms,
            limit_zero_time_iterations=limit_zero_time_iterations,
            cooldown_interval_ms=cooldown_interval_ms,
            repeats_to_cooldown=repeats_to_cooldown,
        )
        self.debug_datum = DebugResult(self._nodes(super().run, keep_tensors=True))
        for node, measured in zip(self.debug_datum.nodes, timed, strict=True):
            node.seconds = measured.seconds
        self._dump()
        print(self.debug_datum.report().table(sort=sort_by_time, aggregate=False))

    def profile(self, collectors: None = None, **inputs: Any) -> Report:
        if collectors:
            raise NotImplementedError("this TVM has no metric collectors; only time is measured")
        self.set_input(None, None, **inputs)
        return DebugResult(self._timed_nodes(number=1, repeat=5, min_repeat_ms=1)).report()

    def run_individual(
        self, number: int, repeat: int = 1, min_repeat_ms: int = 0, **options: int
    ) -> list[list[float]]:
        """Seconds per call, by node and then by repeat."""
        nodes = self._timed_nodes(
            number=number, repeat=repeat, min_repeat_ms=min_repeat_ms, **options
        )
        return [node.seconds or [0.0] * repeat for node in nodes]

    def run_individual_node(
        self, index: int, number: int = 10, repeat: int = 1, min_repeat_ms: int = 0, **options: int
    ) -> BenchmarkResult:
        nodes = self._timed_nodes(
            only=index, number=number, repeat=repeat, min_repeat_ms=min_repeat_ms, **options
        )
        return BenchmarkResult(_node_at(nodes, index).seconds or [0.0] * repeat)

    def debug_get_output(self, node: int | str, out: Tensor | None = None) -> Tensor:
        """A tensor of the model by name, in the model's layout, or a node's first output.

        The first tensor asked for by name costs a second build, in which none is fused away.
        """
        if isinstance(node, str) and (variable := self._source.find(node)):
            return copy_out(self._read_variable(variable), out)
        nodes = self._nodes(self._rehearse, keep_tensors=True)
        if isinstance(node, str):
            names = [candidate.name for candidate in nodes]
            if node not in names:
                raise AttributeError(f"the model has no tensor or node named {node!r}")
            node = names.index(node)
        return copy_out(_node_at(nodes, node).tensors[0], out)

    def exit(self) -> None:
        """Delete the dumps, and the folders made for them if nothing else is there."""
        while self._made:
            path = self._made.pop()
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()

    @property
    def dump_path(self) -> Path:
        """The folder that `run` writes to."""
        if self._dump_root is None:
            self._dump_root = Path(tempfile.mkdtemp(prefix="tvmdbg_"))
            self._made.append(self._dump_root)
        return (
            self._dump_root / f"_tvmdbg_device_{str(self.module.device).upper().replace(':', '_')}"
        )

    def _dump(self) -> None:
        result, folder = self.debug_datum, self.dump_path
        contents = {
            GRAPH_FILE: json.dumps({"nodes": result.get_graph_nodes()}, indent=2).encode(),
            TRACE_FILE: result.report().chrome_trace().encode(),
            TENSOR_FILE: tvm.runtime.save_param_dict(result.get_output_tensors()),
        }
        self._made += [path for path in reversed((folder, *folder.parents)) if not path.exists()]
        for name, content in contents.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
            if folder / name not in self._made:
                self._made.append(folder / name)

    def _read_variable(self, variable: str) -> Tensor:
        arguments, device = self.module.replay_arguments(), self.module.device
        if self._probe is None:
            tensors = [name for name in self._source.variables if name in self._source.origins]
            self._probe = Probe(self._library, tensors or list(self._source.variables), device)
        if variable in self._probe.variables:
            # A bad index further on must not hide the tensors that lead up to it.
            with contextlib.suppress(IndexError):
                return self._probe.read(arguments)[variable].copyto(device)
        return Probe(self._library, [variable], device).read(arguments)[variable]

    def _rehearse(self) -> None:
        self.module.run(advance_state=False)

    def _timed_nodes(self, only: int | None = None, **options: int) -> list[Node]:
        kernels = self._library.runtime_module.imports

        def measure(index: int, call: KernelCall) -> list[float]:
            if only not in (None, index):
                return []
            owner = next(module for module in kernels if module.implements_function(call.name))
            timer = owner.time_evaluator(call.name, self.module.device, **options)
            return list(timer(*call.arguments).results)

        return self._nodes(self._rehearse, measure=measure)

    def _nodes(
        self,
        run: Callable[[], None],
        keep_tensors: bool = False,
        measure: Callable[[int, KernelCall], list[float]] = lambda index, call: [],
    ) -> list[Node]:
        nodes: list[Node] = []
        writers: dict[int, tuple[int, int]] = {}
        calls: Counter[str] = Counter()

        def add(name: str, kernel: str | None, outputs: list[Tensor]) -> Node:
            writers.update({tensor.data_ptr(): (len(nodes), i) for i, tensor in enumerate(outputs)})
            nodes.append(Node(name, kernel, [describe(t.dtype, t.shape) for t in outputs]))
            if keep_tensors:
                nodes[-1].tensors = [tensor.copyto(tvm.cpu()) for tensor in outputs]
            return nodes[-1]

        def observe(call: KernelCall) -> None:
            earlier = calls[call.name]
            calls[call.name] += 1
            inputs = [writers[t.data_ptr()] for t in call.inputs if t.data_ptr() in writers]
            node = add(f"{call.name}#{earlier}" if earlier else call.name, call.name, call.outputs)
            node.inputs = inputs
            if reports := [kernel for kernel in self._library.kernels if kernel.name == call.name]:
                report = reports[earlier % len(reports)]
                node.operators = self._source.label(report.variables)
                node.method = ", ".join(dict.fromkeys(layer.method for layer in report.layers))
            node.seconds = measure(len(nodes) - 1, call)

        self.module.require_inputs()
        for slot, name in enumerate(self.module.input_names.keys):
            add(name, None, [self.module.get_input(slot)])
        with traced(self.module, observe):
            run()
        return nodes


def _node_at(nodes: list[Node], index: int) -> Node:
    if not 0 <= index < len(nodes):
        raise IndexError(f"no node {index}: the graph has {len(nodes)}")
    return nodes[index]


def create(
    graph_json_str: str | None,
    libmod: BuiltLibrary,
    device: Device | list[Device] | None,
    dump_root: PathLike | None = None,
) -> GraphModuleDebug:
    """The graph is part of the library here, so `graph_json_str` is not read."""
    return GraphModuleDebug(libmod, device[0] if isinstance(device, list) else device, dump_root)
