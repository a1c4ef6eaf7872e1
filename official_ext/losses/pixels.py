"""Losses over the labelled pixels of a mask."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official_ext.losses.base import Loss, LossInputs, PixelLossConfig, register


def mask_like(masks: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """[batch, height, width] masks at the logits' resolution, by nearest neighbour."""
    if masks.shape[1:3].is_compatible_with(logits.shape[1:3]):
        return masks
    # A GPU has no kernel that resizes integers. float32 holds every class index exactly.
    resized = tf.image.resize(tf.cast(masks, tf.float32)[..., None], logits.shape[1:3], method="nearest")
    return tf.cast(resized[..., 0], masks.dtype)


def _labelled(masks: tf.Tensor) -> tf.Tensor:
    # On a GPU, arithmetic in int32 is done by the host.
    return tf.cast(tf.cast(masks, tf.float32) >= 0, tf.float32)


def labels_like(masks: tf.Tensor, logits: tf.Tensor, class_weights: Sequence[float] | None) -> dict[str, tf.Tensor]:
    """One head's labels: the `mask`, its one-hot `shares`, and each pixel's `weights`, 0 where it has no label."""
    masks = mask_like(masks, logits)
    weights = _labelled(masks)
    if class_weights:
        weights *= tf.gather(tf.constant(list(class_weights), tf.float32), tf.maximum(tf.cast(masks, tf.int64), 0))
    return {"mask": masks, "shares": tf.one_hot(masks, logits.shape[-1]), "weights": weights}


@register("cross_entropy", PixelLossConfig)
def cross_entropy(settings: PixelLossConfig, inputs: LossInputs) -> Loss:
    weights = inputs.labels["weights"]
    # Not the sparse kernel, which has no deterministic form on a GPU.
    losses = -tf.reduce_sum(inputs.labels["shares"] * tf.nn.log_softmax(inputs.logits), axis=-1)
    return Loss(tf.reduce_sum(losses * weights, axis=[1, 2]), tf.reduce_sum(weights, axis=[1, 2]))


def dice(masks: tf.Tensor, logits: tf.Tensor, first_class: int, scale: float) -> Loss:
    """One less each image's soft Dice score, averaged over the classes from `first_class` on.

    It is taken image by image, so that it does not depend on how a batch is divided.
    """
    masks = mask_like(masks, logits)
    truth = tf.one_hot(masks, logits.shape[-1])
    predicted = tf.nn.softmax(logits) * _labelled(masks)[..., None]
    overlap, both = tf.reduce_sum(truth * predicted, axis=[1, 2]), tf.reduce_sum(truth + predicted, axis=[1, 2])
    scores = (2 * overlap + 1) / (both + 1)
    return Loss(1 - tf.reduce_mean(scores[:, first_class:], axis=1), scale=scale)


def balanced_weights(counts: Sequence[int]) -> list[float]:
    """The inverse square root of each class's share, scaled so that the average pixel weighs 1."""
    shares = np.asarray(counts, np.float64) / max(sum(counts), 1)
    # A floor keeps a class of a few pixels from ruling the gradient.
    weights = 1 / np.sqrt(np.maximum(shares, 1e-3))
    return list((weights / max(float(weights @ shares), 1e-9)).round(4).tolist())
