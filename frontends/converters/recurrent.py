"""RNN, SVDF and what they share with the LSTM. Variable tensors become state that lasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tflite import ActivationFunctionType
from tvm import relax, tirx

from relay_sparse.kernels import fixed_point, recurrent
from relay_sparse.kernels.scalars import Expr
from relay_sparse.ops import qnn, reduce

from .. import arrays, quantization
from ..graph import Graph, State, Value
from ..node import Input, Node
from ..symbolic import require
from ..table import register_operator
from .products import float_product

OptionalInputs = Sequence[Input | None]


def variable(node: Node, operand: Input, shape: list[Expr]) -> State:
    tensor = operand.tensor
    require(tensor.is_variable, f"{tensor} must be a variable")
    initial = quantization.background(operand) if operand.dtype == "int8" else 0
    key = node.subgraph.index, tensor.index
    shape = node.graph.settle(shape)
    state = node.graph.state(key, tensor.name, tensor.index, shape, tensor.dtype, initial)
    state.latest = node.graph.with_shape(state.latest, shape)
    return state


def _activation(node: Node) -> Callable[[Expr], Expr]:
    if node.options["fused_activation_function"] == ActivationFunctionType.TANH:
        return tirx.tanh
    low, high = quantization.fused_range(node)
    return lambda x: x if low == -math.inf else fixed_point.clamp(x, low, high)


def _is_time_major(node: Node) -> bool:
    return bool(node.options.get("time_major", node.operator.opcode == "LSTM"))


def float_cell(node: Node) -> recurrent.FloatCell:
    options = node.options
    asymmetric = bool(options["asymmetric_quantize_inputs"])
    return recurrent.FloatCell(
        _activation(node), asymmetric, options["cell_clip"], options["proj_clip"]
    )


def factor_of(real: float | np.floating) -> recurrent.Factor:
    multiplier, exponent = fixed_point.split_factor(np.float32(real))
    return int(multiplier), int(exponent)


def given(operands: OptionalInputs, what: str) -> list[Input]:
    present = [operand for operand in operands if operand is not None]
    require(operands and len(present) == len(operands), f"{what} is missing")
    return present


def joined(graph: Graph, values: Sequence[Value], shape: list[Expr]) -> Value:
    """`values`, each of `shape`, one after another along the first axis."""
    parts = [graph.with_shape(value, shape) for value in values]
    if arrays.is_known(*parts) and len({part.dtype for part in parts}) == 1:
        return np.concatenate(parts)
    return arrays.concatenate(graph, parts, 0, graph.dtype(parts[0]))


def kernel_matrix(
    graph: Graph, name: str, parts: list[Input], shape: list[Expr], is_float: bool
) -> dict[str, Value]:
    """The kernel's operands for the weight matrices `parts`."""
    for part in parts:
        part.expect("int8", "uint8", *["float32"] * is_float)
    is_hybrid = is_float and parts[0].dtype != "float32"
    values = [quantization.hybrid_weights(part) if is_hybrid else part.value for part in parts]
    tensors = {name: arrays.transpose(graph, joined(graph, values, shape), [1, 0])}
    if is_hybrid:
        tensors[f"{name}_scales"] = np.repeat([part.scale for part in parts], shape[0])
    return tensors


@dataclass(frozen=True)
class Source:
    """A cell's input, with one weight matrix for each gate."""

    data: Input
    weights: list[Input]


