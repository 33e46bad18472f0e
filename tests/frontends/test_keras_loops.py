"""The loop that Keras writes for a recurrent layer that returns every step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.frontends import loop_bodies
from relay_sparse.frontends.reader import read_model
from tests.streaming_samples import add, subgraph, variable

RANDOM = np.random.default_rng(0)
W, U, BIAS = (RANDOM.normal(size=n).astype("float32") / 2 for n in ((5, 3), (5, 5), 5))
KINDS = [
    ([], "int32"),
    ([], "int32"),
    *((n, "float32") for n in ([None, 2, 5], [2, 5], [None, 2, 3])),
]


def step(b, i, count, history, state, x):
    def bound(scalar, rest):
        return b.op("CONCATENATION", b.op("RESHAPE", scalar, [1]), [rest, rest], axis=0)

    following, row = add(b, i, 1), b.op("GATHER", x, i, out=b.tensor([2, 3]))
    sums = b.op("FULLY_CONNECTED", row, W, BIAS, out=b.tensor([2, 5]))
    new = b.op("TANH", add(b, sums, b.op("FULLY_CONNECTED", state, U, None)), out=b.tensor([2, 5]))
    parts = [
        b.op("SLICE", history, [0, 0, 0], bound(i, -1)),
        b.op("RESHAPE", new, [1, 2, 5], out=b.tensor([1, 2, 5])),
        b.op("SLICE", history, bound(following, 0), [-1, -1, -1]),
    ]
    return following, count, b.op("CONCATENATION", *parts, axis=0), new, x


def rnn():
    b = ModelBuilder()
    count, history, x = (b.input(*KINDS[position]) for position in (1, 2, 4))
    results = b.op(
        "WHILE",
        *(b.constant(0), count, history, np.zeros((2, 5), "float32"), x),
        out=[b.tensor(*kind) for kind in KINDS],
        cond_subgraph_index=subgraph(
            b, KINDS, lambda s, i, n, *_: [s.op("LESS", i, n, out="bool")]
        ),
        body_subgraph_index=subgraph(b, KINDS, step),
    )
    return b.build(results[2])


def test_a_step_is_left_with_one_product_and_no_copy_of_the_history():
    body = loop_bodies.with_row_updates(read_model(rnn()).subgraphs[2])
    body, [hoisted] = loop_bodies.without_input_products(body, [4])
    opcodes = "ADD GATHER FULLY_CONNECTED ADD TANH RESHAPE DYNAMIC_UPDATE_SLICE"
    assert [operator.opcode for operator in body.operators] == opcodes.split()
    assert hoisted.sequence == 4


@pytest.mark.parametrize("length", [6, None])
def test_answers_and_bad_steps(length):
    shapes = {1: [length, 2, 5], 2: [length, 2, 3]}
    model = relay.compile(rnn(), shape_dict=shapes, cache=False)
    for steps, count in [(6, 6), (6, 0), (length or 40, 4)]:
        history, x = (RANDOM.normal(size=(steps, 2, n)).astype("float32") for n in (5, 3))
        expected, state = history.copy(), np.zeros((2, 5))
        for i in range(count):
            expected[i] = state = np.tanh(x[i] @ W.T + BIAS + state @ U.T)
        assert_allclose(model(count, history, x)[0], expected, atol=1e-5)
    with pytest.raises(IndexError):
        model(steps + 1, history, x) if length else model(3, history[:2], x)


@pytest.mark.parametrize("start", [[-7.5, -7.5], [-0.0, -0.0], [1, 2]])
def test_a_variable_that_starts_as_one_number_needs_no_flag(start):
    b, start = ModelBuilder(), np.float32(start)
    first = b.subgraph()
    first.op(
        "ASSIGN_VARIABLE", first.op("VAR_HANDLE", out="resource", shared_name="v"), start, out=[]
    )
    b.op("CALL_ONCE", out=[], init_subgraph_index=first.index)
    handle, old = variable(b, "v", [2])
    b.op("ASSIGN_VARIABLE", handle, add(b, old, b.input([2])), out=[])
    model = relay.compile(b.build(old), cache=False)
    assert len(model.library.manifest.states) == 1 + (start[0] != start[1])
    for _ in range(2):
        assert model([1, 1])[0].tobytes() == start.tobytes()
        assert_allclose(model([1, 1])[0], start + 1)
        model.reset_state()
