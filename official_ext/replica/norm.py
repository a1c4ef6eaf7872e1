"""Batch normalisation that gives one device's result under every synchronous strategy."""

from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.replica import collectives

_fused = tf.compat.v1.nn.fused_batch_norm


def _samples(images: tf.Tensor) -> Any:
    """The number of values in each channel; a plain number where the shape is known."""
    return images.shape[:3].num_elements() or tf.cast(tf.reduce_prod(tf.shape(images)[:3]), tf.float32)


def _zero_for_one_sample(unbiased: tf.Tensor, samples: Any) -> tf.Tensor:
    """cuDNN divides by one less than the number of samples, so it gives NaN where the CPU gives 0."""
    if not tf.is_tensor(samples) and samples > 1:
        return unbiased
    return tf.math.multiply_no_nan(unbiased, tf.cast(samples > 1, tf.float32))


def _warn_of_few_samples(images: tf.Tensor) -> None:
    """Of one or two values, batch norm leaves at most the sign. This runs as the first step is traced."""
    replicas, is_synchronised = collectives.count(), collectives.batch_norm_is_synchronised()
    samples = (images.shape[:3].num_elements() or 0) * (replicas if is_synchronised else 1)
    if samples not in (1, 2) or collectives.is_inferring_shapes():
        return
    fix = "Set runtime.sync_batch_norm=true, raise" if replicas > 1 and not is_synchronised else "Raise"
    collectives.warn_once(
        f"A batch norm layer sees only {('one value', 'two values')[samples - 1]} a channel, too few to learn from."
        f" {fix} task.train_data.global_batch_size, or lower trainer.gradient_accumulation_steps."
    )


@tf.custom_gradient
def _moments(images: tf.Tensor) -> Any:
    """Each channel's mean and variance in float32, as `tf.nn.moments` gives them, through the fused kernels."""
    samples, ones = _samples(images), tf.ones([images.shape[-1]])
    _, mean, unbiased = _fused(images, ones, ones)
    variance = tf.math.multiply_no_nan(unbiased, (samples - 1) / samples)

    def gradient(by_mean: tf.Tensor, by_variance: tf.Tensor) -> tf.Tensor:
        # (images - mean) * scale + offset, as the kernel's variance and epsilon add up to 1.
        scale, offset = by_variance * (2 / samples), by_mean * (1 / samples)
        return _fused(images, scale, offset, mean, ones / 2, epsilon=0.5, is_training=False)[0]

    return (mean, variance), gradient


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
        if not (training and self.trainable):
            # Not the fused kernel: oneDNN joins that to the convolution, which on AVX2 is ten times slower at batch 1.
            scale = self.gamma * tf.math.rsqrt(self.moving_variance + self.epsilon)
            offset = self.beta - self.moving_mean * scale
            return tf.nn.bias_add(inputs * tf.cast(scale, inputs.dtype), tf.cast(offset, inputs.dtype))
        _warn_of_few_samples(inputs)
        if collectives.batch_norm_is_synchronised():
            outputs, mean, variance = self._normalise_across_replicas(inputs)
        else:
            outputs, mean, variance = _fused(inputs, self.gamma, self.beta, epsilon=self.epsilon)
            variance = _zero_for_one_sample(variance, _samples(inputs))
        self.moving_mean.assign_sub((self.moving_mean - mean) * (1 - self.momentum), read_value=False)
        self.moving_variance.assign_sub((self.moving_variance - variance) * (1 - self.momentum), read_value=False)
        return outputs

    def _normalise_across_replicas(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        local_mean, local_variance = _moments(inputs)
        # One exchange a layer. It is in float64, where subtracting the squared mean loses nothing.
        wide_mean = tf.cast(local_mean, tf.float64)
        wide_square = tf.cast(local_variance, tf.float64) + tf.square(wide_mean)
        replicas = collectives.count()
        mean, square = tf.unstack(collectives.sum_across(tf.stack([wide_mean, wide_square])) * (1 / replicas), 2)
        mean, variance = tf.cast(mean, tf.float32), tf.cast(square - tf.square(mean), tf.float32)
        # The fused kernel is several times faster than separate ops, but normalises by this replica's statistics.
        # This scale and offset undo that, and apply the global ones.
        factor = self.gamma * tf.math.rsqrt(variance + self.epsilon)
        scale, offset = factor * tf.sqrt(local_variance + self.epsilon), self.beta + factor * (local_mean - mean)
        outputs = _fused(inputs, scale, offset, epsilon=self.epsilon)[0]
        samples = _samples(inputs) * replicas
        return outputs, mean, variance * (samples / (samples - 1))  # Unbiased, as the fused kernel keeps it.

    def get_config(self) -> dict[str, Any]:
        own = {
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "gamma_initializer": self.gamma_initializer,
        }
        return {**super().get_config(), **own}
