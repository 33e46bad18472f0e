"""Which variables of the source each kernel computes, and why a layer got its kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import tvm
from tvm import relax

from .graph import Graph, Replacement, Var, operands, rewrite


@dataclass(frozen=True)
class LayerChoice:
    variable: str  # the source variable that holds the layer's product or convolution
    method: str
    reason: str
    density: float | None = None


@dataclass(frozen=True)
class KernelReport:
    name: str
    variables: tuple[str, ...]
    layers: tuple[LayerChoice, ...] = ()


@dataclass
class Origins:
    """Follows one module through the pipeline. Rewrites keep the variables that they replace."""

    choices: dict[Var, LayerChoice] = field(default_factory=dict)
    # A variable in a private layout -> the source variable whose values it holds.
    twins: dict[Var, Var] = field(default_factory=dict)
    _source: dict[Var, list[Var]] = field(default_factory=dict)
    _computed: dict[Var, list[Var]] = field(default_factory=dict)
    _numbered: list[Var] = field(default_factory=list)

    def choose(self, var: Var, method: str, reason: str, density: float | None = None) -> None:
        self.choices[var] = LayerChoice(str(var.name), method, reason, density)

    def remember_source(self, mod: tvm.IRModule) -> tvm.IRModule:
        self._source = {binding.var: operands(binding.value) for binding in _bindings(mod)}
        return mod

    def number_calls(self, mod: tvm.IRModule) -> tvm.IRModule:
        """Before fusion, which renames variables but keeps each call's span."""
        present = {b.var: self.twins.get(b.var, b.var) for b in _bindings(mod)}
        # Where legalisation learns a shape it makes a new variable with the old one's name.
        remade = {str(var.name): var for var in self._source.keys() - present.values()}
        stands_for = {
            var: original if original in self._source else remade.get(str(var.name))
            for var, original in present.items()
        }
        surviving = set(stands_for.values())
        claimed: set[Var] = set()
        for var, original in stands_for.items():
            if original in self._source and original not in claimed:
                self._computed[var] = self._absorbed(original, surviving)
                claimed.add(original)

        def numbered(var: Var, call: relax.Call) -> Replacement:
            self._numbered.append(var)
            span = tvm.ir.Span(tvm.ir.SourceName("call"), len(self._numbered), 0, 0, 0)
            return lambda _: relax.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)

        def plan(graph: Graph) -> dict[Var, Replacement]:
            return {
                var: numbered(var, graph.values[var]) for var in graph.values if graph.op_name(var)
            }

        return rewrite(mod, plan)

    def read_groups(self, mod: tvm.IRModule) -> tvm.IRModule:
        """After FuseOps, while each group is still a function of numbered calls."""
        computed = {}
        for binding in _bindings(mod):
            calls = [binding.value]
            if isinstance(callee := getattr(binding.value, "op", None), tvm.ir.GlobalVar):
                calls = [inner.value for inner in _function_bindings(mod[callee])]
            spans = [
                call.span for call in calls if call.span and call.span.source_name.name == "call"
            ]
            members = [self._numbered[span.line - 1] for span in spans]
            computed[binding.var] = [v for var in members for v in self._computed.get(var, [])]
        self._computed = computed
        return mod

    def kernels(self, mod: tvm.IRModule) -> Iterator[KernelReport]:
        for binding in _bindings(mod):
            call = binding.value
            if isinstance(call, relax.Call) and getattr(call.op, "name", "") == "relax.call_tir":
                variables = self._computed.get(binding.var, [])
                layers = tuple(self.choices[var] for var in variables if var in self.choices)
                yield KernelReport(
                    str(call.args[0].name_hint), tuple(str(v.name) for v in variables), layers
                )

    def _absorbed(self, var: Var, surviving: set[Var]) -> list[Var]:
        """`var` and the source variables that vanished into it, earliest first."""
        found, stack = {}, [var]
        while stack:
            found[current := stack.pop()] = None
            inputs = self._source[current]
            stack += [
                v for v in inputs if v in self._source and v not in surviving and v not in found
            ]
        return list(reversed(found))


def _function_bindings(function: tvm.ir.BaseFunc) -> list[relax.Binding]:
    blocks = function.body.blocks if isinstance(function, relax.Function) else []
    return [binding for block in blocks for binding in block.bindings]


def _bindings(mod: tvm.IRModule) -> list[relax.Binding]:
    return _function_bindings(mod["main"]) if "main" in mod else []
