"""A classifier on a backbone, and its shipped decoders."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones.base import POOLED, Features, coarsest


def _last_map(features: Features | tf.Tensor) -> tf.Tensor:
    return coarsest(features) if isinstance(features, dict) else features


def _vector(features: Features | tf.Tensor) -> tf.Tensor:
    has_vector = isinstance(features, dict) and POOLED in features
    return features[POOLED] if has_vector else tf.reduce_mean(_last_map(features), axis=[1, 2])


class DenseLayers(tf_keras.layers.Layer):
    """VGG16's two hidden layers, on the flattened features."""

    def __init__(self, units: int, dropout: float) -> None:
        super().__init__(name="decoder")
        self.dropout = replica.Dropout(dropout)
        self.first = tf_keras.layers.Dense(units, use_bias=False, name="first")
        self.norm = replica.BatchNorm(name="norm")
        self.second = tf_keras.layers.Dense(units, name="second")

    def call(self, maps: Features | tf.Tensor, training: bool | None = None) -> tf.Tensor:
        last = _last_map(maps)
        features = tf.reshape(last, [-1, last.shape[1:].num_elements()])
        features = self.first(self.dropout(features, training=training))
        features = tf.nn.relu(self.norm(features, training=training))
        return self.second(self.dropout(features, training=training))


class Pooling(tf_keras.layers.Layer):
    """The backbone's `pooled` vector, or else the average of its last level over the image."""

    def __init__(self, dropout: float) -> None:
        super().__init__(name="decoder")
        self.dropout = replica.Dropout(dropout)

    def call(self, maps: Features | tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.dropout(_vector(maps), training=training)


class Standardised(Pooling):
    """The same, with each channel standardised, so that one learning rate suits the features of any backbone."""

    def __init__(self, dropout: float) -> None:
        super().__init__(dropout)
        self.norm = replica.BatchNorm(name="norm")

    def call(self, maps: Features | tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.dropout(self.norm(_vector(maps), training=training), training=training)


class Classifier(tf_keras.Model):
    """Returns logits [batch, classes]. The decoder is given the backbone's `level`, or all its features for None."""

    def __init__(
        self,
        backbone: tf_keras.layers.Layer,
        decoder: tf_keras.layers.Layer,
        num_classes: int,
        level: str | None = "5",
        first_bias: Sequence[float] | None = None,
    ) -> None:
        super().__init__(name="classifier")
        self._level = level
        self.backbone = backbone
        self.decoder = decoder
        small = tf_keras.initializers.RandomNormal(stddev=0.01)
        bias = tf_keras.initializers.Constant(first_bias) if first_bias else "zeros"
        self.head = tf_keras.layers.Dense(num_classes, kernel_initializer=small, bias_initializer=bias, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        features = self.backbone(images, training=training)
        return self.head(self.decoder(features[self._level] if self._level else features, training=training))


_DENSE_UNITS = 512


@dataclasses.dataclass
class DenseConfig(decoders.ClassificationDecoderConfig):
    """VGG16's two hidden layers."""

    model_keys = ("width",)


@decoders.register("dense", DenseConfig)
def build_dense(config: DenseConfig, inputs: decoders.DecoderInputs) -> DenseLayers:
    return DenseLayers(max(1, round(_DENSE_UNITS * inputs.model.width)), inputs.model.dropout)


@decoders.register("pooling", decoders.ClassificationDecoderConfig)
def build_pooling(config: decoders.ClassificationDecoderConfig, inputs: decoders.DecoderInputs) -> Pooling:
    return Pooling(inputs.model.dropout)


@decoders.register("standardised", decoders.ClassificationDecoderConfig)
def build_standardised(config: decoders.ClassificationDecoderConfig, inputs: decoders.DecoderInputs) -> Standardised:
    return Standardised(inputs.model.dropout)
