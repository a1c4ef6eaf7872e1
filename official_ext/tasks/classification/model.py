"""A classifier on a backbone."""

import tensorflow as tf
import tf_keras

from official_ext import replica


class DenseLayers(tf_keras.layers.Layer):
    """VGG16's two hidden layers, on the flattened features."""

    def __init__(self, units: int, dropout: float) -> None:
        super().__init__(name="decoder")
        self.dropout = replica.Dropout(dropout)
        self.first = tf_keras.layers.Dense(units, use_bias=False, name="first")
        self.norm = replica.BatchNorm(name="norm")
        self.second = tf_keras.layers.Dense(units, name="second")

    def call(self, maps: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        features = tf.reshape(maps, [-1, maps.shape[1:].num_elements()])
        features = self.first(self.dropout(features, training=training))
        features = tf.nn.relu(self.norm(features, training=training))
        return self.second(self.dropout(features, training=training))


class Pooling(tf_keras.layers.Layer):
    """The average over the image, as a ResNet's classifier reads it."""

    def __init__(self, dropout: float) -> None:
        super().__init__(name="decoder")
        self.dropout = replica.Dropout(dropout)

    def call(self, maps: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.dropout(tf.reduce_mean(maps, axis=[1, 2]), training=training)


class Classifier(tf_keras.Model):
    """Returns logits [batch, classes]."""

    def __init__(self, backbone: tf_keras.layers.Layer, decoder: tf_keras.layers.Layer, num_classes: int) -> None:
        super().__init__(name="classifier")
        self.backbone = backbone
        self.decoder = decoder
        small = tf_keras.initializers.RandomNormal(stddev=0.01)
        self.head = tf_keras.layers.Dense(num_classes, kernel_initializer=small, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.head(self.decoder(self.backbone(images, training=training)["5"], training=training))
