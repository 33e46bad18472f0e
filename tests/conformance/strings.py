"""String tensors and hash tables."""

import numpy as np
from tflite import TensorType

_WORDS = np.array([[b"", b"a", b"ab"], [b"a\0b", "é".encode(), b"a longer word"]], object)


def moved_strings(c):
    words, picks = c.feed(_WORDS, open_axes=[0]), c.feed([1, 0, 1])
    c.check("GATHER", c.check("RESHAPE", words, [-1]), picks)
    c.check("GATHER", c.constant(_WORDS[1]), picks)
    c.check("GATHER_ND", words, [[1, 2], [0, 0]])
    c.check("EXPAND_DIMS", words, [0])
    c.check("SLICE", words, [0, 1], [2, 2])
    c.check("TILE", words, [1, 2])
    c.check("FILL", [2, 2], c.constant(b"filler"), out="string")
    c.check("SHAPE", words, out="int32", out_type=TensorType.INT32)


def compared_strings(c):
    words = c.feed(_WORDS, open_axes=[0])
    for opcode in ("EQUAL", "NOT_EQUAL"):
        c.check(opcode, words, c.constant(np.array([b"", b"a\0", b"ab"], object)), out="bool")
        c.check(opcode, words, c.feed(np.array([b"a"], object)), out="bool")


def strings_through_a_branch(c):
    ways = []
    for word in (None, b"a much longer word than any other"):
        way = c.subgraph()
        given = way.input([3], "string")
        way.output(way.op("RESHAPE", way.constant([word] * 3) if word else given, [3]))
        ways.append(way.index)
    words = c.feed(_WORDS[0])
    for truth in (True, False):
        options = {"then_subgraph_index": ways[0], "else_subgraph_index": ways[1]}
        c.check("IF", c.feed([truth]), words, out=c.tensor([3], "string"), **options)


def hash_tables(c):
    numbers = np.array([7, -1, 2**40, 7, 0, 3])  # A key comes twice.
    words = np.array([*_WORDS.flat[:5], b"a"], object)
    tables = [(words, numbers), (numbers, words)]

    def handle(b, number):
        key, value = (
            TensorType.INT64 if x is numbers else TensorType.STRING for x in tables[number]
        )
        options = {"table_id": number, "key_dtype": key, "value_dtype": value}
        return b.op("HASHTABLE", out=b.tensor([1], "resource"), **options)

    setup = c.subgraph()
    for number, columns in enumerate(tables):
        setup.op("HASHTABLE_IMPORT", handle(setup, number), *columns, out=[])
    c.op("CALL_ONCE", out=[], init_subgraph_index=setup.index)
    queries = c.feed(_WORDS, open_axes=[0]), c.feed(np.array([[3, 7], [2**40, 5]]), open_axes=[0])
    c.check("HASHTABLE_FIND", handle(c, 0), queries[0], np.array([-9]), out="int64")
    c.check("HASHTABLE_FIND", handle(c, 1), queries[1], [b"not in the table"], out="string")
    c.check("HASHTABLE_SIZE", handle(c, 0), out="int64")
