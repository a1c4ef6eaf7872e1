"""The detection losses: YOLO's, for a head with anchors, and the task-aligned one, for a head without.

The task-aligned assignment is TOOD's (Feng et al., 2021), and its class and distribution terms are those of
Li et al., 2020.
"""

import numpy as np
import tensorflow as tf

from official_ext.losses import Loss, LossInputs, iou_and_ciou, register
from official_ext.tasks.detection.assigners import IGNORED
from official_ext.tasks.detection.config import TaskAlignedLossConfig, YoloLossConfig

# Keeps a box that nothing overlaps yet from having no best slot.
_LEAST = 1e-4


def with_class_weights(values: tf.Tensor, inputs: LossInputs) -> tf.Tensor:
    """[batch, slots] values, each times the weight of the class that its slot is assigned to. Background weighs 1."""
    if inputs.class_weights is None:
        return values
    table = tf.constant([1, *inputs.class_weights], tf.float32)
    return values * tf.gather(table, tf.maximum(tf.cast(inputs.labels["slot_classes"], tf.int64) + 1, 0))


def sigmoid_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.softplus(logits) - targets * logits


@register("yolo", YoloLossConfig)
def yolo(config: YoloLossConfig, inputs: LossInputs) -> dict[str, Loss]:
    """CIoU for boxes, and cross-entropy for classes and for objectness, whose target is the IoU.

    The labels are those of `anchor_targets`. The further figures are only logged.
    """
    grid, labels, logits = inputs.grid, inputs.labels, inputs.logits
    classes = tf.cast(labels["slot_classes"], tf.int64)  # On a GPU, the host would compare int32.
    positive, counted = tf.cast(classes >= 0, tf.float32), tf.cast(classes != IGNORED, tf.float32)
    box_logits, object_logits, class_logits = tf.split(logits, [4, 1, logits.shape[2] - 5], axis=-1)
    object_logits = tf.squeeze(object_logits, -1)
    iou, ciou = iou_and_ciou(grid.decode(box_logits), tf.unstack(labels["slot_boxes"], 4, axis=1))
    iou = tf.stop_gradient(iou if inputs.quality is None else inputs.quality) * positive
    class_losses = sigmoid_cross_entropy(tf.one_hot(classes, class_logits.shape[2]), class_logits)
    parts = {
        "loss/box": ((1 - ciou) * positive, config.box_weight),
        "loss/objectness": (sigmoid_cross_entropy(iou, object_logits) * counted, config.objectness_weight),
        "loss/class": (tf.reduce_sum(class_losses, axis=-1) * positive, config.class_weight),
    }
    parts = {name: (with_class_weights(values, inputs), scale) for name, (values, scale) in parts.items()}
    # An image with no objects counts as one, so that a batch of such images still learns the background.
    weight = tf.maximum(tf.reduce_sum(positive, axis=1), 1)
    result = {name: Loss(tf.reduce_sum(values, axis=1), weight, scale) for name, (values, scale) in parts.items()}
    total = tf.add_n([values * scale for values, scale in parts.values()])
    figures = tf.stop_gradient(tf.stack([total, iou, tf.sigmoid(object_logits) * positive, positive]))
    for level, slots in grid.levels().items():
        share, overlap, objectness, count = tf.unstack(tf.reduce_sum(figures[:, :, slots], axis=2), 4)
        result[f"{level}/loss"] = Loss(share, weight, scale=0)
        result[f"{level}/iou"] = Loss(overlap, count, scale=0)
        result[f"{level}/objectness"] = Loss(objectness, count, scale=0)
    result["unassigned_boxes"] = Loss(labels["box_counts"][:, 0], labels["box_counts"][:, 1], scale=0)
    return result


