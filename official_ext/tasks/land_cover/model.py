"""A small fully convolutional network for rasters."""

from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import layers, resnet
from official_ext.tasks.land_cover.bands import BandNormalisation


class Encoder(tf_keras.layers.Layer):
    """The first convolution and the residual blocks."""

    def __init__(self, filters: int, kernel_size: int, blocks: int, batch_norm: bool) -> None:
        super().__init__(name="backbone")
        if batch_norm:
            self.first = layers.ConvNorm(filters, kernel_size, name="first")
        else:
            self.first = tf_keras.layers.Conv2D(filters, kernel_size, activation="relu", name="first")
        self.blocks = [resnet.Block(filters, False, 1, (1, 1), False, name=f"block{i}") for i in range(blocks)]

    def call(self, maps: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = self.first(maps, training=training)
        for layer in self.blocks:
            maps = layer(maps, training=training)
        return maps


class Fcn(tf_keras.Model):
    """Maps raw bands of any height and width to `logits` of the same size.

    Attributes:
        margin: How many pixels away an input can change an output. Tiles that overlap by this leave no seam.
    """

    def __init__(
        self,
        statistics: dict[str, Any],
        num_classes: int,
        kernel_size: int = 5,
        filters: int = 32,
        decoder_filters: int = 16,
        residual_blocks: int = 0,
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        # Under mixed precision Keras would round the raw bands to 16 bits before they are normalised.
        super().__init__(name="fcn", autocast=False)
        self.margin = kernel_size - 1 + 2 * residual_blocks
        self._least_size = 0 if batch_norm else kernel_size
        self.bands = BandNormalisation(statistics)
        self.backbone = Encoder(filters, kernel_size, residual_blocks, batch_norm)
        if batch_norm:
            self.decoder = layers.ConvNorm(decoder_filters, kernel_size, name="decoder")
        else:
            self.decoder = tf_keras.layers.Conv2DTranspose(
                decoder_filters, kernel_size, activation="relu", name="decoder"
            )
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.head = tf_keras.layers.Conv2D(num_classes, 1, name="head")

    def call(self, bands: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        maps, size = self.bands(bands), tf.shape(bands)[1:3]
        # A convolution with no padding needs an input as large as its kernel.
        may_be_small = self._least_size and any((side or 0) < self._least_size for side in bands.shape[1:3])
        if may_be_small:
            missing = tf.maximum(self._least_size - size, 0)
            maps = tf.pad(maps, [[0, 0], [0, missing[0]], [0, missing[1]], [0, 0]])
            # TFLite's converter loses the number of bands in that padding.
            maps = tf.reshape(maps, [-1, size[0] + missing[0], size[1] + missing[1], bands.shape[3]])
        maps = self.decoder(self.backbone(maps, training=training), training=training)
        logits = self.head(self.dropout(maps, training=training))
        return {"logits": logits[:, : size[0], : size[1]] if may_be_small else logits}
