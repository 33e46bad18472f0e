"""`carry`: outputs that feed inputs at the next call. Each such pair becomes a state."""

from collections.abc import Mapping, Sequence

from tvm import relax

from .graph import Graph, State
from .model import SignatureDef
from .summary import output_aliases
from .symbolic import is_static, shape_text


class Carry:
    """`pairs` maps the name of an output to that of an input. Signatures share a state by name."""

    def __init__(self, pairs: Mapping[str, str], entries: Sequence[SignatureDef]) -> None:
        self._pairs = pairs
        self._types: dict[str, tuple[str, list[int]]] = {}
        for role, wanted, names in (
            ("output", pairs.keys(), _output_names),
            ("input", pairs.values(), _input_names),
        ):
            known = dict.fromkeys(n for entry in entries for both in names(entry) for n in both)
            for name in wanted:
                if name is None or name not in known:
                    choices = list(filter(None, known))
                    raise ValueError(f"carry names the {role} {name!r}; expected one of {choices}")

    def positions(self, entry: SignatureDef) -> tuple[dict[int, str], dict[int, str]]:
        """The carried inputs and outputs of a signature, each with the name of its state."""
        inputs = _find({name: name for name in self._pairs.values()}, _input_names(entry))
        return inputs, _find(self._pairs, _output_names(entry))

    def add_states(
        self,
        graph: Graph,
        entry: SignatureDef,
        inputs: Sequence[relax.Var],
        results: Sequence[relax.Expr],
    ) -> None:
        taken, given = self.positions(entry)
        for position, name in taken.items():
            tensor, parameter = entry.subgraph.inputs[position], inputs[position]
            self._require_type(graph, name, parameter)
            graph.states["carry", name] = State(name, tensor, 0, parameter, parameter)
        for position, name in given.items():
            result, tensor = results[position], entry.subgraph.outputs[position]
            _, shape = self._types.get(name, ("", graph.shape(result)))
            if not is_static(*graph.shape(result)) and len(shape) == len(graph.shape(result)):
                result = (
                    graph.expr(graph.with_shape(result, shape)) if is_static(*shape) else result
                )
            self._require_type(graph, name, result)
            state = graph.state(("carry", name), name, tensor, shape, graph.dtype(result), 0)
            state.latest = result

    def _require_type(self, graph: Graph, name: str, value: relax.Expr) -> None:
        found = graph.dtype(value), graph.shape(value)
        if not is_static(*found[1]):
            raise ValueError(f"carry needs a fixed shape for {name!r}; give one in shape_dict")
        if (first := self._types.setdefault(name, found)) != found:
            types = " and ".join(f"{dtype}{shape_text(shape)}" for dtype, shape in (first, found))
            raise ValueError(f"carry joins tensors of different types in {name!r}: {types}")


def _input_names(entry: SignatureDef) -> list[tuple[str, str | None]]:
    return [(entry.subgraph.tensors[i].name, entry.inputs.get(i)) for i in entry.subgraph.inputs]


def _output_names(entry: SignatureDef) -> list[tuple[str, str | None]]:
    names = (entry.subgraph.tensors[index].name for index in entry.subgraph.outputs)
    return list(zip(names, output_aliases(entry), strict=True))


def _find(states: Mapping[str, str], ports: Sequence[tuple[str, str | None]]) -> dict[int, str]:
    found: dict[int, str] = {}
    for name, state in states.items():
        matches = [position for position, port in enumerate(ports) if name == port[0]]
        for position in matches or [at for at, port in enumerate(ports) if name == port[1]]:
            if position in found or state in found.values():
                raise ValueError(f"carry must pair tensors one to one, and {name!r} is not")
            found[position] = state
    return found
