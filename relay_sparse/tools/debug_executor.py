"""Relay's debug executor: time per kernel, tensor dumps, and any tensor of the model by name."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm.runtime import Device, Tensor
from tvm.runtime.module import BenchmarkResult

from ..driver.build import BuiltLibrary
from ..runtime.debug_result import DebugNode, DebugResult
from ..runtime.executor import Executor, VmExecutor
from ..runtime.files import PathLike, replacing
from ..runtime.graph_executor import GraphModule, copy_out
from ..runtime.manifest import describe
from ..runtime.profile import Report
from ..runtime.trace import KernelCall, traced
from .source_map import Probe, SourceMap

GRAPH_FILE = "_tvmdbg_graph_dump.json"
TENSOR_FILE = "output_tensors.params"
TRACE_FILE = "_tvmdbg_execution_trace.json"


class GraphModuleDebug(GraphModule):
    """Its nodes are the inputs, then the kernel calls in the order that they run.

    Timing options are those of TVM's `time_evaluator`. Only `run` advances a model's state.
    """

    module: VmExecutor

    def __init__(
        self,
        module: Executor,
        device: list[Device] | None = None,
        graph_json_str: str | None = None,
        dump_root: PathLike | None = None,
    ) -> None:
        """`module` knows its device and its graph, so those two arguments are not read."""
        super().__init__(module)
        if not isinstance(module.library, BuiltLibrary):
            raise TypeError("debugging needs what build() returned: an exported file has no source")
        self._library = module.library
        if not isinstance(module, VmExecutor):
            self.module = self._library.instantiate_vm(module.device, module.threads)
        self._source = SourceMap(module.library.ir_mod["main"])
        self._probe: Probe | None = None
        self._dump_root = None if dump_root is None else Path(dump_root)
        self._made: list[Path] = []
        # Until a run shows the shapes and the edges, there are only the names.
        calls: Counter[str] = Counter()
        self.debug_datum = DebugResult(
            [DebugNode(name, None) for name in module.input_names.keys]
            + [self._kernel_node(kernel.name, calls) for kernel in module.library.kernels]
        )
        if dump_root is not None:
            self._dump_graph()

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
        self._assign(self.module.set_input, None, None, inputs)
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
        self._dump_graph()
        self._dump(TRACE_FILE, self.debug_datum.report().chrome_trace().encode())
        self._dump(TENSOR_FILE, tvm.runtime.save_param_dict(self.debug_datum.get_output_tensors()))
        print(self.debug_datum.table(sort_by_time))

    def profile(self, collectors: None = None, **inputs: Any) -> Report:
        if collectors:
            raise NotImplementedError("this TVM has no metric collectors; only time is measured")
        self._assign(self.module.set_input, None, None, inputs)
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
        device = str(self.module.device).upper().replace(":", "_")
        return self._dump_root / f"_tvmdbg_device_{device}"

    def _dump_graph(self) -> None:
        graph = {"nodes": self.debug_datum.get_graph_nodes()}
        self._dump(GRAPH_FILE, json.dumps(graph, indent=2).encode())

    def _dump(self, name: str, content: bytes) -> None:
        path = self.dump_path / name
        self._made += [folder for folder in reversed(path.parents) if not folder.exists()]
        with replacing(path) as scratch:
            scratch.write_bytes(content)
        if path not in self._made:
            self._made.append(path)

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
        self.module.advances_state = False
        try:
            self.module.run()
        finally:
            self.module.advances_state = True

    def _timed_nodes(self, only: int | None = None, **options: int) -> list[DebugNode]:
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
    ) -> list[DebugNode]:
        nodes: list[DebugNode] = []
        writers: dict[int, tuple[int, int]] = {}
        calls: Counter[str] = Counter()

        def add(node: DebugNode, outputs: list[Tensor]) -> None:
            writers.update({tensor.data_ptr(): (len(nodes), i) for i, tensor in enumerate(outputs)})
            node.shapes = [describe(tensor.dtype, tensor.shape) for tensor in outputs]
            if keep_tensors:
                node.tensors = [tensor.copyto(tvm.cpu()) for tensor in outputs]
            nodes.append(node)

        def observe(call: KernelCall) -> None:
            node = self._kernel_node(call.name, calls)
            if call.within:
                node.operators, node.method = (
                    self._source.label(self._source.callees[call.within]),
                    "",
                )
            node.inputs = [writers[t.data_ptr()] for t in call.inputs if t.data_ptr() in writers]
            add(node, call.outputs)
            node.seconds = measure(len(nodes) - 1, call)

        self.module.require_inputs()
        for slot, name in enumerate(self.module.input_names.keys):
            add(DebugNode(name, None), [self.module.get_input(slot)])
        with traced(self.module, observe, self._source.callees):
            run()
        return nodes

    def _kernel_node(self, kernel: str, calls: Counter[str]) -> DebugNode:
        """The node of the next call to `kernel`, which `calls` counts."""
        earlier = calls[kernel]
        calls[kernel] += 1
        node = DebugNode(f"{kernel}#{earlier}" if earlier else kernel, kernel)
        if reports := [report for report in self._library.kernels if report.name == kernel]:
            report = reports[earlier % len(reports)]
            node.operators = self._source.label(report.variables)
            node.method = ", ".join(dict.fromkeys(layer.method for layer in report.layers))
        return node


def _node_at(nodes: list[DebugNode], index: int) -> DebugNode:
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
    module = libmod.instantiate_vm(device[0] if isinstance(device, list) else device)
    return GraphModuleDebug(module, dump_root=dump_root)
