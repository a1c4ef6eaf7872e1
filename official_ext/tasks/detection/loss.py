"""YOLO's loss: CIoU for boxes, and cross-entropy for classes and for objectness, whose target is the IoU."""

import tensorflow as tf

from official_ext.losses import Loss, LossInputs, iou_and_ciou, register
from official_ext.tasks.detection import assign
from official_ext.tasks.detection.config import YoloLossConfig
from official_ext.tasks.detection.grid import LEVELS


def _cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.softplus(logits) - targets * logits


@register("yolo", YoloLossConfig)
def yolo(config: YoloLossConfig, inputs: LossInputs) -> dict[str, Loss]:
    """The three terms, and figures that are only logged. The labels are those of `assign.targets`."""
    grid, labels, logits = inputs.grid, inputs.labels, inputs.logits
    classes = tf.cast(labels["slot_classes"], tf.int64)  # On a GPU, the host would compare int32.
    positive, counted = tf.cast(classes >= 0, tf.float32), tf.cast(classes != assign.IGNORED, tf.float32)
    box_logits, object_logits, class_logits = tf.split(logits, [4, 1, logits.shape[2] - 5], axis=-1)
    object_logits = tf.squeeze(object_logits, -1)
    iou, ciou = iou_and_ciou(grid.decode(box_logits), tf.unstack(labels["slot_boxes"], 4, axis=1))
    iou = tf.stop_gradient(iou) * positive
    class_losses = _cross_entropy(tf.one_hot(classes, class_logits.shape[2]), class_logits)
    parts = {
        "loss/box": ((1 - ciou) * positive, config.box_weight),
        "loss/objectness": (_cross_entropy(iou, object_logits) * counted, config.objectness_weight),
        "loss/class": (tf.reduce_sum(class_losses, axis=-1) * positive, config.class_weight),
    }
    # An image with no objects counts as one, so that a batch of such images still learns the background.
    weight = tf.maximum(tf.reduce_sum(positive, axis=1), 1)
    result = {name: Loss(tf.reduce_sum(values, axis=1), weight, scale) for name, (values, scale) in parts.items()}
    total = tf.add_n([values * scale for values, scale in parts.values()])
    figures = tf.stop_gradient(tf.stack([total, iou, tf.sigmoid(object_logits) * positive, positive]))
    for level, start, end in zip(LEVELS, grid.starts[:-1].tolist(), grid.starts[1:].tolist(), strict=True):
        share, overlap, objectness, count = tf.unstack(tf.reduce_sum(figures[:, :, start:end], axis=2), 4)
        result[f"level{level}/loss"] = Loss(share, weight, scale=0)
        result[f"level{level}/iou"] = Loss(overlap, count, scale=0)
        result[f"level{level}/objectness"] = Loss(objectness, count, scale=0)
    result["unassigned_boxes"] = Loss(labels["box_counts"][:, 0], labels["box_counts"][:, 1], scale=0)
    return result
