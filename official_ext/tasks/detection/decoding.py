"""From a YOLO head's logits to scored boxes."""

from collections.abc import Sequence

import tensorflow as tf

from official_ext.tasks.boxes import letterbox
from official_ext.tasks.detection.grid import Grid


def with_slots(grid: Grid, logits: tf.Tensor) -> tf.Tensor:
    """A retraced function may have forgotten the number of slots."""
    return tf.reshape(logits, [logits.shape[0] or -1, int(grid.starts[-1]), logits.shape[2]])


def corners(y: tf.Tensor, x: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], axis=-1)


def in_image(
    boxes: tf.Tensor, scores: tf.Tensor, image_size: tf.Tensor, size: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Boxes in the pixels of an input of `size` as fractions of the raw image, and their scores."""
    boxes = letterbox.boxes_out(boxes, image_size, size)
    # A box that lies wholly in the margin has no area left.
    areas = (boxes[..., 2:3] - boxes[..., 0:1]) * (boxes[..., 3:4] - boxes[..., 1:2])
    return boxes, scores * tf.cast(areas > 0, tf.float32)
