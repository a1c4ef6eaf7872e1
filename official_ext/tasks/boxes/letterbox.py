"""Letterboxing in TensorFlow: images into the model's input, and boxes and points back out of it."""

from collections.abc import Sequence

import tensorflow as tf

from official_ext.backbones import IMAGENET, Normalisation
from official_ext.data.images.resizing import place
from official_ext.tasks.base import image_ops


def images_in(images: tf.Tensor, size: Sequence[int], normalisation: Normalisation = IMAGENET) -> tf.Tensor:
    """Raw images as standardised inputs. The margins have ImageNet's mean colour, as those of augmentation do."""
    if images.shape[1:3] == size:
        return image_ops.standardise(images, normalisation)
    top, left, height, width = place(tf.shape(images)[1:3], size, tf)
    inner = image_ops.standardise(image_ops.resize(images, (height, width)))
    padded = tf.pad(inner, [[0, 0], [top, size[0] - height - top], [left, size[1] - width - left], [0, 0]])
    if normalisation != IMAGENET:
        raw = padded * IMAGENET.deviation + IMAGENET.mean
        padded = (raw - normalisation.mean) / normalisation.deviation
    return tf.reshape(padded, [images.shape[0] or -1, size[0], size[1], images.shape[3]])


def points_out(points: tf.Tensor, image_size: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """Pairs of (y, x) along the last axis, from the input's pixels to fractions of the image."""
    top, left, height, width = (tf.cast(each, tf.float32) for each in place(image_size, size, tf))
    pairs = points.shape[-1] // 2
    return (points - tf.stack([top, left] * pairs)) / tf.stack([height, width] * pairs)


def boxes_out(
    boxes: tf.Tensor, scores: tf.Tensor, image_size: tf.Tensor, size: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Boxes in the input's pixels as fractions of the image and clipped to it, and their scores."""
    boxes = tf.clip_by_value(points_out(boxes, image_size, size), 0.0, 1.0)
    # A box that lies wholly in the margin has no area left.
    areas = (boxes[..., 2:3] - boxes[..., 0:1]) * (boxes[..., 3:4] - boxes[..., 1:2])
    return boxes, scores * tf.cast(areas > 0, tf.float32)
