"""Models with state. Each function fills a `Case`."""

import numpy as np
from tflite import ActivationFunctionType as Activation

BATCH, TIME, DEPTH, CELLS = 2, 5, 6, 8
TANH = {"fused_activation_function": Activation.TANH}


def _weights(c, shape, kind):
    if kind == "float":
        return c.random(shape, low=-0.5, high=0.5)
    return c.constant(c.random(shape, "int8", -127), scale=c.rng.uniform(0.003, 0.005))


def _lstm_operands(c, kind, coupled=False, peephole=False, width=None, norm=False):
    """The weights, the two states and the layer norm's weights."""
    is_integer = kind == "integer"

    def gates(make):
        return [None if coupled else make(), make(), make(), make()]

    def vector(scale):
        if is_integer:
            return c.constant(c.random([CELLS], "int16"), scale=scale)
        return c.random([CELLS])

    def bias(size=CELLS):
        return c.random([size], "int32", -4000, 4000) if is_integer else c.random([size])

    peepholes = [None] * 4
    if peephole:
        peepholes = gates(lambda: _weights(c, [CELLS], kind) if kind == "hybrid" else vector(2e-5))
    weights = [
        *gates(lambda: _weights(c, [CELLS, DEPTH], kind)),
        *gates(lambda: _weights(c, [CELLS, width or CELLS], kind)),
        *peepholes[:3],
        *gates(bias),
        *([_weights(c, [width, CELLS], kind), bias(width)] if width else [None, None]),
    ]
    stored = [
        {"dtype": "int8", "scale": 0.01, "zero_point": 3},
        {"dtype": "int16", "scale": 2**-12},
    ]
    states = [
        c.tensor([BATCH, size], variable=True, **(details if is_integer else {}))
        for size, details in zip((width or CELLS, CELLS), stored, strict=True)
    ]
    return weights, states, gates(lambda: vector(3e-5)) if norm else [None] * 4


def _lstm(c, opcode, x, kind, options, **form):
    weights, states, norms = _lstm_operands(c, kind, **form)
    if kind == "integer":
        gates = [c.quantized("int16", 3e-4) for _ in range(4)]
        options |= {
            "intermediates": [*gates, c.quantized("int8", 0.01, 3)],
            "out": c.like(states[0]),
        }
    c.check(opcode, x, *weights, *states, *norms, **TANH, **options)


def _lstms(c, kind, **stored):
    dtype = "int8" if stored else "float32"
    sequence = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    _lstm(c, sequence, c.data([BATCH, TIME, DEPTH], dtype, **stored), kind, {"cell_clip": 0.8})
    options = {"time_major": True, "proj_clip": 0.9, "asymmetric_quantize_inputs": True}
    x = c.data([TIME, BATCH, DEPTH], dtype, **stored)
    _lstm(c, sequence, x, kind, options, coupled=True, width=4, norm=True)
    _lstm(c, "LSTM", c.data([BATCH, DEPTH], dtype, **stored), kind, {}, peephole=True)


def _rnn_operands(c, kind):
    matrices = _weights(c, [CELLS, DEPTH], kind), _weights(c, [CELLS, CELLS], kind)
    return *matrices, c.random([CELLS]), c.tensor([BATCH, CELLS], variable=True)


def _float_state(c, kind):
    _lstms(c, kind)
    step, x = c.data([BATCH, DEPTH]), c.data([BATCH, TIME, DEPTH])
    c.check("RNN", step, *_rnn_operands(c, kind), fused_activation_function=Activation.RELU)
    c.check("UNIDIRECTIONAL_SEQUENCE_RNN", x, *_rnn_operands(c, kind), **TANH)
    filters = _weights(c, [CELLS, DEPTH], kind), _weights(c, [CELLS, 3], kind)
    history = c.tensor([BATCH, CELLS * 3], variable=True)
    c.check("SVDF", step, *filters, c.random([4]), history, rank=2, fused_activation_function=1)


def float_cells(c):
    _float_state(c, "float")


def hybrid_cells(c):
    _float_state(c, "hybrid")


def integer_cells(c):
    _lstms(c, "integer", scale=0.02, zero_point=-6)
    step = c.data([BATCH, DEPTH], "int8", scale=0.02, zero_point=-6)
    taps = c.constant(c.random([CELLS, 3], "int16", -9000, 9000), scale=1e-4)
    history = c.tensor([BATCH, CELLS * 3], "int16", scale=3e-4, variable=True)
    operands = _weights(c, [CELLS, DEPTH], "integer"), taps, c.random([4], "int32"), history
    c.check(
        "SVDF",
        step,
        *operands,
        out=c.quantized("int8", 0.03, 2),
        rank=2,
        fused_activation_function=1,
    )


def svdf_whose_sum_overflows(c):
    step = c.feed([[127, 127]], "int8", scale=1.0)
    features = c.constant(np.full([1, 2], 127, "int8"), scale=1.0)
    taps = c.constant(np.full([1, 4], 32767, "int16"), scale=1e-4)
    history = c.tensor([1, 4], "int16", scale=1.0, variable=True)
    operands = features, taps, c.constant([2**30], scale=1e-4), history
    out = c.quantized("int8", 2000.0)
    c.check("SVDF", step, *operands, out=out, rank=1, fused_activation_function=1)


def bidirectional_cells(c):
    x = c.data([BATCH, TIME, DEPTH])
    cells = *_rnn_operands(c, "float"), *_rnn_operands(c, "float")
    c.check("BIDIRECTIONAL_SEQUENCE_RNN", x, *cells, None, None, None, out=["float32"] * 2, **TANH)
    extra = c.data([BATCH, TIME, 3]), c.random([CELLS, 3]), c.random([CELLS, 3])
    cells = *_rnn_operands(c, "float"), *_rnn_operands(c, "float")
    c.check("BIDIRECTIONAL_SEQUENCE_RNN", x, *cells, *extra, merge_outputs=True, **TANH)
    (ahead, first, _), (back, second, _) = (_lstm_operands(c, "float") for _ in range(2))
    # Merged batch-major outputs make LiteRT misplace the state of every batch but the first.
    x = c.data([TIME, BATCH, DEPTH])
    operands = *ahead, *back, *first, *second, *[None] * 9
    c.check(
        "BIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, merge_outputs=True, time_major=True, **TANH
    )


def sampling(c):
    seeds = {"seed": 2**40 + 7, "seed2": -3}
    c.check("RANDOM_UNIFORM", [3, 7], out="float32", **seeds)
    c.check("RANDOM_STANDARD_NORMAL", c.feed([5, 3]), out="float32", **seeds)
    logits = c.random([3, 9])
    logits[0, :4], logits[1, 2] = -float("inf"), float("nan")
    c.check("MULTINOMIAL", c.feed(logits), 25, out="int64", **seeds)
