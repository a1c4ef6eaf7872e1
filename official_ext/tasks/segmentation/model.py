"""A backbone, a registered decoder and a classifier for each pixel."""

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.decoders.factory import IMAGE


class Segmenter(tf_keras.Model):
    """Returns `logits` at the resolution of the decoder, which is given the image beside the backbone's features."""

    def __init__(
        self, backbone: tf_keras.layers.Layer, decoder: tf_keras.layers.Layer, num_classes: int, dropout: float = 0.0
    ) -> None:
        super().__init__(name="segmenter")
        self.backbone, self.decoder = backbone, decoder
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.head = tf_keras.layers.Conv2D(num_classes, 1, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        maps = self.decoder({**self.backbone(images, training=training), IMAGE: images}, training=training)
        return {"logits": self.head(self.dropout(maps, training=training))}
