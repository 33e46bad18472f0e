"""The blocks of a transformer, as converters decompose them."""

import numpy as np

from tests.random_graphs import layers
from tests.random_graphs.graph import Value


def _constant(g, array):
    array = np.asarray(array, "float32")
    return Value(g.builder.constant(array), np.zeros((2, *array.shape), bool))


def _combined(g, opcode, x, y):
    return g.op(
        opcode,
        x,
        y,
        reach=x.reach | y.reach.reshape(2, *[1] * (len(x.shape) - len(y.shape)), *y.shape),
    )


def _row_mean(g, x):
    return g.op("MEAN", x, [-1], reach=x.reach.any(-1, keepdims=True), keep_dims=True)


def norm(g, x):
    """A layer norm or an RMS norm."""
    if not g.is_float:
        return layers.activation(g, x)
    if g.chance(0.6):
        centre = _row_mean(g, x)
        squares, x = (_combined(g, opcode, x, centre) for opcode in ("SQUARED_DIFFERENCE", "SUB"))
    else:
        squares = _combined(g, "MUL", x, x)
    variance = _combined(g, "ADD", _row_mean(g, squares), _constant(g, 0.01))
    y = _combined(g, "MUL", x, g.op("RSQRT", variance, reach=variance.reach))
    return layers.binary(g, y, g.constant((x.channels,)))


def transposed(g, x, *order):
    reach = x.reach.transpose(0, *(n + 1 for n in order))
    return g.op("TRANSPOSE", x, list(order), reach=reach, like=x)


def _product(g, x, y):
    g.squarings += 1
    reach = x.reach.any(-1, keepdims=True) | y.reach.any(-2, keepdims=True)
    return g.op("BATCH_MATMUL", x, y, reach=reach)


def attention(g, x):
    """With several heads, and a mask that hides nothing, later keys or padding."""
    if not g.is_float or len(x.shape) != 3:
        return norm(g, x)
    count, heads, depth = x.shape[1], g.pick(1, 2, 3), g.pick(3, 8, 16, 20, 32)
    queries, keys, values = (
        transposed(
            g, layers.reshape(g, layers.dense(g, x, heads * depth), count, heads, depth), *order
        )
        for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    scores = _combined(g, "MUL", _product(g, queries, keys), _constant(g, 1 / depth))
    visible = g.pick(None, np.tri(count), np.arange(count) <= g.rng.integers(count))
    if visible is not None:
        scores = _combined(g, "ADD", scores, _constant(g, np.where(visible, 0, -1e30)))
    mixed = transposed(g, _product(g, layers.softmax(g, scores), values), 0, 2, 1, 3)
    return layers.reshape(g, mixed, count, heads * depth)
