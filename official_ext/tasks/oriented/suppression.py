"""Non-maximum suppression by the IoU of oriented boxes, with only the ops that ONNX and TFLite have too."""

import functools
from typing import Any

import tensorflow as tf

from official_ext.tasks.boxes import suppression
from official_ext.tasks.boxes.suppression import Candidates, SuppressionConfig
from official_ext.tasks.oriented import branch

_TINY = 1e-12


def _between(values: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(values, -limit), limit)


def _share(part: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.nn.relu(part), whole) / (whole + _TINY)


def outlines(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For rows of `branch.rectangles`: their corners' y and x, each [5, n] with the first repeated, and their areas."""
    ys, xs = (tf.transpose(tf.concat([each, each[:, :1]], axis=1)) for each in branch.corners(boxes))
    return ys, xs, 4 * boxes[:, 2] * boxes[:, 3]


def iou(boxes: tf.Tensor, others: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> tf.Tensor:
    """[n, m], exactly, of rows of `branch.rectangles` with `outlines`.

    Seen from a box, another's outline is pressed into it. What that encloses is their intersection, and by Green's
    theorem its area is a sum over four edges. So no corners need be found and sorted.
    """
    y, x, width, height, cos, sin = (each[:, :, None] for each in tf.split(boxes, 6, axis=1))
    down, across = others[0][None] - y, others[1][None] - x
    ys, xs = down * cos - across * sin, across * cos + down * sin
    rise, run, inside = ys[:, 1:] - ys[:, :4], xs[:, 1:] - xs[:, :4], _between(xs, width)
    # The heights at which each edge enters and leaves the strip between the box's left and right sides.
    ends = [ys[:, :4] + rise * _share(tf.abs(each - xs[:, :4]), tf.abs(run)) for each in (inside[:, :4], inside[:, 1:])]
    low, high = tf.minimum(*ends), tf.maximum(*ends)
    under, over = _share(-height - low, high - low), _share(high - height, high - low)
    mean = height * (over - under) + (1 - over - under) * (_between(low, height) + _between(high, height)) / 2
    shared = tf.abs(tf.reduce_sum(mean * (inside[:, 1:] - inside[:, :4]), axis=1))
    return shared / (4 * width[:, 0] * height[:, 0] + others[2][None] - shared + _TINY)


def _greedy(
    boxes: tf.Tensor, values: tf.Tensor, scores: tf.Tensor, classes: tf.Tensor, config: SuppressionConfig
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """How many candidates are kept, their indices, and their `values` after voting. Both arrays end in zeros.

    Each turn keeps the best that is left and compares it with all, so the memory follows the candidates alone.
    """
    rows, others, places = config.max_detections, outlines(boxes), tf.range(scores.shape[0])
    weights = tf.square(scores)

    def goes_on(count: tf.Tensor, left: tf.Tensor, *_: Any) -> tf.Tensor:
        return (count < rows) & (tf.reduce_max(left) > config.min_score)

    def keep_best(count: tf.Tensor, left: tf.Tensor, chosen: tf.Tensor, voted: tf.Tensor) -> tuple[tf.Tensor, ...]:
        best = tf.argmax(left[None], axis=1, output_type=tf.int32)
        alike = tf.cast(tf.equal(classes, tf.gather(classes, best)), tf.float32)
        overlaps, own = iou(tf.gather(boxes, best), others) * alike, tf.gather(values, best)
        if config.vote_threshold is not None:
            own = suppression.weighted_mean(own, values, overlaps, weights, config.vote_threshold)
        stays = (overlaps[0] <= config.iou_threshold) & tf.not_equal(places, best)
        is_row = tf.cast(tf.equal(tf.range(rows), count), tf.int32)
        voted += tf.cast(is_row, tf.float32)[:, None] * own
        return count + 1, left * tf.cast(stays, tf.float32), chosen + is_row * best, voted

    start = (tf.constant(0), scores, tf.zeros([rows], tf.int32), tf.zeros([rows, values.shape[1]]))
    count, _, chosen, voted = tf.while_loop(goes_on, keep_best, start)
    return count, chosen, voted


def _suppress(
    boxes: tf.Tensor, scores: tf.Tensor, codes: tf.Tensor, config: SuppressionConfig, name: str
) -> dict[str, tf.Tensor]:
    candidates = Candidates.of(scores, config)
    codes = tf.gather(codes, candidates.slots)
    # The mean of two codes is the box between them, on whichever side of the wrap-around each lies.
    values = tf.concat([tf.gather(boxes, candidates.slots), codes], axis=1)
    count, chosen, voted = _greedy(branch.rectangles(codes), values, candidates.scores, candidates.classes, config)
    kept = branch.rectangles(voted[:, 4:])
    rows = {"detection_boxes": tf.minimum(voted[:, :4], 1.0), name: kept}
    return suppression.detections(
        candidates, chosen, count, rows, lambda some: iou(tf.gather(kept, some), outlines(kept)), config
    )


def suppress(
    boxes: tf.Tensor, scores: tf.Tensor, codes: tf.Tensor, config: SuppressionConfig, name: str
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """As `suppress_with_indices`, by the boxes of `branch.codes`. The output `name` has their `branch.rectangles`."""
    further = {name: tf.TensorSpec([config.max_detections, 6], tf.float32)}
    return suppression.by_image(functools.partial(_suppress, name=name), (boxes, scores, codes), config, further)
