"""Overlaps of boxes, with gradients."""

import math
from collections.abc import Sequence

import tensorflow as tf

_EPSILON = 1e-7


def _overlap_and_span(distance: tf.Tensor, side: tf.Tensor, other: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Along one axis: the length that two boxes share, and the length that holds both."""
    span = tf.maximum(tf.maximum(side, other), (side + other) / 2 + tf.abs(distance))
    return tf.nn.relu(side + other - span), span


def iou_and_ciou(boxes: Sequence[tf.Tensor], truth: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """IoU and complete IoU (Zheng et al., 2020) of boxes given as the centre's y and x, height and width."""
    (y, x, height, width), (true_y, true_x, true_height, true_width) = boxes, truth
    down, across = y - true_y, x - true_x
    shared_height, outer_height = _overlap_and_span(down, height, true_height)
    shared_width, outer_width = _overlap_and_span(across, width, true_width)
    shared = shared_height * shared_width
    iou = shared / (height * width + true_height * true_width - shared)
    distance = (tf.square(down) + tf.square(across)) / (tf.square(outer_height) + tf.square(outer_width))
    # The difference of the two diagonals' angles, with one arctangent.
    tangent = (width * true_height - true_width * height) / (height * true_height + width * true_width + _EPSILON)
    shape = 4 / math.pi**2 * tf.square(tf.atan(tangent))
    return iou, iou - distance - shape * tf.stop_gradient(shape / (1 - iou + shape + 1e-6))
