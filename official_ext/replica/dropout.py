"""Randomness inside a model that depends only on the seed, the step and the example's place."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.replica import collectives

_FLOATS_PER_COUNT = 4  # Philox makes four numbers from each value of its counter.
_step = threading.local()


@contextlib.contextmanager
def keyed(keys: tf.Tensor) -> Iterator[None]:
    """Gives `uniform` and `Dropout` their keys for one call of a model.

    Args:
        keys: A batch's `labels["key"]`: rows of (seed, step, place in the global batch).
    """
    _step.key, _step.draws = keys[0], 0
    try:
        yield
    finally:
        _step.key = None


def uniform(shape: tf.Tensor) -> tf.Tensor:
    """Numbers in [0, 1) of shape [batch, ...]. An example gets the same ones however the batch is split."""
    if collectives.is_inferring_shapes():
        return tf.zeros(shape)
    if getattr(_step, "key", None) is None:
        raise RuntimeError('Call the model inside `with replica.keyed(labels["key"]):` to train it.')
    _step.draws += 1
    seed, step, first_place = tf.unstack(_step.key)
    shape = tf.cast(shape, tf.int64)
    size = tf.reduce_prod(shape[1:])
    counts = (size + _FLOATS_PER_COUNT - 1) // _FLOATS_PER_COUNT
    # Starting the counter at this shard's place yields a slice of the global batch's numbers.
    padded = tf.stack([shape[0], counts * _FLOATS_PER_COUNT])
    key = tf.bitcast([seed + (_step.draws << 32)], tf.uint64)
    counter = tf.bitcast([first_place * counts, step], tf.uint64)
    # XLA's generator gives other numbers, and no such slices.
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.xla.experimental.jit_scope(compile_ops=False):
        numbers = tf.raw_ops.StatelessRandomUniformV2(
            shape=padded, key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value
        )
    return tf.reshape(numbers[:, :size], shape)


class Dropout(tf_keras.layers.Layer):
    """Dropout that a resumed or distributed run repeats exactly. Keras' own layer keeps hidden state."""

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training or not self.rate:
            return inputs
        kept = tf.ensure_shape(uniform(tf.shape(inputs)), inputs.shape) >= self.rate
        return inputs * (tf.cast(kept, inputs.dtype) / (1 - self.rate))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate}
