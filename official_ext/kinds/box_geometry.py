"""Geometry of upright boxes [n, 4]: top, left, bottom, right."""

import numpy as np

# The columns of a box that hold the x, and the y, of its four corners.
_CORNERS = np.array([[1, 3, 1, 3], [0, 0, 2, 2]])
NEAREST_DEPTH = 0.05
# Lets a whole box count as fully visible, despite rounding.
_VISIBILITY_SLACK = 1e-4
_ROWS_AT_ONCE = 128


def moved(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The upright boxes around the corners of `boxes`, once `matrix` [3, 3] has moved their (x, y, 1)."""
    points = np.ones((3, 4, len(boxes)))
    points[:2] = boxes.T[_CORNERS]
    x, y, depth = (matrix @ points.reshape(3, -1)).reshape(points.shape)
    # A corner beyond the horizon is sent far out of view, not round to the other side.
    corners = np.array([y, x]) / np.maximum(depth, NEAREST_DEPTH)
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)]).T


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def visible(boxes: np.ndarray, min_visibility: float, is_crowd: np.ndarray | bool) -> tuple[np.ndarray, np.ndarray]:
    """Boxes in fractions clipped to the image, and which to keep: those with enough of their area in view.

    A crowd is kept if any of it is in view, since it only marks where to ignore.
    """
    clipped = boxes.clip(0, 1).astype(np.float32)
    is_enough = areas(clipped) >= (min_visibility - _VISIBILITY_SLACK) * areas(boxes)
    return clipped, (areas(clipped) > 0) & (is_crowd | is_enough)


def iou(boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """[n, m] intersection over union. As in COCO, for a crowd among `others` it is over the box's own area."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    shared, own = sides.clip(0).prod(axis=2), areas(boxes)[:, None]
    union = np.where(is_crowd, own, own + areas(others) - shared)
    return np.asarray(shared / np.where(union > 0, union, 1))


def overlapping(boxes: np.ndarray, threshold: float) -> np.ndarray:
    """[pairs, 2]: the rows of each two boxes whose IoU is above `threshold`, the lower row first."""
    pairs, from_top = [np.zeros((0, 2), int)], np.argsort(boxes[:, 0])
    for start in range(0, len(boxes), _ROWS_AT_ONCE):  # In strips, since a photograph in tiles may have thousands.
        own = from_top[start : start + _ROWS_AT_ONCE]
        near = np.flatnonzero((boxes[:, 2] > boxes[own, 0].min()) & (boxes[:, 0] < boxes[own, 2].max()))
        rows, columns = np.nonzero((iou(boxes[own], boxes[near]) > threshold) & (own[:, None] < near))
        pairs.append(np.stack([own[rows], near[columns]], axis=1))
    return np.concatenate(pairs)
