"""Models of StableHLO operators. Each function fills a `Case`."""

import numpy as np
from tflite import ReduceWindowFunction


def _combiner(c, opcode):
    b = c.subgraph()
    old, new = b.input([]), b.input([])
    b.output(b.op(opcode, old, new) if opcode else new)
    return b.index


def stablehlo_arithmetic(c):
    for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        c.check(f"STABLEHLO_{name}", c.data([3, 4]), c.data([3, 4]))
    c.check("STABLEHLO_AND", c.data([9], "int32"), c.data([9], "int32"))
    c.check("STABLEHLO_AND", c.data([9], "bool"), c.data([9], "bool"))
    c.check("STABLEHLO_SHIFT_LEFT", c.data([9], "int32"), c.data([9], "int32", 0, 12))


def stablehlo_windows(c):
    x = c.data([5, 6, 3])
    edges = {"edge_padding_low": [1, -2, 0], "edge_padding_high": [-1, 2, 1]}
    c.check("STABLEHLO_PAD", x, 2.5, interior_padding=[0, 2, 1], **edges)
    geometry = np.array([[2, 3, 1], [2, 1, 1], [1, 2, 1]])
    c.check("REDUCE_WINDOW", x, 0.5, *geometry, reduce_function=ReduceWindowFunction.ADD)
    c.check(
        "STABLEHLO_REDUCE_WINDOW",
        x,
        -1.0,
        window_dimensions=[2, 3, 1],
        window_strides=[2, 1, 1],
        window_dilations=[1, 2, 1],
        base_dilations=[2, 1, 1],
        padding=[1, 0, 2, 2, 0, -1],
        body_subgraph_index=_combiner(c, "STABLEHLO_MAXIMUM"),
    )
    at = c.feed([[[0, 0], [1, 4], [4, 2]], [[3, 1], [0, 0], [9, 3]]])
    c.check(
        "STABLEHLO_GATHER",
        x,
        at,
        out=c.tensor([2, 3, 2, 2]),
        offset_dims=[2, 3],
        collapsed_slice_dims=[0],
        start_index_map=[1, 0],
        index_vector_dim=2,
        slice_sizes=[1, 2, 2],
    )
    for opcode in ("STABLEHLO_ADD", None):
        c.check(
            "STABLEHLO_SCATTER",
            x,
            at,
            c.data([2, 3, 2, 2]),
            update_window_dims=[2, 3],
            inserted_window_dims=[0],
            scatter_dims_to_operand_dims=[1, 0],
            index_vector_dim=2,
            update_computation_subgraph_index=_combiner(c, opcode),
        )
