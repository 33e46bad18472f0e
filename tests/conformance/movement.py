"""Models of operators that move data. Each function fills a `Case`."""

import numpy as np
from tflite import MirrorPadMode


def _moves(c, x, given):
    """`x` has shape [2, 4, 6, 8]; `given` makes a shape-like operand."""
    c.check("RESHAPE", x, given([4, -1, 2]))
    c.check("EXPAND_DIMS", x, given(-2))
    c.check("TRANSPOSE", x, given([2, 0, 3, 1]))
    c.check("PAD", x, given([[0, 0], [1, 2], [0, 3], [1, 0]]))
    c.check("MIRROR_PAD", x, given([[0, 0], [3, 2], [0, 5], [1, 0]]), mode=MirrorPadMode.REFLECT)
    c.check("SLICE", x, given([1, 0, 2, 3]), given([1, -1, 3, 2]))
    bounds = given([0, -1, 1]), given([2, -9, 5]), given([1, -2, 3])
    c.check("STRIDED_SLICE", x, *bounds, begin_mask=0)
    c.check("TILE", x, given([1, 2, 1, 3]))
    c.check("REVERSE_V2", x, given([2]))
    c.check("SPLIT", given(-1), x, out=[c.like(x), c.like(x)], num_splits=2)
    c.check(
        "SPLIT_V", x, given([1, -1, 2]), given(2), out=[c.like(x) for _ in range(3)], num_splits=3
    )
    block = given([2, 3])
    batches = c.check("SPACE_TO_BATCH_ND", x, block, given([[1, 1], [0, 3]]))
    c.check("BATCH_TO_SPACE_ND", batches, block, given([[0, 1], [2, 0]]))


def _fixed_moves(c, x):
    _moves(c, x, c.constant)
    c.check("CONCATENATION", x, x, axis=-2)
    c.check("PACK", x, x, x, axis=1, values_count=3)
    c.check("UNPACK", x, out=[c.like(x), c.like(x)], axis=0, num=2)
    c.check("DEPTH_TO_SPACE", x, block_size=2)
    c.check("SPACE_TO_DEPTH", x, block_size=2)
    c.check("GATHER", x, c.feed([[5, 0], [2, 2]]), axis=2)
    c.check("GATHER_ND", x, c.feed([[1, 3], [0, 0], [1, 2]]))
    c.check("MATRIX_DIAG", x)


def float_moves(c):
    x = c.data([2, 4, 6, 8])
    _fixed_moves(c, x)
    c.check("RESHAPE", x, new_shape=[8, 48])
    c.check("PADV2", x, [[0, 0], [1, 0], [0, 0], [0, 2]], c.feed([-3.5]))
    c.check("MIRROR_PAD", x, [[2, 1], [4, 0], [0, 0], [0, 1]], mode=MirrorPadMode.SYMMETRIC)
    c.check("SQUEEZE", c.data([1, 3, 1, 2]), squeeze_dims=[-2])
    c.check("SQUEEZE", c.data([1, 3, 1, 2]), squeeze_dims=[])
    c.check("BROADCAST_TO", c.data([3, 1]), [2, 3, 4])
    c.check("GATHER", x, c.feed([[5, 0, 1], [2, 2, 4]]), axis=2, batch_dims=1)
    c.check("GATHER", x, np.int64(3), axis=-1)
    c.check("EMBEDDING_LOOKUP", c.feed([3, 0, 3]), c.random([4, 2, 3]), out="float32")
    table = c.constant(c.random([4, 6], "int8"), scale=[0.1, 0.2, 0.3, 0.4])
    c.check("EMBEDDING_LOOKUP", c.feed([3, 0, 1]), table, out="float32")
    c.check(
        "HASHTABLE_LOOKUP",
        c.feed([7, -5, 0, 99, 3]),
        [-5, 3, 7],
        c.random([3, 2]),
        out=["float32", "uint8"],
    )
    c.check("MATRIX_SET_DIAG", x, c.data([2, 4, 6]))
    c.check("REVERSE_SEQUENCE", x, c.feed([6, 0, 1, 4]), seq_dim=2, batch_dim=1)
    c.check("DYNAMIC_UPDATE_SLICE", x, c.data([1, 2, 3, 8]), c.feed([1, 3, -1, 0]))
    c.check("DILATE", c.data([3, 4]), [2, 3], np.float32(7))
    c.check("BATCH_TO_SPACE_ND", c.data([4, 3, 2]), [2], [[1, 0]])
    c.check("CONCATENATION", x, np.empty([2, 0, 6, 8], "float32"), axis=1)


