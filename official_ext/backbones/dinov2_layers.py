"""The layers of a vision transformer, in forms that oneDNN fuses and that ONNX and TFLite take.

Tokens are [batch * count, channels] throughout: only a matrix product of rank 2 is fused with its bias and GELU.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.common import bicubic

_EPSILON = 1e-6
_MLP_RATIO = 4


def bicubic_matrix(source: int, target: int) -> np.ndarray:
    """[target, source]: resamples one axis as PyTorch's bicubic interpolation does, without aligned corners."""
    places = (np.arange(target) + 0.5) * source / target - 0.5
    matrix = np.zeros((target, source))
    for offset in bicubic.OFFSETS:
        taps = np.floor(places).astype(int) + offset
        weights = bicubic.weights(offset, np.abs(places - taps))
        np.add.at(matrix, (np.arange(target), taps.clip(0, source - 1)), weights)
    return matrix.astype(np.float32)


def small_random() -> Any:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02)


def dense(units: int, name: str) -> tf_keras.layers.Dense:
    return tf_keras.layers.Dense(units, kernel_initializer=small_random(), name=name)


def layer_norm(name: str) -> tf_keras.layers.LayerNormalization:
    return tf_keras.layers.LayerNormalization(epsilon=_EPSILON, name=name)


def _gelu(values: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own uses Erfc, which ONNX lacks."""
    return 0.5 * values * (1.0 + tf.math.erf(values / math.sqrt(2)))


class Block(tf_keras.layers.Layer):
    """Attention and an MLP, each after a norm and scaled by channel, over images of `count` tokens."""

    def __init__(self, width: int, heads: int, name: str) -> None:
        super().__init__(name=name)
        self._width, self._heads = width, heads
        self.attention_norm, self.mlp_norm = layer_norm("attention_norm"), layer_norm("mlp_norm")
        self.query, self.key, self.value = dense(width, "query"), dense(width, "key"), dense(width, "value")
        self.project = dense(width, "project")
        self.expand, self.reduce = dense(_MLP_RATIO * width, "expand"), dense(width, "reduce")

    def build(self, input_shape: tf.TensorShape) -> None:
        # Named as a norm's scale, so that weight decay leaves them alone.
        self.attention_scale = self.add_weight("attention_gamma", [self._width], initializer="ones")
        self.mlp_scale = self.add_weight("mlp_gamma", [self._width], initializer="ones")

    def call(self, tokens: tf.Tensor, count: int) -> tf.Tensor:
        tokens += self.project(self._attend(self.attention_norm(tokens), count)) * self.attention_scale
        return tokens + self.reduce(_gelu(self.expand(self.mlp_norm(tokens)))) * self.mlp_scale

    def _attend(self, tokens: tf.Tensor, count: int) -> tf.Tensor:
        depth = self._width // self._heads

        def by_head(values: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(values, [-1, count, self._heads, depth]), [0, 2, 1, 3])

        scores = tf.matmul(by_head(self.query(tokens) * depth**-0.5), by_head(self.key(tokens)), transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores), by_head(self.value(tokens)))
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, self._width])
