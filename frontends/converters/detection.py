"""Object detection: box decoding and non-maximum suppression."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from relay_sparse.kernels import detection, scans
from relay_sparse.kernels.scalars import Expr

from .. import arrays, quantization
from ..graph import Value
from ..node import Input, Node
from ..symbolic import all_of, is_static, minimum, require, select, support
from ..table import register_operator

_DEFAULT_DETECTIONS_PER_CLASS = 100


@register_operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    node: Node,
    boxes: Input,
    scores: Input,
    max_output_size: Input,
    iou_threshold: Input,
    score_threshold: Input,
    sigma: Input | None = None,
) -> list[Value]:
    graph = node.graph
    for operand in (boxes, scores, iou_threshold, score_threshold):
        operand.expect("float32")
    scores.expect_rank(1)
    (limit,) = graph.settle([max_output_size.integer()])
    numbers = (
        iou_threshold.value,
        score_threshold.value,
        sigma.value if sigma else np.zeros(1, "float32"),
    )
    positions, kept, count = graph.kernels(
        lambda b, s, settings: detection.suppress(b, s, settings, limit),
        graph.with_shape(boxes.expr, [*scores.shape, 4]),
        scores.expr,
        arrays.concatenate(graph, [arrays.reshape(graph, x, [1]) for x in numbers], 0, "float32"),
    )
    return [positions, kept, count] if sigma else [positions, count]


@register_operator("TFLite_Detection_PostProcess")
def detection_postprocess(
    node: Node, encodings: Input, predictions: Input, anchors: Input
) -> list[Value]:
    graph, options = node.graph, node.custom_options
    support(is_static(*encodings.shape, *predictions.shape), "open dimensions here")
    batch, count, columns = predictions.shape
    classes, limit, per_box = (
        int(options.get(name, 0))
        for name in ("num_classes", "max_detections", "max_classes_per_detection")
    )
    require(batch == 1 and count > 0, "it takes the boxes of one image")
    require(
        columns - classes in (0, 1) and classes > 0,
        f"{columns} scores do not fit {classes} classes",
    )
    require(
        min(limit, per_box) > 0, "max_detections and max_classes_per_detection must be positive"
    )
    shape = graph.settle([1, limit * per_box])
    boxes = graph.expr(_decode(node, encodings, anchors, count))
    scores = arrays.reshape(graph, quantization.as_real(graph, predictions), [count, columns])
    scores = graph.expr(arrays.crop(graph, scores, [0, columns - classes], [count, classes]))
    thresholds = [float(options.get(f"nms_{name}_threshold", 0)) for name in ("score", "iou")]

    def best(table: Value, per_class: int) -> list[Value]:
        return graph.kernels(
            lambda b, s: detection.best_detections(b, s, limit, per_class, *thresholds),
            boxes,
            table,
        )

    if options.get("use_regular_nms"):
        per_class = int(options.get("detections_per_class", _DEFAULT_DETECTIONS_PER_CLASS))
        which, labels, found = best(scores, min(per_class, limit))
        slots = ranked = 1
    else:
        # Boxes compete on their best class alone, and each survivor reports its top classes.
        slots, ranked = per_box, min(per_box, classes)
        top, labels = graph.kernels(lambda x: scans.top_k(x, [count, ranked], "int64"), scores)
        which, _, found = best(arrays.crop(graph, top, [0, 0], [count, 1]), limit)

    def output(field: str) -> Value:
        def element(index: list[Expr], *tensors: te.Tensor) -> Expr:
            boxes, scores, which, labels, found = tensors
            rank, slot = minimum(index[1] // slots, limit - 1), index[1] % slots
            box = which(rank)
            label = (
                labels(rank) if len(labels.shape) == 1 else labels(box, minimum(slot, ranked - 1))
            )
            if field == "boxes":
                value = boxes(box, index[2])
            else:
                value = label.astype("float32") if field == "classes" else scores(box, label)
            return tirx.Select(all_of(index[1] // slots < found(0), slot < ranked), value, 0.0)

        extents = [*shape, 4] if field == "boxes" else shape
        return graph.generate(extents, element, boxes, scores, which, labels, found)

    return [*map(output, ("boxes", "classes", "scores")), arrays.cast(graph, found, "float32")]


def _decode(node: Node, encodings: Input, anchors: Input, count: int) -> Value:
    """Corners, from offsets (y, x, log height, log width) against anchors (y, x, height, width)."""
    graph = node.graph
    encodings.expect("float32", "uint8", "int8")
    require(
        encodings.rank == 3 and encodings.shape[:2] == [1, count] and encodings.shape[2] >= 4,
        f"the box encodings have shape {encodings.shape}",
    )
    scales = np.array([node.custom_options.get(f"{name}_scale", 0) for name in "yxhw"], "float32")

    def element(
        index: list[Expr], offsets: te.Tensor, priors: te.Tensor, scales: te.Tensor
    ) -> Expr:
        box, axis = index[0], index[1] % 2
        shift, growth = (offsets(0, box, i) / scales(i) for i in (axis, axis + 2))
        size = priors(box, axis + 2)
        half = tirx.exp(growth) * size * 0.5
        return (
            shift * size + priors(box, axis) + half * select(index[1] < 2, -1, 1).astype("float32")
        )

    priors = graph.with_shape(quantization.as_real(graph, anchors), [count, 4])
    return graph.generate(
        [count, 4], element, quantization.as_real(graph, encodings), priors, scales
    )
