"""Batch normalisation that gives one device's result under every synchronous strategy."""

from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.replica import collectives


class BatchNorm(tf_keras.layers.Layer):
    """Normalises the last axis, over the global batch when `runtime.sync_batch_norm` is on.

    Keras' synchronised layer does not cross Horovod ranks, and keeps a different moving variance
    from its own single-device kernel. A layer that is not trainable uses its moving statistics.
    """

    def __init__(
        self, momentum: float = 0.9, epsilon: float = 1e-5, gamma_initializer: str = "ones", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.epsilon = epsilon
        self.gamma_initializer = gamma_initializer

    def build(self, input_shape: tf.TensorShape) -> None:
        def add(name: str, initializer: str, **kwargs: Any) -> tf.Variable:
            shape = [input_shape[-1]]
            return self.add_weight(name, shape, initializer=initializer, experimental_autocast=False, **kwargs)

        moving = {
            "trainable": False,
            "synchronization": tf.VariableSynchronization.ON_READ,
            "aggregation": tf.VariableAggregation.MEAN,
        }
        self.gamma = add("gamma", self.gamma_initializer)
        self.beta = add("beta", "zeros")
        self.moving_mean = add("moving_mean", "zeros", **moving)
        self.moving_variance = add("moving_variance", "ones", **moving)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if inputs.shape.rank == 4:
            return self._normalise(inputs, training)
        as_images = tf.reshape(inputs, [-1, 1, 1, inputs.shape[-1]])
        outputs = tf.reshape(self._normalise(as_images, training), tf.shape(inputs))
        return tf.ensure_shape(outputs, inputs.shape)

    def _normalise(self, inputs: tf.Tensor, training: bool | None) -> tf.Tensor:
        fused = tf.compat.v1.nn.fused_batch_norm
        if not (training and self.trainable):
            moving = (self.moving_mean, self.moving_variance)
            return fused(inputs, self.gamma, self.beta, *moving, epsilon=self.epsilon, is_training=False)[0]
        if collectives.batch_norm_is_synchronised():
            outputs, mean, variance = self._normalise_across_replicas(inputs)
        else:
            outputs, mean, variance = fused(inputs, self.gamma, self.beta, epsilon=self.epsilon)
        self.moving_mean.assign_sub((self.moving_mean - mean) * (1 - self.momentum))
        self.moving_variance.assign_sub((self.moving_variance - variance) * (1 - self.momentum))
        return outputs

    def _normalise_across_replicas(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        values = tf.cast(inputs, tf.float32)
        local_mean, local_variance = tf.nn.moments(values, [0, 1, 2])
        # One exchange a layer. It is in float64, where subtracting the squared mean loses nothing.
        local_mean = tf.cast(local_mean, tf.float64)
        local_square = tf.cast(local_variance, tf.float64) + tf.square(local_mean)
        replicas = collectives.count()
        mean, square = tf.unstack(collectives.sum_across(tf.stack([local_mean, local_square])) / replicas, 2)
        mean, variance = tf.cast(mean, tf.float32), tf.cast(square - tf.square(mean), tf.float32)
        outputs = tf.nn.batch_normalization(values, mean, variance, self.beta, self.gamma, self.epsilon)
        samples = tf.cast(tf.reduce_prod(tf.shape(values)[:3]) * replicas, tf.float32)
        # The fused kernel keeps the unbiased variance.
        return tf.cast(outputs, inputs.dtype), mean, variance * samples / tf.maximum(samples - 1, 1)

    def get_config(self) -> dict[str, Any]:
        own = {
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "gamma_initializer": self.gamma_initializer,
        }
        return {**super().get_config(), **own}
