"""Damaged variants of the scenarios' models. A number always gives the same file."""

import copy
import functools
import random
import struct

import numpy as np

from models.builder import serialize
from tests.conformance.scenarios import SCENARIOS, make

INTEGERS = [
    -(2**31),
    -100,
    -2,
    -1,
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    16,
    127,
    255,
    1000,
    2**16,
    2**24,
    2**31 - 1,
]
FLOATS = [0.0, -1.0, 1e-38, 1e38, float("inf"), float("nan")]


def _ending_at(model, last):
    """`model` with only operator `last` and what it needs, so that most damage hits something."""
    graph = model.subgraphs[0]
    needed, operators = set(last.outputs), []
    for operator in reversed(graph.operators):
        if needed & set(operator.outputs) or not operator.outputs:
            needed |= {*operator.inputs, *operator.outputs, *operator.intermediates}
            operators.insert(0, copy.deepcopy(operator))
    if any(getattr(tensor.quantization, "details", None) for tensor in graph.tensors):
        needed = set(range(len(graph.tensors)))  # Block scales are named by their index.
    kept = sorted(needed - {-1})

    def renumbered(indices):
        return [kept.index(i) if i >= 0 else i for i in indices]

    part, model = copy.copy(graph), copy.copy(model)
    part.tensors = [copy.copy(graph.tensors[index]) for index in kept]
    part.inputs = renumbered(i for i in graph.inputs if i in needed)
    part.outputs, part.operators = renumbered(last.outputs), operators
    for operator in operators:
        for field in ("inputs", "outputs", "intermediates"):
            setattr(operator, field, renumbered(getattr(operator, field)))
    model.subgraphs = [part, *model.subgraphs[1:]]
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
    model.buffers = [b if i in used else model.buffers[0] for i, b in enumerate(model.buffers)]
    return model


@functools.cache
def originals():
    """Small valid models, grouped by their last opcode so that each gets the same attention."""
    groups = {}
    for name in SCENARIOS:
        model = make(name).model
        for operator in model.subgraphs[0].operators:
            if operator.outputs:
                code = model.operatorCodes[operator.opcodeIndex]
                part = _ending_at(model, operator)
                is_sparse = any(tensor.sparsity for tensor in part.subgraphs[0].tensors)
                groups.setdefault((code.builtinCode, code.customCode, is_sparse), []).append(part)
    return list(groups.values())


def _fields(table):
    """Every (table, name) below `table` that holds a number or a vector of numbers."""
    for name, value in vars(table).items():
        children = value if isinstance(value, list) else [value]
        tables = [child for child in children if hasattr(child, "Pack")]
        for child in tables:
            yield from _fields(child)
        if (
            not tables
            and name != "operators"
            and isinstance(value, int | float | list | np.ndarray)
        ):
            yield table, name


def _number(rng, old):
    if isinstance(old, float | np.floating):
        return rng.choice(FLOATS)
    return rng.choice([rng.choice(INTEGERS), int(old) + rng.choice([-1, 1]), rng.randrange(8)])


def _edit_field(rng, model):
    fields = [field for subgraph in model.subgraphs for field in _fields(subgraph)]
    fields += [(buffer, "data") for buffer in model.buffers if buffer.data is not None]
    table, name = rng.choice(fields)
    old = getattr(table, name)
    if isinstance(old, int | float):
        setattr(table, name, _number(rng, old))
        return
    values = np.array(old, getattr(old, "dtype", "float32" if name == "boundaries" else "int32"))
    if name == "data" and values.size % 4 == 0:
        values = values.view("int32")
    if values.size and rng.random() < 0.7:
        place = rng.randrange(values.size)
        values[place] = np.array(_number(rng, values[place])).astype(values.dtype)
    else:
        values = np.resize(values, rng.choice([0, max(values.size - 1, 0), values.size + 1]))
    setattr(table, name, values.view("uint8") if name == "data" else values)


def _edit_bytes(rng, content):
    content = bytearray(content)
    if rng.random() < 0.1:
        return bytes(content[: rng.randrange(len(content))])
    for _ in range(rng.choice([1, 1, 2, 8])):
        place = rng.randrange(len(content) - 3)
        if rng.random() < 0.5:
            content[place] ^= 1 << rng.randrange(8)
        else:
            struct.pack_into("<i", content, place & ~3, rng.choice(INTEGERS))
    return bytes(content)


def mutant(number):
    """A third have damaged bytes. The rest are well-formed flatbuffers with wrong contents."""
    rng = random.Random(number)
    original = rng.choice(rng.choice(originals()))
    if number % 3 == 0:
        return _edit_bytes(rng, serialize(original))
    while True:
        model = copy.deepcopy(original)
        for _ in range(rng.choice([1, 1, 2, 3])):
            _edit_field(rng, model)
        try:
            return serialize(model)
        except (TypeError, OverflowError):  # The number does not fit its field.
            continue
