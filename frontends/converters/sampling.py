"""Random operators. The generator's position is state, so each run draws new numbers."""

from __future__ import annotations

import math

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import philox, scans
from relay_sparse.kernels.scalars import INDEX, Expr, as_index, ceil_div, product, ravel, round_up
from relay_sparse.ops import reduce

from .. import arrays
from ..graph import Value
from ..node import Input, Node
from ..table import register_operator

_SMALLEST_RADIUS_INPUT = 1e-7
_BLOCKS_SKIPPED_PER_CHOICE = 512


def _draw(node: Node, count: Expr, skipped: Expr | None = None) -> Value:
    """At least `count` random words. The generator moves past them, or by `skipped` blocks."""
    graph, tensor = node.graph, node.output.tensor
    place = node.subgraph.index, tensor.index
    # LiteRT keeps 32 bits of each seed.
    seeds = np.array([node.options["seed"], node.options["seed2"]]).astype("int32").tolist()
    # With no seed, the generator starts at a position that each load or reset draws anew.
    (key, stream), start = (seeds, 0) if any(seeds) else (place, None)
    state = graph.state(("generator", *place), f"{tensor.name}/position", -1, [], INDEX, start)
    (blocks,) = graph.settle([ceil_div(count, philox.WORDS)])
    words = graph.kernel(lambda x: philox.random_words(x, blocks, key, stream), state.latest)
    advance = blocks if skipped is None else skipped
    state.latest = graph.expr(arrays.elementwise(graph, lambda x: x + advance, state.latest))
    return words


def _unit(word: Expr) -> Expr:
    """A float32 in [0, 1) from the low 23 bits."""
    return (word & tirx.const(2**23 - 1, "uint32")).astype("float32") * 2.0**-23


@register_operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(node: Node, shape: Input) -> Value:
    extents = node.graph.settle(shape.integers())

    def element(index: list[Expr], words: te.Tensor) -> Expr:
        position = ravel(index, extents)
        if node.operator.opcode == "RANDOM_UNIFORM":
            return _unit(words(position))
        # Box and Muller's transform makes two values of each pair of words.
        first, second = (_unit(words(position // 2 * 2 + part)) for part in (0, 1))
        radius = tirx.sqrt(-2.0 * tirx.log(tirx.max(first, _SMALLEST_RADIUS_INPUT)))
        angle = second * (2 * math.pi)
        return radius * tirx.Select(position % 2 == 0, tirx.sin(angle), tirx.cos(angle))

    return node.graph.generate(extents, element, _draw(node, product(extents)))


@register_operator("MULTINOMIAL")
def multinomial(node: Node, logits: Input, samples: Input) -> Value:
    graph = node.graph
    logits.expect("float32")
    node.output.expect("int32", "int64")
    batch, classes = logits.shape
    shape = graph.settle([batch, samples.integer()], (classes > 0, "there are no classes"))
    lowest = tirx.min_value("float32")

    def is_finite(x: Expr) -> Expr:
        return tirx.abs(x) <= tirx.max_value("float32")

    def weight(x: Expr, top: Expr) -> Expr:
        relative = tirx.exp(x.astype("float64") - top.astype("float64"))
        return tirx.Select(is_finite(x), relative, tirx.const(0, "float64"))

    finite = arrays.elementwise(graph, lambda x: tirx.Select(is_finite(x), x, lowest), logits.expr)
    top = reduce.max(graph.expr(finite), 1, keepdims=True)
    totals = graph.kernel(
        lambda x: scans.cumsum(x, [batch, classes, 1], False, False),
        arrays.elementwise(graph, weight, logits.expr, top),
    )
    rival = te.reduce_axis((as_index(0), as_index(classes)))

    def choice(index: list[Expr], bounds: te.Tensor, words: te.Tensor) -> Expr:
        high, low = (as_index(words(2 * ravel(index, shape) + part)) for part in (0, 1))
        fraction = (high % 2**20 * as_index(2**32) + low).astype("float64") * 2.0**-52
        is_passed = bounds(index[0], rival) <= fraction * bounds(index[0], classes - 1)
        return te.sum(is_passed.astype(node.output.dtype), rival)

    skipped = batch * round_up(shape[1], philox.WORDS) * _BLOCKS_SKIPPED_PER_CHOICE
    return graph.generate(shape, choice, totals, _draw(node, 2 * product(shape), skipped))
