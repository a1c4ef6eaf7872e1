"""TensorFlow preprocessing that tasks share. It uses only ops that ONNX and TFLite have too."""

from collections.abc import Sequence

import tensorflow as tf

from official_ext.backbones import layers
from official_ext.backbones.config import IMAGENET, Normalisation


def resize(images: tf.Tensor, size: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Resizes [batch, height, width, channels] to `size`, as float32.

    An image at least twice too large is sampled at a whole multiple of the size and averaged down, so
    that it does not alias. TensorFlow's own antialiasing kernel exists in no other runtime.
    """
    channels = images.shape[3]
    height, width = size[0], size[1]
    if all(isinstance(side, int) for side in (height, width)) and images.shape[1:3] == [height, width]:
        return tf.cast(images, tf.float32)
    shape = tf.shape(images)
    down, across = tf.maximum(shape[1] // height, 1), tf.maximum(shape[2] // width, 1)
    large = tf.image.resize(tf.cast(images, tf.float32), tf.stack([height * down, width * across]))
    rows = tf.reshape(large, [-1, down, width * across * channels])
    rows = tf.reduce_sum(rows, axis=1)
    cells = tf.reduce_sum(tf.reshape(rows, [-1, across, channels]), axis=1)
    return tf.reshape(cells, [images.shape[0] or -1, height, width, channels]) / tf.cast(down * across, tf.float32)


def _bicubic(images: tf.Tensor, side: int, axis: int) -> tf.Tensor:
    """Resamples one axis. TFLite has no bicubic kernel."""
    length = tf.shape(images)[axis]
    places = (tf.range(side, dtype=tf.float32) + 0.5) * tf.cast(length, tf.float32) / side - 0.5
    total = 0.0
    for offset in layers.BICUBIC_OFFSETS:
        taps = tf.floor(places) + offset
        gap = tf.reshape(tf.abs(places - taps), [side, *[1] * (3 - axis)])
        weights = layers.bicubic_weights(offset, gap)
        total += weights * tf.gather(images, tf.clip_by_value(tf.cast(taps, tf.int32), 0, length - 1), axis=axis)
    return total


def resize_bicubic(images: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """As `resize`, but a side that is too short is enlarged bicubically. Values stay between 0 and 255."""
    height, width = size[0], size[1]
    if images.shape[1:3] == [height, width]:
        return tf.cast(images, tf.float32)
    shape = tf.shape(images)
    shrunk = resize(images, [tf.minimum(shape[1], height), tf.minimum(shape[2], width)])
    return tf.clip_by_value(_bicubic(_bicubic(shrunk, width, axis=2), height, axis=1), 0.0, 255.0)


def standardise(images: tf.Tensor, normalisation: Normalisation = IMAGENET) -> tf.Tensor:
    """RGB values from 0 to 255, as a backbone takes them. ImageNet's statistics suit any photograph."""
    values, factors = tf.cast(images, tf.float32), [1 / deviation for deviation in normalisation.deviation]
    mean, (height, width) = normalisation.mean, images.shape[1:3]
    # Row by row: broadcasting over only three channels is several times slower.
    if height is None or width is None:
        shape = tf.shape(values)
        rows = tf.reshape(values, [-1, shape[2] * 3])
        rows = (rows - tf.tile(tf.constant(mean, tf.float32), shape[2:3])) * tf.tile(factors, shape[2:3])
        return tf.reshape(rows, [images.shape[0] or -1, height or shape[1], width or shape[2], 3])
    rows = (tf.reshape(values, [-1, width * 3]) - mean * width) * (factors * width)
    return tf.reshape(rows, [images.shape[0] or -1, height, width, 3])


def as_float32(outputs: object) -> object:
    """A model's outputs, of any structure, without mixed precision's narrower floats."""
    return tf.nest.map_structure(lambda each: tf.cast(each, tf.float32) if each.dtype.is_floating else each, outputs)
