"""Layers and kernels that most models are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.common import environment

BICUBIC_OFFSETS = (-1, 0, 1, 2)
# OpenCV's and PyTorch's; TensorFlow's own bicubic resize has -0.5.
_CUBIC = -0.75
# Outside these limits the usual gradient of a convolution is as fast as `small_map_conv`'s, or faster.
_LEAST_BATCH, _LEAST_CHANNELS, _MOST_PIXELS = 4, 16, 1 << 12
_MARGIN = [[0, 0], [1, 1], [1, 1], [0, 0]]


def bicubic_weights(offset: int, gap: Any) -> Any:
    """The weights of the pixels at `offset` from the floor of each sampled place, which lie `gap` from that place."""
    if offset in (0, 1):
        return ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    return _CUBIC * (((gap - 5) * gap + 8) * gap - 4)


def _is_small_map(inputs: tf.Tensor) -> bool:
    """Whether `small_map_conv` trains faster on these maps than Keras' layer does."""
    if inputs.dtype != tf.float32 or not inputs.shape.is_fully_defined():
        return False
    batch, height, width, channels = inputs.shape
    suits = batch >= _LEAST_BATCH and channels >= _LEAST_CHANNELS and batch * height * width <= _MOST_PIXELS
    return bool(suits and environment.uses_avx2_kernels() and not tf.config.get_visible_devices("GPU"))


@tf.autograph.experimental.do_not_convert
@tf.custom_gradient
def small_map_conv(inputs: tf.Tensor, kernel: tf.Tensor) -> Any:
    """`tf.nn.conv2d(inputs, kernel, 1, "SAME")` for a 3 x 3 kernel, whose gradient is quick on small maps.

    Without AVX-512, oneDNN's own gradient takes up to ten times as long as the convolution. But the gradient is itself
    a convolution, of the inputs by the outputs' gradient with the batch as the channels, and that runs at full speed.
    """

    def gradients(by_outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        by_inputs = tf.nn.conv2d_transpose(by_outputs, kernel, inputs.shape, 1)
        as_images, as_kernel = tf.transpose(inputs, [3, 1, 2, 0]), tf.transpose(by_outputs, [1, 2, 0, 3])
        return by_inputs, tf.transpose(tf.nn.conv2d(as_images, as_kernel, 1, _MARGIN), [1, 2, 0, 3])

    return tf.nn.conv2d(inputs, kernel, 1, "SAME"), gradients


def _mish(values: tf.Tensor) -> tf.Tensor:
    """x * tanh(softplus(x)). Written that way, oneDNN fuses it with a batch norm into a kernel that does not exist."""
    square = tf.square(tf.sigmoid(-values))
    return values * (1 - square) / (1 + square)


def _relu6_sigmoid(values: tf.Tensor) -> tf.Tensor:
    """MobileNetV3's hard sigmoid. Keras' has another slope."""
    return tf.nn.relu6(values + 3) * (1 / 6)


def _hard_swish(values: tf.Tensor) -> tf.Tensor:
    return values * _relu6_sigmoid(values)


def activation_named(name: str | None) -> Callable[[tf.Tensor], tf.Tensor]:
    """One of Keras' activations, `mish`, `relu6_sigmoid` or `hard_swish`."""
    own = {"mish": _mish, "relu6_sigmoid": _relu6_sigmoid, "hard_swish": _hard_swish}
    return own.get(name or "") or tf_keras.activations.get(name)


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
        self._activation = activation_named(activation)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self._pick_every > 1:
            inputs = inputs[:, :: self._pick_every, :: self._pick_every]
        if training and self._is_plain and self.conv.built and _is_small_map(inputs):
            maps = small_map_conv(inputs, tf.convert_to_tensor(self.conv.kernel))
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
