"""From the head's logits to detections, with only the ops that ONNX and TFLite have too."""

import tensorflow as tf

from official_ext.tasks.detection import letterbox
from official_ext.tasks.detection.config import SuppressionConfig
from official_ext.tasks.detection.grid import Grid


def _suppress(boxes: tf.Tensor, scores: tf.Tensor, config: SuppressionConfig) -> dict[str, tf.Tensor]:
    """One image's detections, from [slots, 4] boxes within 0 to 1 and [slots, classes] scores."""
    slots, num_classes = scores.shape
    scores, pairs = tf.math.top_k(tf.reshape(scores, [-1]), min(config.candidates, slots * num_classes))
    slot = pairs // num_classes
    boxes, classes = tf.gather(boxes, slot), pairs - slot * num_classes
    # Each class is moved to a place of its own, so that one pass suppresses within classes only.
    apart = boxes + 2 * tf.cast(classes, tf.float32)[:, None]
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=apart,
        scores=scores,
        max_output_size=config.max_detections,
        iou_threshold=config.iou_threshold,
        score_threshold=config.min_score,
        pad_to_max_output_size=True,
    )
    real = tf.cast(tf.range(config.max_detections) < count, tf.int32)
    chosen = tf.reshape(chosen, [config.max_detections]) * real
    return {
        "detection_boxes": tf.gather(boxes, chosen) * tf.cast(real, tf.float32)[:, None],
        "detection_scores": tf.gather(scores, chosen) * tf.cast(real, tf.float32),
        "detection_classes": tf.gather(classes, chosen) * real,
        "num_detections": tf.reduce_sum(real),
    }


def detections(grid: Grid, logits: tf.Tensor, image_size: tf.Tensor, config: SuppressionConfig) -> dict[str, tf.Tensor]:
    """Each image's best detections in order of score, then rows of zeros. Boxes are fractions of the raw image."""
    # A retraced function may have forgotten the number of slots.
    logits = tf.reshape(logits, [-1, int(grid.starts[-1]), logits.shape[2]])
    y, x, height, width = grid.decode(logits[..., :4])
    corners = tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], axis=-1)
    boxes = letterbox.boxes_out(corners, image_size, grid.size)
    # A box that lies wholly in the margin has no area left.
    areas = (boxes[..., 2:3] - boxes[..., 0:1]) * (boxes[..., 3:4] - boxes[..., 1:2])
    scores = tf.sigmoid(logits[..., 4:5]) * tf.cast(areas > 0, tf.float32) * tf.sigmoid(logits[..., 5:])
    rows = config.max_detections
    signature = {
        "detection_boxes": tf.TensorSpec([rows, 4], tf.float32),
        "detection_scores": tf.TensorSpec([rows], tf.float32),
        "detection_classes": tf.TensorSpec([rows], tf.int32),
        "num_detections": tf.TensorSpec([], tf.int32),
    }
    return tf.map_fn(lambda image: _suppress(*image, config), (boxes, scores), fn_output_signature=signature)
