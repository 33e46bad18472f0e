"""Links a built library to its source: which operator made a variable, and what it holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.runtime import Device, Tensor

from ..driver.build import BuiltLibrary
from ..driver.manifest_writer import bindings, model_description


@dataclass(frozen=True)
class Origin:
    """A TFLite tensor and the operator that writes it."""

    tensor_index: int
    tensor_name: str
    operator_index: int
    opcode: str

    @property
    def operator(self) -> str:
        return f"{self.opcode}#{self.operator_index}"


class SourceMap:
    """The importer names the variable that holds TFLite tensor `i` "t{i}"."""

    def __init__(self, function: relax.Function) -> None:
        model = model_description(function) or {"tensors": [], "operators": [], "outputs": []}
        computed = [binding.var for binding in bindings(function)]
        self.variables = {
            str(variable.name): variable
            for variable in (*function.params, *computed)
            if isinstance(variable.ty, relax.TensorType)
        }
        self.origins = {
            f"t{index}": Origin(index, model["tensors"][index], number, operator["opcode"])
            for number, operator in enumerate(model["operators"])
            for index in operator["outputs"]
        }
        self._tensor_names: list[str] = model["tensors"]
        self._aliases = {port["alias"]: f"t{port['tensor']}" for port in model["outputs"]}
        # The passes may keep either side of `gv = t4`.
        self._copies = {
            str(binding.var.name): str(binding.value.name)
            for binding in bindings(function)
            if isinstance(binding.value, relax.Var)
        }
        # The function of each WHILE or IF, with the variables that its calls bind.
        self.callees: dict[str, list[str]] = {}
        for binding in bindings(function):
            if isinstance(callee := getattr(binding.value, "op", None), tvm.ir.GlobalVar):
                self.callees.setdefault(str(callee.name_hint), []).append(str(binding.var.name))
        # An operator may bind several variables, and the last of them is its tensor.
        self._owners: dict[str, Origin] = {}
        owner = None
        for variable in reversed(computed):
            if owner := self.origins.get(str(variable.name), owner):
                self._owners[str(variable.name)] = owner

    def owner(self, variable: str) -> Origin | None:
        """The operator whose conversion bound `variable`."""
        return self._owners.get(self.original(variable))

    def original(self, variable: str) -> str:
        return variable if variable in self.origins else self._copies.get(variable, variable)

    def label(self, variables: Iterable[str]) -> str:
        """The operators behind a kernel, or its variables in a hand-written function."""
        if not self.origins:
            return " ".join(variables)
        owners = sorted(filter(None, map(self.owner, variables)), key=lambda o: o.operator_index)
        return " ".join(dict.fromkeys(owner.operator for owner in owners))

    def find(self, name: str) -> str | None:
        """The variable for a tensor name, an output's signature name, or a variable's own name."""
        named = [f"t{index}" for index, tensor in enumerate(self._tensor_names) if tensor == name]
        held = [variable for variable in named if variable in self.variables]
        if len(held) > 1:
            raise ValueError(f"several tensors are named {name!r}; pick one of {held} instead")
        if named and not held:
            raise AttributeError(f"tensor {name!r} is a constant, so no run computes it")
        variable = held[0] if held else self._aliases.get(name, name)
        return variable if variable in self.variables else None


class Probe:
    """A second build of a library's source, which returns the chosen variables instead.

    Being results, they are neither fused away nor kept in a private layout.
    """

    def __init__(self, library: BuiltLibrary, variables: Sequence[str], device: Device) -> None:
        self.variables = list(variables)
        mod = library.ir_mod.clone()
        known = SourceMap(mod["main"]).variables
        mod["main"] = _returning(mod["main"], [known[name] for name in variables])
        mod = relax.transform.DeadCodeElimination()(relax.transform.Normalize()(mod))
        self._executor = BuiltLibrary(mod, library.target, library.manifest.threads).instantiate(
            device
        )

    def read(self, arguments: Sequence[Tensor]) -> dict[str, Tensor]:
        """Run on the arguments of the source's `main`."""
        for slot, argument in enumerate(arguments):
            self._executor.set_input(slot, argument)
        return dict(zip(self.variables, self._executor.run(), strict=True))


def _returning(function: relax.Function, variables: list[relax.Var]) -> relax.Function:
    results: dict[relax.Var, Any] = {variable: variable for variable in variables}
    blocks = []
    for block in function.body.blocks:
        # A dataflow variable is visible only inside its block, until it is bound to a plain one.
        exits = []
        for binding in block.bindings:
            if isinstance(binding.var, relax.DataflowVar) and binding.var in results:
                results[binding.var] = relax.Var(f"{binding.var.name}_probe", binding.var.ty)
                exits.append(relax.VarBinding(results[binding.var], binding.var))
        blocks.append(type(block)([*block.bindings, *exits]))
    body = relax.BlockBuilder().normalize(
        relax.SeqExpr(blocks, relax.Tuple([results[variable] for variable in variables]))
    )
    attributes = tvm.ir.make_node("ir.DictAttrs", global_symbol="main")
    return relax.Function(function.params, body, is_pure=function.is_pure, attrs=attributes)
