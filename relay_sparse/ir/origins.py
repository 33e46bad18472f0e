"""Which variables of the source each kernel computes, and why a layer got its kernel."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import relax

from .graph import Var, operands


@dataclass(frozen=True)
class LayerChoice:
    """`rule` names the row of the backend's table that took the layer."""

    variable: str  # the source variable of the layer's main operator
    rule: str
    method: str  # "sparse" or "dense" for a product; else "tuned", "portable" or "entries"
    reason: str
    density: float | None = None
    declined: tuple[tuple[str, str], ...] = ()  # the rules before it, each with its reason
    fusion: str = ""  # how its kernel also runs neighbouring layers, if it does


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
    stand_ins: dict[Var, Var] = field(default_factory=dict)
    # A variable -> the source variable whose operator a rewrite moved to it.
    moved: dict[Var, Var] = field(default_factory=dict)
    _source: dict[Var, list[Var]] = field(default_factory=dict)
    _unlegalized: set[Var] = field(default_factory=set)
    _computed: dict[Var, list[Var]] = field(default_factory=dict)
    _by_number: dict[Hashable, list[Var]] = field(default_factory=dict)

    def choose(self, var: Var, rule: str, method: str, reason: str, **details: Any) -> None:
        var = self.moved.get(var, var)
        self.choices[var] = LayerChoice(str(var.name), rule, method, reason, **details)

    def fuse(self, anchors: Sequence[Var], fusion: str) -> None:
        for var in (self.moved.get(var, var) for var in anchors):
            self.choices[var] = replace(self.choices[var], fusion=fusion)

    def remember_source(self, mod: tvm.IRModule) -> tvm.IRModule:
        self._source = {binding.var: operands(binding.value) for binding in _bindings(mod)}
        return mod

    def before_legalizing(self, mod: tvm.IRModule) -> tvm.IRModule:
        self._unlegalized = {binding.var for binding in _bindings(mod)}
        return mod

    def before_grouping(self, mod: tvm.IRModule) -> tvm.IRModule:
        present = {b.var: self.stand_ins.get(b.var, b.var) for b in _bindings(mod)}
        lost = (self._source.keys() & self._unlegalized) - present.keys()
        # Where legalisation learns a shape it makes a new variable with the old one's name.
        remade = {str(var.name): var for var in lost}
        stands_for = {
            var: original if original in self._source else remade.get(str(var.name))
            for var, original in present.items()
        }
        surviving, claimed, numbers = set(stands_for.values()), set[Var](), dict[Var, Hashable]()
        for binding in _bindings(mod):
            numbers[binding.var] = number = self._number(mod, binding.value, numbers, [])
            original = stands_for[binding.var]
            if isinstance(binding.value, relax.TupleGetItem):  # The call made the whole tuple.
                number = numbers.get(binding.value.tuple_value, number)
            if original is not None and original not in claimed:
                self._by_number.setdefault(number, []).extend(self._absorbed(original, surviving))
                claimed.add(original)
        return mod

    def after_grouping(self, mod: tvm.IRModule) -> tvm.IRModule:
        """FuseOps renames variables and shares equal groups, so calls are known by their inputs."""
        numbers: dict[Var, Hashable] = {}
        for binding in _bindings(mod):
            calls: list[Hashable] = []
            numbers[binding.var] = self._number(mod, binding.value, numbers, calls)
            self._computed[binding.var] = [
                v for call in calls for v in self._by_number.get(call, [])
            ]
        return mod

    def _number(
        self,
        mod: tvm.IRModule,
        value: relax.Expr,
        numbers: dict[Var, Hashable],
        calls: list[Hashable],
    ) -> Hashable:
        """Equal for equal computations, grouped or not; those of operators also go to `calls`."""
        if isinstance(value, relax.Tuple):
            return tuple(self._number(mod, field, numbers, calls) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            whole = self._number(mod, value.tuple_value, numbers, calls)
            return whole[value.index] if isinstance(whole, tuple) else f"{whole}[{value.index}]"
        if isinstance(value, tvm.ir.GlobalVar):
            return str(value.name_hint)
        if not isinstance(value, relax.Call):
            is_tensor = isinstance(value.ty, relax.TensorType | tvm.ir.TupleType)
            return numbers.get(value, hash(value)) if is_tensor else None
        arguments = tuple(self._number(mod, argument, numbers, calls) for argument in value.args)
        callee = mod[value.op] if isinstance(value.op, tvm.ir.GlobalVar) else None
        if callee is not None and callee.attrs.get("Primitive"):
            inner = dict(zip(callee.params, arguments, strict=True))
            for binding in _function_bindings(callee):
                inner[binding.var] = self._number(mod, binding.value, inner, calls)
            return self._number(mod, callee.body.body, inner, calls)
        calls.append(hash((getattr(value.op, "name", ""), arguments)))
        return calls[-1]

    def kernels(self, mod: tvm.IRModule) -> Iterator[KernelReport]:
        for binding in _bindings(mod):
            call = binding.value
            if isinstance(call, relax.Call) and getattr(call.op, "name", "") == "relax.call_tir":
                variables = list(dict.fromkeys(self._computed.get(binding.var, [])))
                layers = tuple(self.choices[var] for var in variables if var in self.choices)
                yield KernelReport(
                    str(call.args[0].name_hint), tuple(str(v.name) for v in variables), layers
                )

    def _absorbed(self, var: Var, surviving: set[Var]) -> list[Var]:
        """`var` and the source variables that vanished into it, earliest first."""
        found, stack = dict[Var, None](), [var]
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
