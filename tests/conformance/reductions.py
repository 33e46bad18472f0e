"""Models of reducers and of operators that scatter. Each function fills a `Case`."""

import numpy as np
from tflite import CombinerType, TensorType

NUMERIC = ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")


def reducers(c):
    x, flags = c.data([3, 4, 5]), c.data([3, 4, 5], "bool")
    integers, empty = c.data([3, 4, 5], "int32"), c.data([2, 0, 3])
    for opcode in NUMERIC:
        c.check(opcode, x, [-1, 0, 2], keep_dims=False)
        c.check(opcode, x, [], keep_dims=False)
        c.check(opcode, integers, 1, keep_dims=True)
        c.check(opcode, empty, [1], keep_dims=False)
    for opcode in ("REDUCE_ANY", "REDUCE_ALL"):
        c.check(opcode, flags, [0], keep_dims=False)
    c.check("SUM", c.feed(2.5), [0], keep_dims=False)


def run_time_axes(c):
    x = c.data([2, 3, 4, 2, 3])
    c.check("MEAN", x, c.feed([-1, 1, 4]), keep_dims=True)
    c.check("REDUCE_MAX", x, c.feed([3, 0]), keep_dims=False)
    c.check("ARG_MIN", x, c.feed(-3), out="int64", output_type=TensorType.INT64)
    c.check("CUMSUM", x, c.feed(1), exclusive=True)
    stored = c.data([2, 3, 4, 5], "int8", scale=0.1, zero_point=3)
    c.check("MEAN", stored, c.feed([2, 1]), out=c.quantized("int8", 0.04, -2), keep_dims=True)


def quantized_reducers(c):
    for dtype, zero_point in (("int8", -5), ("uint8", 120), ("int16", 0)):
        x = c.data([3, 5, 4, 21], dtype, scale=0.1, zero_point=zero_point)
        for opcode, axes, keep in (
            ("SUM", [1], False),
            ("MEAN", [1, 2], True),
            ("MEAN", [0, 3], False),
        ):
            scale = 0.37 if opcode == "SUM" else 0.043
            c.check(opcode, x, axes, out=c.quantized(dtype, scale, zero_point // 2), keep_dims=keep)
        c.check("REDUCE_MAX", x, [2], keep_dims=False)
    x = c.data([30, 3, 2], "int8", scale=0.02, zero_point=4)
    c.check("REDUCE_PROD", x, [1], out=c.quantized("int8", 0.05, -3), keep_dims=False)


def searches(c):
    ties = c.feed(np.array([[1, np.nan, 3, 3, -np.inf], [2, 2, -1, np.nan, -1]], "float32"))
    c.check("ARG_MAX", c.feed([np.nan, -1.0, 2.0]), 0, out="int32", output_type=TensorType.INT32)
    c.check("ARG_MAX", ties, 1, out="int32", output_type=TensorType.INT32)
    c.check("ARG_MIN", ties, [-1], out="int64", output_type=TensorType.INT64)
    c.check("ARG_MAX", c.data([4, 9], "bool"), 0, out="int32", output_type=TensorType.INT32)
    x = c.data([3, 40, 300], "int32", 0, 20)
    for exclusive, reverse in ((False, False), (True, True)):
        c.check("CUMSUM", x, 1, exclusive=exclusive, reverse=reverse)
    c.check("TOPK_V2", x, 17, out=["int32", "int32"])
    c.check("TOPK_V2", c.data([2, 9]), c.feed(9), out=["float32", "int32"])
    c.check("UNIQUE", c.data([200], "int32", -20, 20), out=["int32", "int32"], idx_out_type=2)
    c.check("UNIQUE", c.feed([0.0, 1.5, -0.0, 2.0, 1.5]), out=["float32", "int64"], idx_out_type=4)
    c.check("WHERE", c.data([3, 4, 2], "bool"), out="int64")
    c.check("WHERE", c.feed([0.0, np.nan, -0.0, 2.0]), out="int64")


def scatters(c):
    for given in (c.constant, c.feed):
        entries = c.feed([[1, 2], [0, 0], [1, 2]])
        c.check("SPARSE_TO_DENSE", entries, given([2, 3]), c.data([3]), c.feed(0.5), out="float32")
        c.check("SCATTER_ND", entries, c.data([3, 4]), given([2, 3, 4]), out="float32")
        c.check("SEGMENT_SUM", c.data([5, 2]), given([0, 0, 1, 2, 2]))
        x, ids = c.data([2, 3, 4]), c.feed([[3, 0, -1], [0, 3, 1]])
        for name in ("SUM", "PROD", "MAX", "MIN"):
            c.check(f"UNSORTED_SEGMENT_{name}", x, ids, given(5))
    c.check("SCATTER_ND", c.feed([[2], [0], [2]]), c.feed([True, False, True]), [4], out="bool")
    stored = {"scale": 0.5, "zero_point": 3}
    values, default = c.data([2], "int8", **stored), c.constant(np.int8(3), **stored)
    c.check("SPARSE_TO_DENSE", c.feed([4, 1]), [6], values, default, out=c.like(values))
    ids, places = c.feed([2, 0, 3, 3]), c.feed([[0, 0], [0, 1], [2, 0], [2, 1]])
    for combiner in (CombinerType.SUM, CombinerType.MEAN, CombinerType.SQRTN):
        weights, table = c.data([4], low=0.5), c.random([4, 2, 3])
        c.check(
            "EMBEDDING_LOOKUP_SPARSE",
            ids,
            places,
            [4, 2],
            weights,
            table,
            out="float32",
            combiner=combiner,
        )


def suppression(c):
    corners = c.random([40, 2], low=0.01, high=1)
    boxes, scores = c.feed(np.hstack([corners, corners + 0.5])), c.data([40], low=0.01, high=1)
    c.check("NON_MAX_SUPPRESSION_V4", boxes, scores, 30, 0.4, 0.2, out=["int32", "int32"])
    outputs = ["int32", "float32", "int32"]
    c.check("NON_MAX_SUPPRESSION_V5", boxes, scores, c.feed(12), 0.8, 0.2, 0.5, out=outputs)
    anchors = np.hstack([corners, np.full([40, 2], 0.3, "float32")])
    encodings, predictions = c.data([1, 40, 4]), c.data([1, 40, 4], low=0.01, high=1)
    options = {
        "max_detections": 6,
        "num_classes": 3,
        "nms_score_threshold": 0.3,
        "nms_iou_threshold": 0.3,
    }
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    for extra in (
        {"max_classes_per_detection": 1},
        {"max_classes_per_detection": 2},
        {"max_classes_per_detection": 1, "use_regular_nms": True, "detections_per_class": 3},
    ):
        c.check(
            "TFLite_Detection_PostProcess",
            encodings,
            predictions,
            anchors,
            out=["float32"] * 4,
            custom=options | extra,
        )
