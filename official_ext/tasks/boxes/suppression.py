"""From scored boxes to detections, with only the ops that ONNX and TFLite have too."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official_ext.config import Config, setting
from official_ext.kinds.boxes import tile_merging

MOST_ROWS = 10_000

_TINY = 1e-20
_VOTE_RAMP = 0.1
_MOST_PAIRS_AT_ONCE = 1 << 20
SLOTS = "slots"


@dataclasses.dataclass
class SuppressionConfig(Config):
    """Non-maximum suppression, in scoring and in exports."""

    min_score: float = setting(0.001, "Detections that score less are left out.", minimum=0, maximum=1)
    iou_threshold: float = setting(0.5, "Of two boxes that overlap more, the weaker goes.", minimum=0, maximum=1)
    vote_threshold: float | None = setting(
        0.55, "A kept box becomes the weighted mean of those that overlap it more; null is off.", minimum=0, maximum=1
    )
    candidates: int = setting(3000, "The best pairs of box and class that enter suppression.", minimum=1)
    max_detections: int = setting(100, "Rows in each image's outputs.", minimum=1, maximum=MOST_ROWS)
    across_classes: bool = setting(
        False, "A box that lies on a stronger one of another class keeps a twentieth of its score."
    )
    overlapping_classes: list[list[int]] = setting([], "Pairs of class indices that `across_classes` leaves alone.")

    def _set(self, name: str, value: Any) -> None:
        if name == "overlapping_classes":  # Model Garden's setter takes no list of lists.
            self.__dict__[name] = value
        else:
            super()._set(name, value)


def _shared_length(some: list[tf.Tensor], others: list[tf.Tensor], axis: int) -> tf.Tensor:
    return tf.nn.relu(tf.minimum(some[axis + 2], others[axis + 2]) - tf.maximum(some[axis], others[axis]))


def _iou(boxes: tf.Tensor, other_boxes: tf.Tensor) -> tf.Tensor:
    some, others = tf.split(boxes, 4, axis=1), tf.split(tf.transpose(other_boxes), 4, axis=0)
    shared = _shared_length(some, others, 0) * _shared_length(some, others, 1)
    areas = [(bottom - top) * (right - left) for top, left, bottom, right in (some, others)]
    return shared / (areas[0] + areas[1] - shared + _TINY)


def weighted_mean(own: tf.Tensor, values: tf.Tensor, ious: tf.Tensor, weights: tf.Tensor, least: float) -> tf.Tensor:
    """Box voting (Gidaris and Komodakis, 2015): each row of `own` as the mean of the `values` that overlap it.

    A vote grows from nothing at the `least` IoU, so that a rounding error cannot make a box jump.
    """
    votes = tf.minimum(tf.nn.relu(ious - least), _VOTE_RAMP) * weights[None]
    return (tf.matmul(votes, values) + _TINY * own) / (tf.reduce_sum(votes, axis=1, keepdims=True) + _TINY)


def _in_blocks(compare: Callable[[tf.Tensor], tf.Tensor], shape: Sequence[int], others: int, count: Any) -> tf.Tensor:
    """An array of `shape`, [rows, values]. `compare` gives some of its rows, from their indices and so many `others`.

    Only the first `count` rows need be right. So the time follows what was found, and the memory is bounded.
    """
    rows, size = shape[0], max(_MOST_PAIRS_AT_ONCE // others, 1)
    if rows <= size:
        return compare(tf.range(rows))
    blocks = -(-rows // size)

    def add_block(block: tf.Tensor, done: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        own = compare(tf.minimum(block * size + tf.range(size), rows - 1))
        return block + 1, done + tf.cast(tf.equal(tf.range(blocks), block), tf.float32)[:, None, None] * own

    start = (tf.constant(0), tf.zeros([blocks, size, shape[1]]))
    _, done = tf.while_loop(lambda block, _: block * size < count, add_block, start, parallel_iterations=1)
    return tf.reshape(done, [blocks * size, shape[1]])[:rows]


class Candidates(NamedTuple):
    """One image's best pairs of a slot and a class, in order of score."""

    slots: tf.Tensor
    classes: tf.Tensor
    scores: tf.Tensor
    num_classes: int

    @classmethod
    def of(cls, scores: tf.Tensor, config: SuppressionConfig) -> "Candidates":
        """From [slots, classes] scores."""
        count, num_classes = scores.shape
        scores, pairs = tf.math.top_k(tf.reshape(scores, [-1]), min(config.candidates, count * num_classes))
        slots = pairs // num_classes
        return cls(slots, pairs - slots * num_classes, scores, num_classes)


def _padded(rows: Mapping[str, tf.Tensor], is_real: tf.Tensor) -> dict[str, tf.Tensor]:
    real = tf.cast(is_real, tf.int32)
    kept = {name: own * tf.cast(real[:, None] if own.shape.rank > 1 else real, own.dtype) for name, own in rows.items()}
    return {**kept, "num_detections": tf.reduce_sum(real)}


