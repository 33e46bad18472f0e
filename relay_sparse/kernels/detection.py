"""Non-maximum suppression. A box is (y, x, y, x): two opposite corners."""

import math
from collections.abc import Callable

from tvm import te, tirx

from .builder import Array, Kernel, extern
from .scalars import Expr, as_index

_DROPPED = tirx.const(-math.inf, "float32")


def _overlap(k: Kernel, boxes: Array, a: Expr, b: Expr) -> Expr:
    """Intersection over union; 0 if either box has no area."""
    shared, areas = tirx.const(1.0), [tirx.const(1.0)] * 2
    for axis in (0, 1):
        ends = [(boxes[box * 4 + axis], boxes[box * 4 + axis + 2]) for box in (a, b)]
        lows, highs = (k.hold([pick(*pair) for pair in ends]) for pick in (tirx.min, tirx.max))
        shared *= tirx.max(tirx.min(*highs) - tirx.max(*lows), 0.0)
        areas = [area * (high - low) for area, low, high in zip(areas, lows, highs, strict=True)]
    shared, first, second = k.hold([shared, *areas])
    ratio = tirx.Select(tirx.all(first > 0, second > 0), shared / (first + second - shared), 0.0)
    return k.hold([ratio])[0]


def _select_greedily(
    k: Kernel,
    boxes: Array,
    score: Callable[[Expr], Expr],
    limit: Expr,
    rescore: Callable[[Expr, Expr], Expr],
    emit: Callable[[Expr, Expr, Expr], None],
) -> Expr:
    """Calls `emit(rank, box, score)` for the best box left, then rescores the rest by overlap.

    A box whose score is _DROPPED is out. Returns how many were chosen.
    """
    scores, chosen = k.scratch([boxes.size // 4], "float32", "scores"), k.cell(0)
    with k.loop(scores.size) as box:
        scores[box] = score(box)
    best = k.cell(0)
    with k.repeat_while(tirx.all(best.value >= 0, chosen.value < limit)):
        best.value, top = -1, k.cell(_DROPPED)
        with k.loop(scores.size) as box, k.when(scores[box] > top.value):
            best.value, top.value = as_index(box), scores[box]
        with k.when(best.value >= 0):
            emit(chosen.value, best.value, top.value)
            chosen.value += 1
            scores[best.value] = _DROPPED
            with k.loop(scores.size) as box, k.when(scores[box] > _DROPPED):
                scores[box] = rescore(scores[box], _overlap(k, boxes, best.value, box))
    return chosen.value


def _clear(k: Kernel, *arrays: Array) -> None:
    for array in arrays:
        with k.loop(array.size) as i:
            array[i] = 0


def suppress(
    boxes: te.Tensor, scores: te.Tensor, settings: te.Tensor, limit: Expr
) -> list[te.Tensor]:
    """The chosen boxes' positions and scores, padded with zeros to `limit`, and their count.

    `settings` holds the overlap threshold, the score threshold, and soft suppression's sigma.
    """

    def body(k: Kernel, boxes: Array, scores: Array, settings: Array, *outputs: Array) -> None:
        positions, kept, count = outputs
        most_overlap, least_score, sigma = k.hold([settings[i] for i in range(3)])

        def if_enough(score: Expr) -> Expr:
            return tirx.Select(score > least_score, score, _DROPPED)

        def rescore(score: Expr, overlap: Expr) -> Expr:
            decay = tirx.Select(sigma > 0, tirx.exp(-0.5 / sigma * overlap * overlap), 1.0)
            return tirx.Select(overlap >= most_overlap, _DROPPED, if_enough(score * decay))

        def emit(rank: Expr, box: Expr, score: Expr) -> None:
            positions[rank], kept[rank] = box.astype("int32"), score

        _clear(k, positions, kept)
        found = _select_greedily(
            k, boxes, lambda box: if_enough(scores[box]), kept.size, rescore, emit
        )
        count[0] = found.astype("int32")

    outputs = [([limit], "int32"), ([limit], "float32"), ([], "int32")]
    return extern("suppress", [boxes, scores, settings], outputs, body)


def best_detections(
    boxes: te.Tensor,
    scores: te.Tensor,
    limit: int,
    limit_per_class: int,
    least_score: float,
    most_overlap: float,
) -> list[te.Tensor]:
    """Suppresses within each column of `scores` [boxes, classes], and merges the survivors.

    Gives the box and the class of the `limit` best, padded with zeros, and their count.
    """

    def body(
        k: Kernel, boxes: Array, scores: Array, which: Array, classes: Array, count: Array
    ) -> None:
        _clear(k, which, classes, count)
        with k.loop(scores.shape[1]) as column:

            def score(box: Expr) -> Expr:
                return tirx.Select(
                    scores[box, column] >= least_score, scores[box, column], _DROPPED
                )

            def rescore(score: Expr, overlap: Expr) -> Expr:
                return tirx.Select(overlap > most_overlap, _DROPPED, score)

            def insert(_rank: Expr, box: Expr, score: Expr) -> None:
                place = k.cell(count[0])
                above = place.value - 1
                outranks = scores[which[above], classes[above]] < score
                with k.repeat_while(tirx.if_then_else(place.value > 0, outranks, False)):
                    with k.when(place.value < limit):
                        which[place.value], classes[place.value] = which[above], classes[above]
                    place.value = above
                with k.when(place.value < limit):
                    which[place.value], classes[place.value] = box, as_index(column)
                    count[0] = tirx.min(count[0] + 1, limit)

            _select_greedily(k, boxes, score, limit_per_class, rescore, insert)

    outputs = [([limit], "int64"), ([limit], "int64"), ([1], "int64")]
    return extern("best_detections", [boxes, scores], outputs, body)
