"""A 3 x 3 convolution whose kernel's gradient is quick on small maps, for processors without AVX-512.

There oneDNN's own gradient takes up to ten times as long as the convolution. But the gradient is itself a
convolution, of the inputs by the outputs' gradient with the batch as the channels, and that runs at full speed.
"""

from typing import Any

import tensorflow as tf

from official_ext.common import environment

# Outside these limits the usual gradient is as fast or faster.
_LEAST_BATCH, _LEAST_CHANNELS, _MOST_PIXELS = 4, 16, 1 << 12
_MARGIN = [[0, 0], [1, 1], [1, 1], [0, 0]]


def is_quicker(inputs: tf.Tensor) -> bool:
    """Whether `convolve` trains faster on these maps than Keras' layer does."""
    if inputs.dtype != tf.float32 or not inputs.shape.is_fully_defined():
        return False
    batch, height, width, channels = inputs.shape
    suits = batch >= _LEAST_BATCH and channels >= _LEAST_CHANNELS and batch * height * width <= _MOST_PIXELS
    return bool(suits and environment.uses_avx2_kernels() and not tf.config.get_visible_devices("GPU"))


@tf.autograph.experimental.do_not_convert
@tf.custom_gradient
def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> Any:
    """`tf.nn.conv2d(inputs, kernel, 1, "SAME")`."""

    def gradients(by_outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        by_inputs = tf.nn.conv2d_transpose(by_outputs, kernel, inputs.shape, 1)
        as_images, as_kernel = tf.transpose(inputs, [3, 1, 2, 0]), tf.transpose(by_outputs, [1, 2, 0, 3])
        return by_inputs, tf.transpose(tf.nn.conv2d(as_images, as_kernel, 1, _MARGIN), [1, 2, 0, 3])

    return tf.nn.conv2d(inputs, kernel, 1, "SAME"), gradients
