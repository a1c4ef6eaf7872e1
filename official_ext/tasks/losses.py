"""Losses as sums and weights, so that any division of a batch gives the same mean."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Loss:
    """One term: its value is the sum of `total` over the sum of `weight`, both over the global batch.

    Attributes:
        total: [batch] float32, each example's summed loss.
        weight: [batch], each example's number of pixels or boxes; 1 each if None. It has no gradient.
        scale: The term's factor in the loss. With 0 it is only logged, as any mean may be.
    """

    total: tf.Tensor
    weight: tf.Tensor | None = None
    scale: float = 1.0

    @property
    def weights(self) -> tf.Tensor:
        weight = tf.ones_like(self.total) if self.weight is None else self.weight
        return tf.stop_gradient(tf.cast(weight, tf.float32))


Losses = Mapping[str, Loss]


def summed_weights(terms: Losses) -> tf.Tensor:
    """[terms]: each term's weight on this replica."""
    return tf.stack([tf.reduce_sum(term.weights) for term in terms.values()])


def means(terms: Losses, weights: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each term's total over its entry in `weights`; 0 where that is 0."""
    pairs = zip(terms.items(), tf.unstack(weights, len(terms)), strict=True)
    return {name: tf.math.divide_no_nan(tf.reduce_sum(term.total), weight) for (name, term), weight in pairs}


def combined(terms: Losses, values: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.add_n([term.scale * values[name] for name, term in terms.items() if term.scale])
