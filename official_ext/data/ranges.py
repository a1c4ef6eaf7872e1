"""Notices a raster whose values are on another scale than the training data's. It needs no TensorFlow."""

from typing import Any

import numpy as np

from official_ext.data.source import BadFileError

# Optical scenes differ in brightness a few times over, and radar over calm water up to about 150 times.
# Units differ 255 or 10,000 times.
_SUSPECT_RATIO, _OTHER_UNITS_RATIO = 30, 200


def _mismatch(image: np.ndarray, statistics: dict[str, Any], least_ratio: float) -> str | None:
    # Zeros often stand for no data, at the rim of a scene.
    values = image[np.isfinite(image) & (image != 0)].astype(np.float64)
    if "band_mean" not in statistics or not values.size:
        return None
    found = float(np.sqrt(np.mean(np.square(values))))
    trained = float(np.sqrt(np.mean(np.square(statistics["band_mean"]) + np.square(statistics["band_deviation"]))))
    if 1 / least_ratio < found / trained < least_ratio:
        return None
    return (
        f"its values are about {found:.3g}, but the model was trained on values of about {trained:.3g}."
        " If the units differ, set task.scale and task.offset to convert them."
    )


def range_warnings(image: np.ndarray, statistics: dict[str, Any]) -> list[str]:
    """`statistics` are a run's, with `band_mean` and `band_deviation`."""
    return list(filter(None, [_mismatch(image, statistics, _SUSPECT_RATIO)]))


def require_same_units(name: str, image: np.ndarray, statistics: dict[str, Any]) -> None:
    if problem := _mismatch(image, statistics, _OTHER_UNITS_RATIO):
        raise BadFileError(name, problem)
