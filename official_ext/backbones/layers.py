"""Layers that most models are made of."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import small_maps


def _mish(values: tf.Tensor) -> tf.Tensor:
    """x * tanh(softplus(x)). Written that way, oneDNN fuses it with a batch norm into a kernel that does not exist."""
    square = tf.square(tf.sigmoid(-values))
    return values * (1 - square) / (1 + square)


class ConvNorm(tf_keras.layers.Layer):
    """A convolution, batch norm and an activation.

    Padding is the same on both sides, as in PyTorch. TensorFlow's "same" pads a strided convolution on
    one side only, which shifts the features and does not suit weights from elsewhere.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 3,
        stride: int = 1,
        dilation: int = 1,
        activation: str | None = "relu",
        gamma_initializer: str = "ones",
        kernel_initializer: Any = "he_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._is_plain = (kernel_size, stride, dilation) == (3, 1, 1)
        self._margin = kernel_size // 2 if stride > 1 else 0
        # With AVX2 and under 8 channels, oneDNN's gradient of a strided 1 x 1 convolution is wrong and corrupts memory.
        self._pick_every, stride = (stride, 1) if kernel_size == 1 else (1, stride)
        self.conv = tf_keras.layers.Conv2D(
            filters,
            kernel_size,
            stride,
            padding="valid" if stride > 1 else "same",
            dilation_rate=dilation if kernel_size > 1 else 1,
            use_bias=False,
            kernel_initializer=kernel_initializer,
            name="conv",
        )
        self.norm = replica.BatchNorm(gamma_initializer=gamma_initializer, name="norm")
        self._activation = _mish if activation == "mish" else tf_keras.activations.get(activation)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self._pick_every > 1:
            inputs = inputs[:, :: self._pick_every, :: self._pick_every]
        if training and self._is_plain and self.conv.built and small_maps.is_quicker(inputs):
            maps = small_maps.convolve(inputs, tf.convert_to_tensor(self.conv.kernel))
        else:
            maps = self.conv(pad(inputs, self._margin))
        return self._activation(self.norm(maps, training=training))


def pad(maps: tf.Tensor, margin: int) -> tf.Tensor:
    return tf.pad(maps, [[0, 0], [margin, margin], [margin, margin], [0, 0]]) if margin else maps


def resize(maps: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """Bilinear, keeping the type: TensorFlow's own always returns float32."""
    if tuple(maps.shape[1:3]) == tuple(size):
        return maps
    return tf.cast(tf.image.resize(maps, tuple(size)), maps.dtype)
