"""Losses on an image's class."""

import tensorflow as tf

from official_ext.losses.config import ClassificationLossConfig, register
from official_ext.losses.factory import LossInputs
from official_ext.losses.terms import Loss


@register("cross_entropy", ClassificationLossConfig)
def cross_entropy(settings: ClassificationLossConfig, inputs: LossInputs) -> Loss:
    return Loss(-tf.reduce_sum(inputs.labels["shares"] * tf.nn.log_softmax(inputs.logits), axis=1))
