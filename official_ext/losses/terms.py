"""A loss as a sum and a weight, so that any division of a batch gives the same mean."""

import dataclasses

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
