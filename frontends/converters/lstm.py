"""The LSTM operators: float, float with 8-bit weights, and integer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from tflite import LSTMKernelType
from tvm import relax

from relay_sparse.kernels import recurrent, transcendental

from .. import arrays, quantization
from ..graph import Value
from ..node import Input, Node, Slot
from ..symbolic import is_static, require, support
from ..table import register_operator
from .recurrent import (
    OptionalInputs,
    Source,
    both_ways,
    factor_of,
    float_cell,
    gate_sums,
    given,
    input_sums,
    joined,
    kernel_matrix,
    merged,
    scan,
    variable,
)


@dataclass(frozen=True)
class _Lstm:
    """An LSTM's operands. A list has one per gate: input (unless coupled), forget, cell, output."""

    weights: list[Input]
    recurrent: list[Input]
    peepholes: OptionalInputs
    biases: list[Input]
    projection: Input | None
    projection_bias: Input | None
    output: Input
    cell: Input
    norms: list[Input]


def _lstm_operands(
    operands: OptionalInputs, states: OptionalInputs, norms: OptionalInputs
) -> _Lstm:
    first = 0 if operands[0] is not None else 1
    output, cell = given(states, "a state")
    return _Lstm(
        given(operands[first:4], "an input weight"),
        given(operands[4 + first : 8], "a recurrent weight"),
        [operands[8], operands[9], None, operands[10]][first:],
        given(operands[11 + first : 15], "a bias"),
        operands[15],
        operands[16],
        output,
        cell,
        given(norms[first:], "a layer norm weight") if any(norms) else [],
    )


def _lstm(node: Node, sources: list[Source], lstm: _Lstm, backward: bool = False) -> Value:
    graph, data = node.graph, sources[0].data
    size, width = lstm.recurrent[0].shape
    support(is_static(size, width), "a cell of open size")
    require(size > 0 and (lstm.projection or size == width), "the weights do not fit the state")
    is_float = data.dtype == "float32"
    sum_dtype = "float32" if is_float else "int32"
    for operand in lstm.biases:
        operand.expect(sum_dtype)
    lstm.output.expect(data.dtype)
    lstm.cell.expect("float32" if is_float else "int16")

    def vector(parts: OptionalInputs) -> Value:
        values = [
            np.zeros(size, lstm.cell.dtype)
            if part is None
            else quantization.as_real(graph, part)
            if is_float
            else part.value
            for part in parts
        ]
        return joined(graph, values, [size])

    sums = input_sums(node, sources, backward)
    batch = graph.shape(sums)[1]
    tensors = {
        "inputs": graph.with_shape(sums, [*graph.shape(sums)[:2], len(lstm.weights) * size]),
        "bias": vector(lstm.biases),
    }
    if any(lstm.peepholes):
        tensors["peephole"] = vector(lstm.peepholes)
    if lstm.norms:
        tensors["norm"] = vector(lstm.norms)
    if lstm.projection:
        bias = lstm.projection_bias.value if lstm.projection_bias else np.zeros(width, sum_dtype)
        tensors |= kernel_matrix(graph, "projection", [lstm.projection], [width, size], is_float)
        tensors["projection_bias"] = graph.with_shape(bias, [width])
    states = {
        "output": variable(node, lstm.output, [batch, width]),
        "cell": variable(node, lstm.cell, [batch, size]),
    }
    matrix = kernel_matrix(graph, "recurrent", lstm.recurrent, [size, width], is_float)
    if graph.same(graph.shape(sums)[:1], [1]) and "recurrent_scales" not in matrix:
        # A stream's one step needs no loop, so this product too can have a tuned kernel.
        products = gate_sums(node, states["output"].latest, lstm.output, lstm.recurrent)
        products = graph.expr(arrays.reshape(graph, products, graph.shape(tensors["inputs"])))
        if is_float:
            tensors["inputs"] = relax.op.add(graph.expr(tensors["inputs"]), products)
        else:
            tensors["recurrent_sums"] = products
    else:
        tensors |= matrix
    if is_float:
        return scan(node, float_cell(node).lstm, tensors, states, data, backward)
    cell = _integer_cell(node, data, lstm)
    tensors["logistic"] = transcendental.logistic_table()
    tensors["gate_tanh"] = transcendental.tanh_table(3)
    tensors["cell_tanh"] = transcendental.tanh_table(15 + cell.cell_exponent)
    return scan(node, cell.lstm, tensors, states, data, backward)


def _integer_cell(node: Node, data: Input, lstm: _Lstm) -> recurrent.IntegerCell:
    intermediates = [Slot(node.subgraph.tensors[index]) for index in node.operator.intermediates]
    support(len(intermediates) == 5, "an integer LSTM with 8-bit gates")
    *gate_slots, hidden = intermediates[4 - len(lstm.weights) :]
    exponent = round(math.log2(lstm.cell.scale))
    require(-15 <= exponent <= -9, "the cell state's scale must be from 2^-15 to 2^-9")
    gates = []
    for position, slot in enumerate(gate_slots):
        scale = slot.scale if lstm.norms else np.float32(2**-12)
        peephole, norm = lstm.peepholes[position], lstm.norms[position] if lstm.norms else None
        gates.append(
            recurrent.IntegerGate(
                factor_of(lstm.weights[position].scale * data.scale / scale),
                factor_of(lstm.recurrent[position].scale * lstm.output.scale / scale),
                factor_of(2.0**exponent * peephole.scale / scale) if peephole else None,
                factor_of(norm.scale) if norm else None,
                max(1, int(10000 * norm.scale)) if norm else 0,
            )
        )
    projection = lstm.projection
    return recurrent.IntegerCell(
        gates,
        exponent,
        factor_of(2.0**-30 / float(hidden.scale)),
        hidden.zero_point,
        lstm.output.zero_point,
        factor_of(projection.scale * hidden.scale / lstm.output.scale) if projection else None,
        int(np.minimum(np.float32(node.options["cell_clip"]) / lstm.cell.scale, 2**15 - 1)),
        int(np.minimum(np.float32(node.options["proj_clip"]) / node.output.scale, 2**7 - 1)),
    )


@register_operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def unidirectional_lstm(node: Node, data: Input, *operands: Input | None) -> Value:
    support(node.options["kernel_type"] == LSTMKernelType.FULL, "the basic LSTM kernel")
    support(not node.options["diagonal_recurrent_tensors"], "diagonal recurrent weights")
    require(len(operands) in (19, 23), f"it takes 20 or 24 operands, not {len(operands) + 1}")
    lstm = _lstm_operands(operands[:17], operands[17:19], operands[19:])
    return _lstm(node, [Source(data, lstm.weights)], lstm)


@register_operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(node: Node, data: Input, *operands: Input | None) -> list[Value]:
    require(len(operands) == 47, f"it takes 48 operands, not {len(operands) + 1}")
    cells = [
        _lstm_operands(operands[:17], operands[34:36], []),
        _lstm_operands(operands[17:34], operands[36:38], []),
    ]
    ways = both_ways(
        data, [cell.weights for cell in cells], operands[38], [operands[39:43], operands[43:]]
    )
    return merged(node, [_lstm(node, *way) for way in zip(ways, cells, (False, True), strict=True)])
