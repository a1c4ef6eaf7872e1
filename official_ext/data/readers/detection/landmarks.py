"""Tells a YOLO line of a box and its keypoints from one of a polygon, where no `kpt_shape` says which it is."""

from collections.abc import Sequence

import numpy as np

POLYGON, KEYPOINTS, UNSURE = "polygon", "keypoints", "unsure"
# How far a keypoint may lie outside its box, as a share of the box's side; and a box outside the image.
_BOX_SLACK, _IMAGE_SLACK = 0.15, 0.02
_MOST_LINES, _SOME_LINES = 0.8, 0.25


def _fits_box(values: np.ndarray, points: np.ndarray) -> bool:
    centre, sides = values[:2], values[2:4]
    # A keypoint that was not marked is at 0 or -1.
    marked = points[(points > 0).any(axis=1)]
    is_in_image = (np.abs(centre - 0.5) + sides / 2 <= 0.5 + _IMAGE_SLACK).all()
    return bool(is_in_image and (np.abs(marked - centre) <= sides * (0.5 + _BOX_SLACK)).all())


def _is_outline(values: np.ndarray) -> bool:
    import shapely

    return bool(values.min() > -1 and shapely.LinearRing(values.reshape(-1, 2)).is_simple)


def _is_parallelogram(values: np.ndarray) -> bool:
    return len(values) == 8 and np.allclose(values[0:2] + values[4:6], values[2:4] + values[6:8], atol=1e-3)


def reading(lines: Sequence[Sequence[float]]) -> str:
    """What a data set's lines of more than five numbers are. Keypoints are as many on every line, and in their box."""
    if len({len(line) for line in lines}) != 1:
        return POLYGON
    rows = np.array(lines)
    extra = rows[:, 4:]
    # Each keypoint may come with its visibility: 0, 1 or 2.
    if extra.shape[1] % 3 == 0 and np.isin(extra[:, 2::3], (-1, 0, 1, 2)).all() and (rows[:, 2:4] > 0).all():
        fitting = [_fits_box(row, row[4:].reshape(-1, 3)[:, :2]) for row in rows]
        if extra.max() == 2 or extra.shape[1] % 2 or np.mean(fitting) >= _MOST_LINES:
            return KEYPOINTS
    if extra.shape[1] % 2 or np.mean([_fits_box(row, row[4:].reshape(-1, 2)) for row in rows]) < _MOST_LINES:
        return POLYGON
    if np.mean([not _is_outline(row) for row in rows]) >= _SOME_LINES:
        return KEYPOINTS
    return POLYGON if all(map(_is_parallelogram, rows)) else UNSURE
