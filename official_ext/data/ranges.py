"""Notices a raster whose values are on another scale than the training data's. It needs no TensorFlow."""

from typing import Any

import numpy as np

# Scenes differ in brightness a few times over; units differ a hundred times or more.
_SUSPECT_RATIO = 30


def range_warnings(image: np.ndarray, statistics: dict[str, Any]) -> list[str]:
    """`statistics` are a run's, with `band_mean` and `band_deviation`."""
    values = image[np.isfinite(image)].astype(np.float64)
    if "band_mean" not in statistics or not values.any():
        return []
    found = float(np.sqrt(np.mean(np.square(values))))
    trained = float(np.sqrt(np.mean(np.square(statistics["band_mean"]) + np.square(statistics["band_deviation"]))))
    if 1 / _SUSPECT_RATIO < found / trained < _SUSPECT_RATIO:
        return []
    return [
        f"its values are about {found:.3g}, but the model was trained on values of about {trained:.3g}."
        " If the units differ, set task.scale and task.offset to convert them."
    ]
