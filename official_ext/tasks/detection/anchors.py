"""Fits anchors to a data set's boxes."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from official_ext.data.images import resizing
from official_ext.tasks import Example

_DRAWS = 5000
# Spreads the anchors where there are fewer distinct boxes than anchors.
_JITTER = 0.1
_STOP = (cv2.TERM_CRITERIA_MAX_ITER, 50, 0.0)


def box_sizes(examples: Iterable[Example], size: Sequence[int]) -> np.ndarray:
    """[boxes, 2]: the width and height of each object, once letterboxed to `size`."""
    boxes = [resizing.boxes_in(each["boxes"][~each["is_crowd"]], each["image"].shape, size) for each in examples]
    corners = np.concatenate(boxes)
    return (corners[:, 2:] - corners[:, :2])[:, ::-1]


def fit(sizes: np.ndarray, count: int, zoom: Sequence[float], size: Sequence[int]) -> list[list[float]]:
    """`count` anchors as [width, height], smallest first: k-means on log sizes, as training's zoom varies them.

    They depend on the boxes alone, not on the run's seed. With no boxes they are squares from small to large.
    """
    if not len(sizes):
        return [[round(side, 1)] * 2 for side in np.geomspace(min(size) / 32, min(size) * 0.75, count).tolist()]
    rng = np.random.default_rng(0)
    logs = np.log(np.maximum(rng.choice(sizes, _DRAWS), 1))
    logs += rng.uniform(np.log(min(zoom)), np.log(max(zoom)), (_DRAWS, 1)) + rng.normal(0, _JITTER, logs.shape)
    logs = np.minimum(logs, np.log([size[1], size[0]]))
    logs = logs[np.argsort(logs.sum(axis=1), kind="stable")].astype(np.float32)
    by_area = (np.arange(_DRAWS) * count // _DRAWS).astype(np.int32)[:, None]
    centres = np.asarray(cv2.kmeans(logs, count, by_area, _STOP, 1, cv2.KMEANS_USE_INITIAL_LABELS)[2], np.float64)
    return np.exp(centres[np.argsort(centres.sum(axis=1))]).round(1).tolist()