def _across_classes(
    found: dict[str, tf.Tensor], ious: Callable[[tf.Tensor], tf.Tensor], num_classes: int, config: SuppressionConfig
) -> dict[str, tf.Tensor]:
    """As `tile_merging.RIVALS_SHARE` describes. `found` is in order of score, and stays so."""
    scores, classes, rows = found["detection_scores"], found["detection_classes"], config.max_detections

    def are_beaten(some: tf.Tensor) -> tf.Tensor:
        own = tf.gather(classes, some)[:, None]
        are_rivals = tf.not_equal(own, classes[None])
        if config.overlapping_classes:
            table = np.ones((num_classes, num_classes), np.float32)
            for one, other in (pair for pair in config.overlapping_classes if max(pair) < num_classes):
                table[one, other] = table[other, one] = 0
            are_rivals &= tf.gather(table.ravel(), own * num_classes + classes[None]) > 0
        beaten_by = are_rivals & (tf.range(rows)[None] < some[:, None]) & (ious(some) > tile_merging.RIVALS_IOU)
        return tf.reduce_max(tf.cast(beaten_by, tf.float32), axis=1, keepdims=True)

    is_beaten = _in_blocks(are_beaten, (rows, 1), rows, found["num_detections"])[:, 0]
    scores, order = tf.math.top_k(scores * (1 - (1 - tile_merging.RIVALS_SHARE) * is_beaten), rows)
    moved = {name: tf.gather(own, order) for name, own in found.items() if own.shape.rank}
    return _padded(moved | {"detection_scores": scores}, scores > config.min_score)


def detections(
    candidates: Candidates,
    chosen: tf.Tensor,
    count: tf.Tensor,
    voted: Mapping[str, tf.Tensor],
    ious: Callable[[tf.Tensor], tf.Tensor],
    config: SuppressionConfig,
) -> dict[str, tf.Tensor]:
    """One image's outputs, with zeros after the first `count` rows.

    Args:
        chosen: [rows], the index of each among the candidates.
        voted: [rows, values] by name, such as the boxes.
        ious: From the indices of some rows, to their IoU with every row.
    """
    own = {"detection_scores": candidates.scores, "detection_classes": candidates.classes, SLOTS: candidates.slots}
    rows = {**voted, **{name: tf.gather(values, chosen) for name, values in own.items()}}
    found = _padded(rows, tf.range(config.max_detections) < count)
    return _across_classes(found, ious, candidates.num_classes, config) if config.across_classes else found


def _suppress(boxes: tf.Tensor, scores: tf.Tensor, config: SuppressionConfig) -> dict[str, tf.Tensor]:
    """One image's detections, from [slots, 4] boxes within 0 to 1 and [slots, classes] scores."""
    candidates, rows, threshold = Candidates.of(scores, config), config.max_detections, config.vote_threshold
    boxes, classes, scores = tf.gather(boxes, candidates.slots), candidates.classes, candidates.scores
    # Each class is moved to a place of its own, so that one pass suppresses within classes only.
    apart = boxes + 2 * tf.cast(classes, tf.float32)[:, None]
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=apart,
        scores=scores,
        max_output_size=rows,
        iou_threshold=config.iou_threshold,
        score_threshold=config.min_score,
        pad_to_max_output_size=True,
    )
    chosen = tf.reshape(chosen, [rows]) * tf.cast(tf.range(rows) < count, tf.int32)

    def voted(some: tf.Tensor) -> tf.Tensor:
        picked = tf.gather(chosen, some)
        own, alike = tf.gather(boxes, picked), tf.equal(tf.gather(classes, picked)[:, None], classes[None])
        overlaps = _iou(own, boxes) * tf.cast(alike, tf.float32)
        return tf.minimum(weighted_mean(own, boxes, overlaps, tf.square(scores), threshold or 0.0), 1.0)

    kept = tf.gather(boxes, chosen) if threshold is None else _in_blocks(voted, (rows, 4), scores.shape[0], count)
    return detections(
        candidates, chosen, count, {"detection_boxes": kept}, lambda some: _iou(tf.gather(kept, some), kept), config
    )


def by_image(
    suppress_one: Callable[..., dict[str, tf.Tensor]],
    batch: Sequence[tf.Tensor],
    config: SuppressionConfig,
    further: Mapping[str, tf.TensorSpec],
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Calls `suppress_one` with each image's tensors and the config. It gives the usual outputs and the `further`."""
    if batch[0].shape[0] == 1:  # As for TFLite, which is spared the loop.
        found = {name: value[None] for name, value in suppress_one(*(each[0] for each in batch), config).items()}
        return found, found.pop(SLOTS)
    rows = config.max_detections
    signature = {
        "detection_boxes": tf.TensorSpec([rows, 4], tf.float32),
        "detection_scores": tf.TensorSpec([rows], tf.float32),
        "detection_classes": tf.TensorSpec([rows], tf.int32),
        SLOTS: tf.TensorSpec([rows], tf.int32),
        "num_detections": tf.TensorSpec([], tf.int32),
        **further,
    }
    found = tf.map_fn(lambda one: suppress_one(*one, config), tuple(batch), fn_output_signature=signature)
    return found, found.pop(SLOTS)


def suppress_with_indices(
    boxes: tf.Tensor, scores: tf.Tensor, config: SuppressionConfig
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Each image's best detections in order of score, then rows of zeros; and [batch, rows], the slot of each.

    Args:
        boxes: [batch, slots, 4]: top, left, bottom and right, as fractions of the image.
        scores: [batch, slots, classes]. The numbers of slots and classes must be static.
    """
    return by_image(_suppress, (boxes, scores), config, {})


def suppress(boxes: tf.Tensor, scores: tf.Tensor, config: SuppressionConfig) -> dict[str, tf.Tensor]:
    """The detections of `suppress_with_indices`, for objects that have no further field."""
    return suppress_with_indices(boxes, scores, config)[0]
