"""PSPNet and its pyramid pooling (Zhao et al., 2017)."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones import coarsest, layers

GRIDS = (1, 2, 3, 6)


def _cell_means(length: int, cells: int) -> np.ndarray:
    """[cells, length]: each row averages one cell. Cells overlap where they do not divide the length."""
    weights = np.zeros((cells, length), np.float32)
    for cell in range(cells):
        start, end = cell * length // cells, -(-(cell + 1) * length // cells)
        weights[cell, start:end] = 1 / (end - start)
    return weights


def pool_to_grid(maps: tf.Tensor, cells: int) -> tf.Tensor:
    """Adaptive average pooling, which TensorFlow lacks, as one matrix product."""
    _, height, width, channels = maps.shape
    means = np.kron(_cell_means(height, cells), _cell_means(width, cells))
    pooled = tf.matmul(tf.cast(means[None], maps.dtype), tf.reshape(maps, [-1, height * width, channels]))
    return tf.reshape(pooled, [-1, cells, cells, channels])


class PyramidPooling(tf_keras.layers.Layer):
    """Joins the features with their averages over coarser and coarser grids."""

    def __init__(self, filters: int, name: str = "pyramid") -> None:
        super().__init__(name=name)
        self.grids = [layers.ConvNorm(filters, 1, name=f"grid{cells}") for cells in GRIDS]

    def call(self, maps: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        pooled = [
            layer(pool_to_grid(maps, cells), training=training) for cells, layer in zip(GRIDS, self.grids, strict=True)
        ]
        return tf.concat([maps, *(layers.resize(each, maps.shape[1:3]) for each in pooled)], axis=-1)


class PSPNet(tf_keras.Model):
    """Returns `logits` at the resolution of the backbone's last stage: 1/8 if that is dilated."""

    def __init__(
        self, backbone: tf_keras.layers.Layer, num_classes: int, pyramid_filters: int = 128, dropout: float = 0.0
    ) -> None:
        super().__init__(name="pspnet")
        self.backbone = backbone
        self.decoder = PyramidPooling(pyramid_filters, name="decoder")
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.head = tf_keras.layers.Conv2D(num_classes, 1, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        levels = self.backbone(images, training=training)
        features = self.decoder(coarsest(levels), training=training)
        return {"logits": self.head(self.dropout(features, training=training))}


@dataclasses.dataclass
class PSPNetConfig(decoders.SegmentationDecoderConfig):
    """PSPNet."""

    model_keys = ("pyramid_filters",)


@decoders.register("pspnet", PSPNetConfig)
def build_pspnet(config: PSPNetConfig, inputs: decoders.DecoderInputs) -> PSPNet:
    return PSPNet(inputs.backbone, inputs.num_classes, inputs.model.pyramid_filters, inputs.model.dropout)
