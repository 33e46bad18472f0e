"""Models with branches, loops and variables. Each function fills a `Case`."""

import numpy as np


def _subgraph(c, shapes, body):
    """`shapes` has a (shape, dtype) for each input; `body` returns the outputs."""
    b = c.subgraph()
    b.output(*body(b, *(b.input(*entry) for entry in shapes)))
    return b.index


def _add(b, x, y):
    return b.op("ADD", x, y, fused_activation_function=0)


def _loop(b, shapes, limit, body):
    """The options of a WHILE whose first operand counts up to `limit`."""
    shapes = [([], "int32"), *shapes]
    return {
        "cond_subgraph_index": _subgraph(
            b, shapes, lambda s, i, *_: [s.op("LESS", i, limit, out="bool")]
        ),
        "body_subgraph_index": _subgraph(
            b, shapes, lambda s, i, *rest: [_add(s, i, 1), *body(s, *rest)]
        ),
    }


def _branches(b, shapes, then, otherwise):
    return {
        "then_subgraph_index": _subgraph(b, shapes, then),
        "else_subgraph_index": _subgraph(b, shapes, otherwise),
    }


def branches(c):
    x, rows = c.data([3, 4], open_axes=[0]), [([None, 4], "float32")]
    options = _branches(
        c,
        rows,
        lambda b, x: [b.op("SIN", x), x],
        lambda b, x: [b.op("NEG", x), b.op("CONCATENATION", x, x, axis=0)],
    )
    for condition in (c.feed(True), c.feed([False]), [False]):
        first, second = c.check("IF", condition, x, out=["float32"] * 2, **options)
    c.check("CONCATENATION", first, second, axis=0)
    negate = _subgraph(c, rows, lambda b, x: [b.op("NEG", x)])
    c.check(
        "STABLEHLO_COMPOSITE",
        x,
        name="negate",
        decomposition_subgraph_index=negate,
        composite_attributes=[0, 0, 1],
    )


def cases(c):
    x, rows = c.data([3, 4], open_axes=[0]), [([None, 4], "float32")]
    branches = [
        _subgraph(c, rows, lambda b, x, opcode=opcode: [b.op(opcode, x, out=b.tensor([None, 4]))])
        for opcode in ("NEG", "ABS", "SIN")
    ]
    for index in (*map(c.feed, (0, 1, 2, 3, -1)), 1, -5):
        out = c.tensor([None, 4])
        c.check("STABLEHLO_CASE", index, x, out=out, branch_subgraph_indices=branches)


def loops(c):
    x, weights = c.data([2, 4]), c.random([4, 4])
    rows, matrix = ([2, 4], "float32"), ([4, 4], "float32")

    def cell(b, x, w):
        return [b.op("TANH", b.op("FULLY_CONNECTED", x, w, None, keep_num_dims=False)), w]

    options = _loop(c, [rows, matrix], 5, cell)
    for start in (0, c.feed(9)):
        c.check("WHILE", start, x, weights, out=["int32", "float32", "float32"], **options)
    grow = _loop(c, [rows], 3, lambda b, x: [b.op("CONCATENATION", x, b.op("NEG", x), axis=0)])
    _, grown = c.check("WHILE", 0, x, out=["int32", "float32"], **grow)
    c.check("SUM", grown, [1], keep_dims=False)

    def inner_loop(b, total):
        count = _loop(b, [([], "int32")], 300, lambda s, total: [_add(s, total, 2)])
        return b.op("WHILE", 0, total, out=["int32"] * 2, **count)[1:]

    c.check("WHILE", 0, c.feed(1), out=["int32"] * 2, **_loop(c, [([], "int32")], 7, inner_loop))


def _handle(b, name):
    return b.op("VAR_HANDLE", out="resource", container="", shared_name=name)


def _accumulate(b, name, x):
    handle = _handle(b, name)
    total = _add(b, b.op("READ_VARIABLE", handle, out=b.tensor([4])), x)
    b.op("ASSIGN_VARIABLE", handle, total, out=[])
    return total


def variables(c):
    start = c.subgraph()
    for name, value in (("zero", np.zeros(4, "float32")), ("random", c.random([4]))):
        start.op("ASSIGN_VARIABLE", _handle(start, name), value, out=[])
    c.op("CALL_ONCE", out=[], init_subgraph_index=start.index)
    x, vector = c.data([4]), [([4], "float32")]
    c.expect(_accumulate(c, "zero", x))
    options = _loop(c, vector, 2, lambda b, x: [_accumulate(b, "random", x)])
    c.check("WHILE", 0, x, out=["int32", "float32"], **options)
    options = _branches(
        c, vector, lambda b, x: [_accumulate(b, "zero", x)], lambda b, x: [b.op("NEG", x)]
    )
    c.check("IF", c.feed(True), x, out="float32", **options)
    c.check("READ_VARIABLE", _handle(c, "random"), out=c.tensor([4]))
