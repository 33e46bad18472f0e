"""Answers for a model with Flex operators, which LiteRT's wheel cannot run.

TensorFlow runs each Flex operator, and LiteRT the builtin ones between them.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...frontends.converter import reachable_operators
from ...frontends.flex import PREFIX, node_bytes
from ...frontends.model import Model, OperatorDef, Subgraph
from ...runtime import strings
from .litert import Arrays, LiteRTRefusesError

Values = dict[int, np.ndarray]  # By tensor index.
RunBuiltins = Callable[[Values, Sequence[int]], Arrays]


def is_needed(model: Model, subgraph: Subgraph) -> bool:
    return any(x.opcode.startswith(PREFIX) for x in reachable_operators(model, subgraph))


def answers(model: Model, subgraph: Subgraph, inputs: Arrays, run_builtins: RunBuiltins) -> Arrays:
    """`run_builtins(known, wanted)` computes tensors of `subgraph` that no Flex operator makes."""
    if importlib.util.find_spec("tensorflow") is None:
        raise ModuleNotFoundError(
            "checking Flex operators needs TensorFlow: pip install tensorflow"
        )
    if any(x.opcode == "ASSIGN_VARIABLE" for x in reachable_operators(model, subgraph)):
        raise LiteRTRefusesError("a model with both Flex operators and variables cannot be checked")
    import tensorflow as tf

    def no_builtins(_known: Values, _wanted: Sequence[int]) -> Arrays:
        raise LiteRTRefusesError("the model's set-up mixes builtin and Flex operators")

    def run(graph: Subgraph, known: Values, builtins: RunBuiltins) -> Arrays:
        handles: dict[int, Any] = {}

        def values(indices: Sequence[int]) -> list[Any]:
            fixed = {i: _constant(graph, i) for i in indices if i not in known and i not in made}
            if wanted := [i for i in dict.fromkeys(indices) if i not in {*known, *fixed, *handles}]:
                fixed |= dict(zip(wanted, builtins(known, wanted), strict=True))
            return [(known | fixed | handles)[index] for index in indices]

        made = {index for operator in graph.operators for index in operator.outputs}
        for operator in graph.operators:
            for callee in (model.subgraphs[index] for index in operator.called_subgraphs):
                if is_needed(model, callee) and operator.opcode != "CALL_ONCE":
                    raise LiteRTRefusesError(f"the Flex operators in {operator} cannot be checked")
                if is_needed(model, callee):
                    run(callee, {}, no_builtins)
            if not operator.opcode.startswith(PREFIX):
                continue
            node = _node(tf, operator, values(operator.inputs))
            if any(output.dtype == tf.resource for output in node.outputs):
                handles.update(zip(operator.outputs, node.outputs, strict=True))
                continue
            try:
                _, results = session.run([node, list(node.outputs)])
            except tf.errors.OpError as error:
                reason = f"TensorFlow cannot run {operator}: {error.message.strip()}"
                raise LiteRTRefusesError(reason) from None
            for index, result in zip(operator.outputs, results, strict=True):
                known[index] = np.asarray(result, object if isinstance(result, bytes) else None)
        return values(graph.outputs)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return run(subgraph, dict(zip(subgraph.inputs, inputs, strict=True)), run_builtins)


def _constant(graph: Subgraph, index: int) -> np.ndarray:
    tensor = graph.tensors[index]
    if tensor.data is None:
        return np.empty(tensor.shape, object if tensor.dtype == strings.STRING else tensor.dtype)
    return strings.decode(tensor.data) if tensor.dtype == strings.STRING else tensor.data


def _node(tf: Any, operator: OperatorDef, operands: Sequence[Any]) -> Any:
    """Add the operator to TensorFlow's current graph."""
    definition = tf.compat.v1.GraphDef()
    tensors = {f"operand{n}": tf.convert_to_tensor(x) for n, x in enumerate(operands)}
    for name, tensor in tensors.items():
        source = definition.node.add(name=name, op="Placeholder")
        source.attr["dtype"].type = tensor.dtype.as_datatype_enum
    node = definition.node.add()
    node.ParseFromString(node_bytes(operator))
    if "shared_name" in node.attr and not node.attr["shared_name"].s:
        node.attr["shared_name"].s = node.name.encode()
    for private in [key for key in node.attr if key.startswith("_")]:
        del node.attr[private]
    node.name, node.device, node.input[:] = "operator", "", list(tensors)
    return tf.graph_util.import_graph_def(definition, tensors, [node.name])[0]
