import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relay_sparse as relay
from models.builder import ModelBuilder, Sparse
from relay_sparse.frontends import limits


def refused(content, message):
    with pytest.raises(relay.InvalidModelError, match=message):
        relay.frontend.from_tflite(content)


def two_operators():
    b = ModelBuilder()
    total = b.op("ADD", b.input([4]), np.ones(4, "float32"), fused_activation_function=0)
    b.output(b.op("NEG", total))
    return b


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"abc", "lacks the TFL3 identifier"),
    ],
)
def test_other_files_are_named(content, message):
    refused(content, message)


def test_every_truncation_is_refused():
    content = two_operators().build().rstrip(b"\0")
    for length in range(8, len(content)):
        refused(content[:length], "truncated")


@pytest.mark.parametrize(
    ("table", "position", "field", "value", "message"),
    [
        ("operators", 0, "inputs", [0, 9], r"operator 0 \(ADD\) refers to tensor 9"),
        ("operators", 0, "opcodeIndex", 7, "refers to opcode 7"),
        ("operators", 0, "inputs", [0, -1], r"operand 1 \(b\) is missing"),
        ("operators", 0, "inputs", [0], r"operand 1 \(b\) is missing"),
        ("operators", 0, "inputs", [0, 3], "cycle"),
        ("operators", 0, "outputs", [0], "overwrites"),
        ("tensors", 1, "buffer", 5, "refers to buffer 5"),
        ("tensors", 1, "buffer", 0, "no data and no producer"),
        ("tensors", 1, "shape", [5], "too short: 16 bytes for 5 values"),
        ("tensors", 0, "shape", [-4], "negative dimension"),
        ("tensors", 0, "shape", [3], "do not broadcast"),
        ("tensors", 0, "shape", [2**21, 2**20], f"limit is {limits.MAX_TENSOR_ELEMENTS} elements"),
        ("tensors", 0, "shape", [1] * 17, f"limit is {limits.MAX_RANK}"),
        ("tensors", 3, "type", 2, "declared as int32"),
    ],
)
def test_a_broken_table_is_explained(table, position, field, value, message):
    b = two_operators()
    setattr(getattr(b.graph, table)[position], field, value)
    refused(b.build(), message)


def test_all_unsupported_opcodes_are_named_at_once():
    b = ModelBuilder()
    inner = b.subgraph()
    inner.output(inner.op("Hidden", inner.input([2]), custom={}))
    x = b.op("SKIP_GRAM", b.op("Warp", b.input([2]), custom={}))
    y = b.op("IF", True, x, out="float32", then_subgraph_index=1, else_subgraph_index=1)
    with pytest.raises(relay.UnsupportedOperatorError, match="Hidden, SKIP_GRAM, Warp"):
        relay.frontend.from_tflite(b.build(y))


@pytest.mark.parametrize(
    ("opcode", "operands", "dtype"),
    [
        ("NEG", 1, "bool"),
        ("RELU", 1, "bool"),
        ("ELU", 1, "int32"),
        ("LOGICAL_NOT", 1, "float32"),
        ("ADD", 2, "bool"),
        ("ATAN2", 2, "int32"),
        ("LOGICAL_OR", 2, "int32"),
        ("BITWISE_XOR", 2, "float32"),
    ],
)
def test_a_type_that_an_operator_cannot_take_is_refused_while_importing(opcode, operands, dtype):
    b = ModelBuilder()
    content = b.build(b.op(opcode, *[b.input([2], dtype)] * operands))
    with pytest.raises(relay.UnsupportedOperatorError, match=dtype):
        relay.frontend.from_tflite(content)


def test_a_subgraph_that_calls_itself_is_refused():
    b = ModelBuilder()
    go = b.input([], "bool")
    y = b.op("IF", go, go, then_subgraph_index=0, else_subgraph_index=0)
    refused(b.build(y), f"limit of {limits.MAX_SUBGRAPH_NESTING}")


def test_a_tiny_file_cannot_ask_for_huge_weights():
    b = ModelBuilder()
    weights = b.constant(np.eye(2, dtype="float32"), Sparse("ss"))
    weights.table.shape = [2**19, 2**19]
    refused(b.build(b.op("DENSIFY", weights)), "decoded weights pass the limit")


def test_mutated_files_give_only_the_two_errors():
    command = [sys.executable, "-m", "tests.conformance.fuzz", "--count", "300"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