def gate_sums(node: Node, rows: Value, like: Input, weights: list[Input]) -> Value:
    """The products of `rows`, which are quantised as `like` is, with each gate's matrix.

    They lie side by side. Matrices that need no scale of their own make one wide product.
    """
    graph, shape = node.graph, weights[0].shape
    if like.dtype != "float32":
        matrix = graph.expr(joined(graph, [each.value for each in weights], shape))
        return graph.expr(qnn.dense_accumulate(graph.expr(rows), matrix, like.zero_point))
    if all(each.dtype == "float32" for each in weights):
        matrix = graph.expr(joined(graph, [each.value for each in weights], shape))
        return graph.expr(relax.op.matmul(graph.expr(rows), relax.op.permute_dims(matrix)))
    asymmetric, count = node.options["asymmetric_quantize_inputs"], graph.shape(rows)[0]
    gates = [float_product(graph, rows, each, asymmetric) for each in weights]
    gates = [graph.with_shape(gate, [count, shape[0]]) for gate in gates]
    return graph.expr(arrays.concatenate(graph, gates, 1, "float32"))


def input_sums(node: Node, sources: list[Source], backward: bool) -> Value:
    """The input-to-gate products of all time steps, as [time, batch, gates * size]."""
    graph, total = node.graph, None
    for source in sources:
        data = source.data
        data.expect("float32", "int8")
        data.expect_rank(2, 3)
        value = arrays.reshape(graph, data.expr, [1] * (3 - data.rank) + data.shape)
        if data.rank == 3 and not _is_time_major(node):
            value = arrays.transpose(graph, value, [1, 0, 2])
        time, batch, depth = graph.shape(value)
        value = arrays.flip(graph, value, [0]) if backward else value
        rows = graph.expr(arrays.reshape(graph, value, [time * batch, depth]))
        sums = gate_sums(node, rows, data, source.weights)
        sums = arrays.reshape(graph, sums, [time, batch, graph.shape(sums)[1]])
        if total is not None:
            sums = relax.op.add(total, graph.with_shape(sums, graph.shape(total)))
        total = sums
    return graph.expr(total)


def scan(
    node: Node,
    step: recurrent.Step,
    tensors: dict[str, Value],
    states: dict[str, State],
    data: Input,
    backward: bool,
) -> Value:
    graph = node.graph
    tensors = {**tensors, **{name: state.latest for name, state in states.items()}}
    history, *finals = graph.kernels(
        lambda *inputs: recurrent.scan(step, dict(zip(tensors, inputs, strict=True)), list(states)),
        *tensors.values(),
    )
    for state, final in zip(states.values(), finals, strict=True):
        state.latest = final
    history = arrays.flip(graph, history, [0]) if backward else history
    if data.rank == 2:
        return arrays.reshape(graph, history, graph.shape(history)[1:])
    return history if _is_time_major(node) else arrays.transpose(graph, history, [1, 0, 2])


def _rnn(
    node: Node,
    sources: list[Source],
    weights: Input,
    bias: Input,
    hidden: Input,
    backward: bool = False,
) -> Value:
    graph, size = node.graph, sources[0].weights[0].shape[0]
    for operand in (sources[0].data, bias, hidden):
        operand.expect("float32")
    sums = relax.op.add(
        input_sums(node, sources, backward), graph.expr(graph.with_shape(bias.value, [size]))
    )
    tensors = {"inputs": sums, **kernel_matrix(graph, "recurrent", [weights], [size, size], True)}
    states = {"output": variable(node, hidden, graph.shape(sums)[1:])}
    return scan(node, float_cell(node).rnn, tensors, states, sources[0].data, backward)


@register_operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    node: Node,
    data: Input,
    weights: Input,
    recurrent_weights: Input,
    bias: Input,
    hidden: Input,
) -> Value:
    return _rnn(node, [Source(data, [weights])], recurrent_weights, bias, hidden)


def both_ways(
    data: Input,
    weights: Sequence[OptionalInputs],
    aux: Input | None,
    aux_weights: Sequence[OptionalInputs],
) -> list[list[Source]]:
    """The inputs of the forward and the backward cell.

    With `aux_weights`, both cells also read `aux`. Without, `aux` is the backward cell's input.
    """
    present = [
        [[w for w in way if w is not None and 0 not in w.shape] for way in group]
        for group in (weights, aux_weights)
    ]
    if aux is not None and present[1][0]:
        return [
            [Source(data, own), Source(aux, extra)] for own, extra in zip(*present, strict=True)
        ]
    return [[Source(data, present[0][0])], [Source(aux or data, present[0][1])]]


