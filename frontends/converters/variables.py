"""Resource variables, which become state, and the subgraph that initialises them."""

from __future__ import annotations

import numpy as np
from tvm import relax

from .. import arrays
from ..graph import State, Value
from ..node import Handle, Input, Node
from ..symbolic import require, support
from ..table import register_operator


def _key(handle: Input) -> tuple[str, str]:
    require(isinstance(handle.value, Handle), f"{handle.tensor} is not a variable")
    return handle.value.container, handle.value.name


def _variable(node: Node, handle: Input, shape: list[int], dtype: str) -> State:
    return node.graph.state(_key(handle), handle.value.name, handle.value.tensor, shape, dtype, 0)


@register_operator("VAR_HANDLE")
def var_handle(node: Node) -> Value:
    node.output.expect("resource")
    container, name = (node.options[part] or "" for part in ("container", "shared_name"))
    return Handle(container, name, node.output.tensor.index)


@register_operator("READ_VARIABLE")
def read_variable(node: Node, handle: Input) -> Value:
    output = node.output
    return _variable(node, handle, list(output.tensor.shape), output.dtype).latest


@register_operator("ASSIGN_VARIABLE")
def assign_variable(node: Node, handle: Input, value: Input) -> list[Value]:
    graph = node.graph
    state = _variable(node, handle, value.shape, value.dtype)
    shape = graph.shape(state.parameter)
    support(
        value.rank == len(shape)
        and all(
            graph.simplify(a == b) is not False for a, b in zip(value.shape, shape, strict=True)
        )
        and graph.dtype(value.expr) == graph.dtype(state.parameter),
        "a variable whose shape or type changes",
    )
    state.latest = graph.with_shape(value.typed, shape)
    return []


@register_operator("CALL_ONCE")
def call_once(node: Node) -> list[Value]:
    """A variable that the subgraph fills with one number starts as that number.

    For any other, the subgraph runs every time, and its assignment counts until a flag is set.
    """
    graph = node.graph
    subgraph = node.options["init_subgraph_index"]
    before = {key: state.latest for key, state in graph.states.items()}
    node.inline(graph, subgraph, [])
    started = None
    for key, state in list(graph.states.items()):
        old, new = before.get(key, state.parameter), state.latest
        if key not in before and (number := _sole_number(new)) is not None:
            state.initial, state.latest = number, old
        elif new is not old:
            started = graph.state(
                ("started", subgraph), f"initialised{subgraph}", -1, [], "bool", 0
            )
            state.latest = graph.expr(
                relax.op.where(*(graph.expr(x) for x in (started.latest, old, new)))
            )
    if started:
        started.latest = np.array(True)
    return []


def _sole_number(value: Value) -> float | None:
    if not arrays.is_known(value) or value.dtype.kind not in "biuf" or not value.size:
        return None
    number = value.flat[0]
    is_uniform = value.tobytes() == number.tobytes() * value.size
    return number.item() if is_uniform and np.isfinite(number) else None
