"""The spellings of a sparse feature, for a float matrix of fixed size."""

import numpy as np

from tests.random_graphs import layers


def scattered_product(g, x):
    y = layers.scatter(g, x, g.pick(2048, 4096))
    if g.chance(0.3):
        factors = g.constant(g.pick((), (y.channels,)))
        y = g.op("MUL", y, factors, reach=y.reach)
    if g.chance(0.4):
        y = layers.concatenate(g, *g.pick((x, y), (y, x)))
    return layers.dense(g, y)


def scattered_sums(g, x):
    return layers.row_sums(g, layers.scatter(g, x, 4096))


def _gathered(g, x, *shape):
    """Rows of `x`, perhaps each with a weight."""
    ids = g.rng.integers(x.shape[0], size=shape, dtype="int32")
    rows = g.op("GATHER", x, g.builder.constant(ids), reach=x.reach[:, ids])
    return g.op("MUL", rows, g.constant((*shape, 1)), reach=rows.reach) if g.chance(0.5) else rows


def padded_bags(g, x):
    rows = _gathered(g, x, g.pick(1, 3, 8), g.pick(1, 2, 5))
    return g.op(g.pick("SUM", "MEAN"), rows, [1], reach=rows.reach.any(2))


def segment_bags(g, x):
    rows, count = _gathered(g, x, g.pick(2, 9, 20)), g.pick(1, 4)
    segments = g.rng.integers(count, size=rows.shape[0], dtype="int32")
    reach = np.stack([rows.reach[:, segments == n].any(1) for n in range(count)], 1)
    return g.op("UNSORTED_SEGMENT_SUM", rows, g.builder.constant(segments), count, reach=reach)


SPELLINGS = (scattered_product, scattered_product, scattered_sums, padded_bags, segment_bags)