def merged(node: Node, outputs: list[Value]) -> list[Value]:
    if node.options["merge_outputs"]:
        return [arrays.concatenate(node.graph, outputs, 2, "float32")]
    return outputs


@register_operator("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(node: Node, data: Input, *operands: Input | None) -> list[Value]:
    require(len(operands) == 11, f"it takes 12 operands, not {len(operands) + 1}")
    cells = [given(operands[start : start + 4], "a weight or a state") for start in (0, 4)]
    ways = both_ways(
        data, [cell[:1] for cell in cells], operands[8], [operands[9:10], operands[10:]]
    )
    return merged(
        node,
        [
            _rnn(node, sources, weights, bias, hidden, backward)
            for sources, (_, weights, bias, hidden), backward in zip(
                ways, cells, (False, True), strict=True
            )
        ],
    )


@register_operator("SVDF")
def svdf(
    node: Node,
    data: Input,
    feature_weights: Input,
    time_weights: Input,
    bias: Input | None = None,
    history: Input | None = None,
) -> Value:
    graph, rank = node.graph, node.options["rank"]
    (history,) = given([history], "the state")
    data.expect("float32", "int8")
    (batch, _), (filters, memory) = data.shape, time_weights.shape
    require(rank > 0 and filters % rank == 0, f"rank {rank} does not divide {filters} filters")
    state = variable(node, history, [batch, filters * memory])
    if data.dtype == "float32":
        features = float_product(
            graph, data.expr, feature_weights, node.options["asymmetric_quantize_inputs"]
        )
        taps, wide = quantization.as_real(graph, time_weights), "float32"
    else:
        factor = factor_of(data.scale * feature_weights.scale / history.scale)
        features = arrays.elementwise(
            graph,
            lambda x: fixed_point.saturate(fixed_point.rescale(x, *factor), history.dtype),
            qnn.dense_accumulate(data.expr, feature_weights.expr, data.zero_point),
        )
        taps, wide = arrays.cast(graph, time_weights.value, "int32"), "int32"

    def shifted(index: list[Expr], old: Expr, new: Expr) -> Expr:
        row, number, age = index
        return tirx.if_then_else(age < memory - 1, old(row, number, age + 1), new(row, number))

    features = graph.with_shape(features, [batch, filters])
    old = arrays.reshape(graph, state.latest, [batch, filters, memory])
    new = graph.generate([batch, filters, memory], shifted, old, features)
    state.latest = graph.expr(arrays.reshape(graph, graph.expr(new), [batch, filters * memory]))
    units = [filters // rank, rank * memory]
    window = arrays.cast(graph, arrays.reshape(graph, state.latest, [batch, *units]), wide)
    weighted = relax.op.multiply(window, graph.expr(arrays.reshape(graph, taps, units)))
    if data.dtype != "float32":  # A product fits 32 bits, and their sum may not.
        weighted = arrays.cast(graph, graph.expr(weighted), wide := "int64")
    sums = reduce.sum(graph.expr(weighted), 2)
    offsets = np.zeros([], wide) if bias is None else graph.with_shape(bias.value, units[:1])
    if data.dtype == "float32":
        activation = _activation(node)
        return arrays.elementwise(graph, lambda x, offset: activation(x + offset), sums, offsets)
    # LiteRT's integer kernel applies no activation, whatever the options say.
    factor = factor_of(history.scale * time_weights.scale / node.output.scale)
    zero_point = node.output.zero_point

    def element(x: Expr, offset: Expr) -> Expr:
        total = (x + offset.astype(wide)).astype("int32")  # It wraps, as LiteRT's sum does.
        return fixed_point.saturate(fixed_point.rescale(total, *factor) + zero_point, "int8")

    return arrays.elementwise(graph, element, sums, offsets)