def quantized_moves(c):
    _fixed_moves(c, c.data([2, 4, 6, 8], "int8", scale=0.1, zero_point=-7))
    parts = [c.data([3, 20], "uint8", scale=s, zero_point=z) for s, z in ((0.1, 3), (0.07, 140))]
    c.check("CONCATENATION", *parts, axis=0)
    c.check("PADV2", c.data([2], "int64"), [[1, 1]], np.int64(2**53 + 1))


def computed_operands(c):
    _moves(c, c.data([2, 4, 6, 8]), c.feed)
    c.check("BROADCAST_TO", c.data([3, 1]), c.feed([2, 3, 4]))


def strided_slice_masks(c):
    x = c.data([3, 4, 5, 6])
    c.check("STRIDED_SLICE", x, [1, 1], [2, 3], [-1, 1], begin_mask=1, end_mask=3)
    c.check("STRIDED_SLICE", x, [-1, 0, 2], [0, 0, 3], [1, 1, 1], shrink_axis_mask=5, end_mask=2)
    c.check("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 6], [1, 1, 2], ellipsis_mask=1, new_axis_mask=2)
    c.check("STRIDED_SLICE", x, [1, 0, 4], [3, 0, 0], [1, 1, -1], ellipsis_mask=2)
    c.check("STRIDED_SLICE", x, [1, 1, 0, 2], [2, 2, 3, 1], [1, 1, 1, 1], offset=True)
    c.check("STRIDED_SLICE", x, [2], [1], [1], begin_mask=0)
    c.check("STRIDED_SLICE", x, [-100], [2**31 - 1], [2], begin_mask=0)


def creation(c):
    for given in (c.constant, c.feed):
        c.check("FILL", given([2, 70]), c.feed(2.5), out="float32")
        c.check("RANGE", given(10), given(-3), given(-4))
        c.check("RANGE", given(0), given(100), given(1))
        c.check("RANGE", given(0.5), given(3.0), given(0.75))
        c.check("ONE_HOT", c.feed([[0, 2], [-1, 9]]), given(3), 5.0, -1.0, out="float32", axis=1)
        c.check("BROADCAST_ARGS", given([3, 1, 5]), given([4, 1]))
    c.check("RANK", c.data([2, 3]), out="int32")


def _shape_arithmetic(c, x):
    shape = c.check("SHAPE", x, out="int32", out_type=2)
    rows = c.op("STRIDED_SLICE", shape, [0], [1], [1], shrink_axis_mask=1)
    rest = c.op("REDUCE_PROD", c.op("GATHER", shape, [1, 2], axis=0), [0], keep_dims=False)
    half = c.op("FLOOR_DIV", c.op("MUL", rows, rest, fused_activation_function=0), 2)
    c.check("RESHAPE", x, c.op("PACK", half, 2, axis=0, values_count=2))
    c.check("FILL", c.op("CONCATENATION", shape, [2], axis=0), 1.5, out="float32")
    c.check(
        "CAST",
        c.op(
            "DIV", c.op("SUB", 1, rest, fused_activation_function=0), 4, fused_activation_function=0
        ),
        out="float32",
    )
    c.check("RANGE", 0, rows, 1)


def static_shape_arithmetic(c):
    _shape_arithmetic(c, c.data([3, 4, 5]))


def open_shape_arithmetic(c):
    _shape_arithmetic(c, c.data([3, 4, 5], open_axes=[0, 2]))


def open_dimensions(c):
    x, y = (c.data([2, 4, 6, 8], open_axes=[0]) for _ in range(2))
    _fixed_moves(c, x)
    c.check("ADD", x, y, fused_activation_function=0)
    c.check("MUL", x, c.data([1, 1, 1, 8], open_axes=[0]), fused_activation_function=0)
    c.check("CONCATENATION", x, y, axis=3)
    c.check("CONCATENATION", x, y, axis=0)


def shapes_from_data(c):
    """Fusable operators on both sides of an extent that only the data tells."""
    count, x = c.feed(2), c.op("NEG", c.data([5, 12]))
    rows = c.op("SLICE", x, [0, 0], c.op("PACK", count, 12, axis=0, values_count=2))
    shape = c.op("PACK", count, 2, 2, 3, axis=0, values_count=4)
    image = c.op("RESHAPE", c.op("ABS", rows), shape)
    c.check("CONV_2D", image, c.random([4, 1, 1, 3]), c.random([4]), stride_h=1, stride_w=1)


def rescaled_ties(c):
    """Some of these round the other way unless each product is rounded to float32 first."""
    every_value = np.arange(256, dtype=np.uint8)
    parts = [c.feed(every_value, scale=0.01 * n, zero_point=7 * n) for n in (1, 3, 7, 9, 13)]
    c.check("CONCATENATION", *parts, axis=0, out=c.quantized("uint8", 0.1, 100))
