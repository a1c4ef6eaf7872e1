"""The labels of the keypoints' branch: each slot's pose, and a heatmap for each point. It needs no TensorFlow."""

import numpy as np

from official_ext.data.source import Example
from official_ext.kinds import Instances
from official_ext.tasks.detection.assigners import NO_OBJECT

IGNORED = -1
# A peak is a Gaussian with a deviation of one cell, about the point's exact place.
_WINDOW = np.indices((7, 7)).reshape(2, -1).T - 3
_LEAST_HEAT = 0.02


def _heatmaps(shape: np.ndarray, points: np.ndarray, known: np.ndarray, boxes: np.ndarray) -> Example:
    heat = np.zeros((*shape, points.shape[1]), np.float32)
    offsets = np.zeros((*shape, 2, points.shape[1]), np.float32)
    for top, left, bottom, right in np.rint(boxes[~known.any(axis=1)].clip(0, 1) * np.tile(shape, 2)).astype(int):
        heat[top:bottom, left:right] = IGNORED
    places = points[known][:, None] * shape - 0.5
    cells = np.rint(places).astype(int) + _WINDOW
    gaps, channels = places - cells, np.broadcast_to(np.nonzero(known)[1][:, None], cells.shape[:2])
    values = np.exp(-(gaps**2).sum(axis=2) / 2)
    kept = (values >= _LEAST_HEAT) & ((cells >= 0) & (cells < shape)).all(axis=2)
    order = np.argsort(values[kept], kind="stable")  # The nearest point is written last, and keeps the cell.
    (rows, columns), channels = cells[kept][order].T, channels[kept][order]
    heat[rows, columns, channels], offsets[rows, columns, :, channels] = values[kept][order], gaps[kept][order]
    return {"heatmaps": heat.reshape(shape.prod(), -1), "heatmap_offsets": offsets.reshape(shape.prod(), -1)}


def keypoint_targets(name: str, shape: np.ndarray, objects: Instances, slot_objects: np.ndarray) -> Example:
    """The labels of one input, whose heatmaps have `shape`. Along `2 * points`, every y comes before every x.

    Returns:
        slot_<name>: [slots, 2 * points], those of each slot's object, in fractions of the input.
        slot_<name>_known: [slots, points], 1 where the point is labelled and in view.
        heatmaps: [cells, points], from 0 to 1; IGNORED in an object with no labelled point.
        heatmap_offsets: [cells, 2 * points], from the centre of each cell near a point to that point, in cells.
    """
    points = objects[name][..., :2]
    known, count = np.asarray(((points >= 0) & (points <= 1)).all(axis=2)), points.shape[1]
    slots = np.flatnonzero(slot_objects != NO_OBJECT)
    poses, seen = (np.zeros((len(slot_objects), width), np.float32) for width in (2 * count, count))
    poses[slots] = np.nan_to_num(points).swapaxes(1, 2).reshape(len(points), 2 * count)[slot_objects[slots]]
    seen[slots] = known[slot_objects[slots]]
    return {f"slot_{name}": poses, f"slot_{name}_known": seen, **_heatmaps(shape, points, known, objects["boxes"])}
