"""A small fully convolutional network for rasters, with the training bands' statistics inside it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import layers, resnet
from official_ext.common.logs import log
from official_ext.data.images import rasters

# The logarithm is linear below this share of a band's typical value, so zero and negative values are safe.
_LINEAR_SHARE = 0.05
_NAMES = ("band_mean", "band_deviation", "log_knee", "log_mean", "log_deviation")


def _moments(images: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each band's mean and deviation over the pixels that have no gap."""
    count, sums = 0, np.zeros((2, 1))
    for image in images:
        pixels = image.reshape(-1, image.shape[2]).astype(np.float64)
        pixels = pixels[np.isfinite(pixels).all(axis=1)]
        count, sums = count + len(pixels), sums + np.stack([pixels.sum(axis=0), np.square(pixels).sum(axis=0)])
    mean, square = sums / max(count, 1)
    deviation = np.sqrt(np.maximum(square - np.square(mean), 0))
    return mean, np.where(deviation > 1e-6 * np.abs(mean), deviation, 1.0)


def statistics(images: Any, logarithm: bool) -> dict[str, list[float]]:
    """`images` is called for each pass, and yields the training images."""
    mean, deviation = _moments(images())
    found = {"band_mean": mean, "band_deviation": deviation}
    if logarithm:
        knee = found["log_knee"] = _LINEAR_SHARE * np.hypot(mean, deviation)
        logs = (np.sign(image) * np.log1p(np.abs(image) / knee) for image in images())
        found["log_mean"], found["log_deviation"] = _moments(logs)
    return {name: values.tolist() for name, values in found.items()}


def inherited(own: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The statistics for a backbone that was trained with `stored`: those, unless they cannot suit this data."""
    if len(stored.get("band_mean", ())) != len(own["band_mean"]):
        return own  # Loading the weights will name the mismatch.
    if ("log_knee" in stored) != ("log_knee" in own):
        cause = "its run had another task.model.log_bands."
    elif warnings := rasters.range_warnings(np.hypot(own["band_mean"], own["band_deviation"]), stored):
        cause = f"this data is on another scale: {warnings[0]}"
    else:
        log.info("The band statistics are those of task.init_checkpoint.")
        return {**own, **{name: stored[name] for name in _NAMES if name in stored}}
    log.warning("The band statistics are this data's own, not those of task.init_checkpoint, because %s", cause)
    return own


class BandNormalisation(tf_keras.layers.Layer):
    """Brings each band to zero mean and unit deviation. A pixel with a gap becomes the mean."""

    def __init__(self, found: dict[str, Any]) -> None:
        # Raw values overflow float16.
        super().__init__(name="bands", dtype="float32")
        prefix = "log" if "log_knee" in found else "band"
        self._knee = np.float32(found["log_knee"]) if "log_knee" in found else None
        self._mean, self._deviation = np.float32(found[f"{prefix}_mean"]), np.float32(found[f"{prefix}_deviation"])

    def call(self, bands: tf.Tensor) -> tf.Tensor:
        # A comparison is false for NaN in every runtime; not all have is_finite.
        known = tf.reduce_all(tf.abs(bands) < np.finfo(np.float32).max, axis=-1, keepdims=True)
        bands = tf.where(known, bands, 0.0)
        if self._knee is not None:
            bands = tf.sign(bands) * tf.math.log(1 + tf.abs(bands) / self._knee)
        return tf.where(known, (bands - self._mean) / self._deviation, 0.0)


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
