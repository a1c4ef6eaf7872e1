"""`data/pixel_rule.py` and `data/transparency.py` in TensorFlow ops, for an export that takes encoded images."""

from typing import Any

import tensorflow as tf

from official_ext.data.pixel_rule import LEAST_SPAN, RANGE_KEY, PixelRule
from official_ext.data.transparency import GREY, LEAST_SHARE, TOLERANCE

_TOP = 65535.0


def to_8_bits(values: tf.Tensor, rule: PixelRule) -> tf.Tensor:
    """From uint16."""
    levels, (low, high) = tf.cast(values, tf.float32), rule.value_range or (0.0, _TOP)
    checks = []
    if not rule.value_range:
        span = tf.reduce_max(levels) - tf.reduce_min(levels)
        message = f"This 16-bit image would lose its contrast. Send 8 bits, or export with {RANGE_KEY}."
        checks.append(tf.Assert(tf.equal(span, 0) | (span >= _TOP * LEAST_SPAN), [message]))
    with tf.control_dependencies(checks):
        return tf.cast(tf.round(tf.clip_by_value((levels - low) * (255 / (high - low)), 0, 255)), tf.uint8)


def _share_near(colors: tf.Tensor, color: Any) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(tf.reduce_max(tf.abs(colors - color), axis=1) <= TOLERANCE, tf.float64))


def _flatten_drawing(rgba: tf.Tensor) -> tf.Tensor:
    colors, alpha = tf.cast(rgba[:, :, :3], tf.int32), tf.cast(rgba[:, :, 3], tf.int32)
    is_ground, is_clear = tf.equal(alpha, tf.reduce_min(alpha)), tf.equal(tf.reduce_min(alpha), 0)
    ground, strokes = tf.boolean_mask(colors, is_ground), tf.boolean_mask(colors, ~is_ground)
    color = tf.reduce_min(ground, axis=0)
    is_flat = tf.reduce_max(tf.reduce_max(ground, axis=0) - color) <= TOLERANCE
    share = _share_near(strokes, color)
    is_drawing = is_flat & ((share >= 1) | (is_clear & (share >= LEAST_SHARE)))
    paper = tf.where(tf.reduce_sum(color) < 3 * GREY, 255, 0)
    paper = tf.where(_share_near(strokes, paper) >= LEAST_SHARE, GREY, paper)
    weight = tf.where(is_drawing, alpha[:, :, None], 255)
    return tf.cast((colors * weight + paper * (255 - weight) + 127) // 255, tf.uint8)


def flatten(image: tf.Tensor) -> tf.Tensor:
    """From uint8 RGB or RGBA to RGB."""
    alpha = image[:, :, 3:]
    return tf.cond(tf.reduce_any(alpha != alpha[:1, :1]), lambda: _flatten_drawing(image), lambda: image[:, :, :3])
