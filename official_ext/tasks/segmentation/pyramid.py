"""Pyramid pooling (Zhao et al., 2017)."""

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import layers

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
