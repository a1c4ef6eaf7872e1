"""Statistics of the training bands, and the layer that applies them inside the model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.common.logs import log
from official_ext.data import ranges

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
    elif warnings := ranges.range_warnings(np.hypot(own["band_mean"], own["band_deviation"]), stored):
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
