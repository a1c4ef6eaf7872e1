"""Losses on an image's class, or classes."""

import tensorflow as tf

from official_ext.losses.base import ClassificationLossConfig, Loss, LossInputs, register


@register("cross_entropy", ClassificationLossConfig)
def cross_entropy(settings: ClassificationLossConfig, inputs: LossInputs) -> Loss:
    return Loss(-tf.reduce_sum(inputs.labels["shares"] * tf.nn.log_softmax(inputs.logits), axis=1))


@register("binary_cross_entropy", ClassificationLossConfig)
def binary_cross_entropy(settings: ClassificationLossConfig, inputs: LossInputs) -> Loss:
    """Each class is a yes or no of its own. This is the mean over the classes."""
    terms = tf.nn.sigmoid_cross_entropy_with_logits(inputs.labels["shares"], inputs.logits)
    return Loss(tf.reduce_mean(terms * inputs.labels.get("weights", 1.0), axis=1))
