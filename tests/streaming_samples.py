"""Models with loops, variables and several signatures."""

import numpy as np

from models.builder import ModelBuilder


def add(b, x, y, **options):
    return b.op("ADD", x, y, fused_activation_function=0, **options)


def subgraph(b, kinds, body):
    """`kinds` has a (shape, dtype) for each input; `body` returns the outputs."""
    inner = b.subgraph()
    inner.output(*body(inner, *(inner.input(*kind) for kind in kinds)))
    return inner.index


def repeat(b, count, operands, kinds, body):
    """`operands` after `count` steps of `body(builder, step, *operands)`."""
    kinds = [([], "int32"), ([], "int32"), *kinds]
    return b.op(
        "WHILE",
        b.constant(0),
        count,
        *operands,
        out=[b.tensor(*kind) for kind in kinds],
        cond_subgraph_index=subgraph(
            b, kinds, lambda s, i, n, *_: [s.op("LESS", i, n, out="bool")]
        ),
        body_subgraph_index=subgraph(
            b, kinds, lambda s, i, n, *rest: [add(s, i, 1), n, *body(s, i, *rest)]
        ),
    )[2:]


def variable(b, name, shape):
    """Its handle and its value."""
    handle = b.op("VAR_HANDLE", out="resource", shared_name=name)
    return handle, b.op("READ_VARIABLE", handle, out=b.tensor(shape))


TABLE = np.random.default_rng(0).normal(size=(4096, 3)).astype("float32")


def accumulator(broken=False):
    """ "look" gives the total plus a row of TABLE. "learn" stores that, and has no output."""
    root = ModelBuilder()
    first = root.subgraph()
    handle = first.op("VAR_HANDLE", out="resource", shared_name="total")
    first.op("ASSIGN_VARIABLE", handle, np.zeros(3, "float32"), out=[])
    for b, key in ((root, "look"), (root.subgraph(), "learn")):
        index = b.input([], "int32", name=f'{key} "index"\\??/*\n')
        b.op("CALL_ONCE", out=[], init_subgraph_index=first.index)
        handle, total = variable(b, "total", [3])
        result = add(b, total, b.op("GATHER", TABLE, index), out=b.tensor([3], name=f"{key}_y"))
        if key == "learn":
            b.op("ASSIGN_VARIABLE", handle, result, out=[])
        else:
            b.output(result)
        b.signature(key, {"index": index}, {} if key == "learn" else {"y": result})
    if broken:
        b = root.subgraph()
        y = b.op("Mystery", x := b.input([2]), custom={})
        b.signature("broken", {"x": x}, {"y": y})
        b.output(y)
    return root.build()


def cache(rows=6, checks_last=False):
    """ "write" puts `row` into `cache` at `at`, and sums the columns. "read" returns `cache`."""
    b = ModelBuilder()
    row, at, old = b.input([1, 4]), b.input([2], "int32"), b.input([rows, 4])
    new = b.op("DYNAMIC_UPDATE_SLICE", old, row, at, out=b.tensor([rows, 4], name="new"))
    total = b.op("SUM", new, [0], out=b.tensor([4]))
    if checks_last:
        total = b.op("GATHER", total, at, out=b.tensor([2]))
    b.signature("write", {"row": row, "at": at, "cache": old}, {"total": total, "updated": new})
    other = b.subgraph()
    held = other.input([rows, 4])
    other.output(negated := other.op("NEG", held))
    other.signature("read", {"cache": held}, {"negated": negated})
    return b.build(total, new)
