"""From a YOLO head's logits to scored boxes."""

import tensorflow as tf

from official_ext.tasks.boxes import letterbox
from official_ext.tasks.detection.grid import Grid


def scored_boxes(grid: Grid, logits: tf.Tensor, image_size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """[batch, slots, 4] boxes as fractions of the raw image, and [batch, slots, classes] scores."""
    # A retraced function may have forgotten the number of slots.
    logits = tf.reshape(logits, [logits.shape[0] or -1, int(grid.starts[-1]), logits.shape[2]])
    y, x, height, width = grid.decode(logits[..., :4])
    corners = tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], axis=-1)
    boxes = letterbox.boxes_out(corners, image_size, grid.size)
    # A box that lies wholly in the margin has no area left.
    areas = (boxes[..., 2:3] - boxes[..., 0:1]) * (boxes[..., 3:4] - boxes[..., 1:2])
    return boxes, tf.sigmoid(logits[..., 4:5]) * tf.cast(areas > 0, tf.float32) * tf.sigmoid(logits[..., 5:])
