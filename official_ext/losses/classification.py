"""Losses on an image's class, or classes; and the class weights of every task."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.losses.base import ClassificationLossConfig, Loss, LossInputs, register


@register("cross_entropy", ClassificationLossConfig)
def cross_entropy(settings: ClassificationLossConfig, inputs: LossInputs) -> Loss:
    return Loss(-tf.reduce_sum(inputs.labels["shares"] * tf.nn.log_softmax(inputs.logits), axis=1))


@register("binary_cross_entropy", ClassificationLossConfig)
def binary_cross_entropy(settings: ClassificationLossConfig, inputs: LossInputs) -> Loss:
    """Each class is a yes or no of its own. This is the mean over the classes."""
    terms = tf.nn.sigmoid_cross_entropy_with_logits(inputs.labels["shares"], inputs.logits)
    return Loss(tf.reduce_mean(terms * inputs.labels.get("weights", 1.0), axis=1))


def balanced_weights(counts: Sequence[int]) -> list[float]:
    """The inverse square root of each class's count, scaled so that the average image or object weighs 1."""
    found = np.maximum(counts, 1)
    return list((found.sum() / np.sqrt(found).sum() / np.sqrt(found)).round(4).tolist())


def class_weights(
    given: str | list[float] | None,
    counts: Sequence[int],
    balance: Callable[[Sequence[int]], list[float]] = balanced_weights,
) -> list[float] | None:
    """What `task.losses.class_weights` stands for. `counts` has each class's number in the training split."""
    if given == "balanced":
        return balance(counts)
    if not given:
        return None
    if isinstance(given, str) or len(given) != len(counts) or min(given) < 0:
        raise UserError(
            f"task.losses.class_weights: give 'balanced', or {len(counts)} numbers of 0 or more, not {given}."
        )
    return given