def task_aligned_assignment(
    config: TaskAlignedLossConfig, scores: tf.Tensor, iou: tf.Tensor, box_slots: tf.Tensor, slot_rows: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """For each candidate: its alignment as a share of its box's best, or 0 if not picked; and the box's best IoU.

    `scores` (of the slot's own class) and `iou` are [batch, slots].
    It only gathers, and has no gradient, so it is repeatable on a GPU.
    """
    logs = config.score_power * tf.math.log(scores + _LEAST) + config.iou_power * tf.math.log(iou + _LEAST)
    is_listed, places = box_slots >= 0, tf.maximum(box_slots, 0)
    listed = tf.where(is_listed, tf.gather(logs, places, batch_dims=1), tf.float32.min)
    best = tf.math.top_k(listed, config.slots_per_box).values
    best_iou = tf.reduce_max(tf.where(is_listed, tf.gather(iou, places, batch_dims=1), 0.0), axis=2)
    by_box = tf.stack([best[..., 0], best[..., -1], best_iou], axis=2)
    first, last, best_iou = tf.unstack(tf.gather(by_box, slot_rows, batch_dims=1), 3, axis=2)
    return tf.exp(tf.minimum(logs, first) - first) * tf.cast(logs >= last, tf.float32), best_iou


def _distribution_losses(logits: tf.Tensor, places: tf.Tensor, bins: int) -> tf.Tensor:
    """[batch, slots]: the cross-entropy toward the two bins about each side's place, as a mean over the sides."""
    shares = tf.nn.relu(1 - tf.abs(tf.reshape(places, [-1, 1]) - np.arange(bins, dtype=np.float32)))
    terms = shares * tf.nn.log_softmax(tf.reshape(logits, [-1, bins]))
    return tf.reduce_sum(tf.reshape(terms, [-1, places.shape[1], 4 * bins]), axis=2) / -4


@register("task_aligned", TaskAlignedLossConfig)
def task_aligned(config: TaskAlignedLossConfig, inputs: LossInputs) -> dict[str, Loss]:
    """The three terms, and figures that are only logged. The labels are those of `anchor_free_targets`."""
    grid, labels = inputs.grid, inputs.labels
    # On a GPU, the host would compare int32.
    classes, box_slots, slot_rows = (
        tf.cast(labels[name], tf.int64) for name in ("slot_classes", "box_slots", "slot_rows")
    )
    box_logits, class_logits = tf.split(inputs.logits, [4 * grid.bins, len(inputs.classes)], axis=-1)
    truth = tf.unstack(labels["slot_boxes"], 4, axis=1)
    iou, ciou = iou_and_ciou(grid.decode(box_logits), truth)
    iou = tf.nn.relu(tf.stop_gradient(iou if inputs.quality is None else inputs.quality))
    scores, own_class = tf.sigmoid(class_logits), tf.one_hot(classes, len(inputs.classes))
    own_scores = tf.stop_gradient(tf.reduce_sum(scores * own_class, axis=-1))
    alignment, best_iou = task_aligned_assignment(config, own_scores, iou, box_slots, slot_rows)
    alignment *= tf.cast(classes >= 0, tf.float32)
    wanted = own_class * (alignment * best_iou)[..., None]
    class_losses = (tf.nn.softplus(class_logits) - wanted * class_logits) * tf.square(scores - wanted)
    counted = tf.cast(classes != IGNORED, tf.float32)
    distribution = _distribution_losses(box_logits, grid.encode(truth), grid.bins)
    parts = {
        "loss/box": ((1 - ciou) * alignment, config.box_weight),
        "loss/distribution": (distribution * alignment, config.distribution_weight),
        "loss/class": (tf.reduce_sum(class_losses, axis=-1) * counted, config.class_weight),
    }
    parts = {name: (with_class_weights(values, inputs), scale) for name, (values, scale) in parts.items()}
    # From the labels alone, so that accumulation needs no further pass. An image with no objects counts as one slot.
    candidates = tf.reduce_sum(tf.cast(box_slots >= 0, tf.float32), axis=2)
    weight = tf.maximum(tf.reduce_sum(tf.minimum(candidates, float(config.slots_per_box)), axis=1), 1)
    result = {name: Loss(tf.reduce_sum(values, axis=1), weight, scale) for name, (values, scale) in parts.items()}
    figures = tf.stack([iou * alignment, alignment])
    for level, slots in grid.levels().items():
        overlap, share = tf.unstack(tf.reduce_sum(figures[:, :, slots], axis=2), 2)
        result[f"{level}/iou"] = Loss(overlap, share, scale=0)
    result["unassigned_boxes"] = Loss(labels["box_counts"][:, 0], labels["box_counts"][:, 1], scale=0)
    return result
