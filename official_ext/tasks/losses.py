"""From the terms of a loss to their means over the global batch."""

from collections.abc import Mapping

import tensorflow as tf

from official_ext.losses.terms import Loss as Loss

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
