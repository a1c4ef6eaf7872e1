"""The keypoints' branch. Each slot gives a rough pose, whose points then move to nearby peaks of heatmaps.

The pose says whose a point is, and the heatmaps where exactly it lies, as in CenterNet (Zhou et al., 2019).
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import ConvNorm, resize
from official_ext.common.logs import log
from official_ext.kinds import Instances, Keypoints, keypoints
from official_ext.losses import Loss, LossInputs
from official_ext.tasks import Example
from official_ext.tasks.base.init_checkpoint import Values
from official_ext.tasks.detection import heads, model
from official_ext.tasks.detection.grid import Grid
from official_ext.tasks.detection.losses import sigmoid_cross_entropy
from official_ext.tasks.keypoints import targets

Logits = Mapping[str, tf.Tensor]

# Of the points' names among a run's statistics.
NAMES = "keypoint_names"

_FIRST_HEAT = 0.01
# A slot's logit of 1 is this many of its cells.
_POSE_CELLS = 2
# A peak counts about a third as much at these shares of the box's longer side: from the rough point, which may be far
# off, and outside the box, where it is likely another object's.
_REACH, _REACH_OUTSIDE = 0.3, 0.08
# From the first of these merits of its best peak to the second, a point goes from its rough place to the peak's.
_FAINT, _CLEAR = 0.015, 0.025
# How many of a heatmap's cells may be chosen from. Each is compared with each row, for each point.
_CELLS_A_ROW, _FEWEST_CELLS, _MOST_PAIRS = 4, 64, 1 << 22
_TINY = 1e-12


class PoseLayer(model.BranchLayer):
    """Gives `slots` and `cells`, those of the finest level: [batch, either, every y, every x and every score]."""

    def __init__(self, names: Sequence[str], slots_per_cell: int, strides: Sequence[int], filters: int) -> None:
        points = len(names)
        super().__init__(3 * points, slots_per_cell, strides, filters, "keypoints")
        self._names = tuple(names)
        self.mix = ConvNorm(filters, name="mix")
        self.heatmaps = tf_keras.layers.Conv2D(
            3 * points,
            1,
            kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
            bias_initializer=tf_keras.initializers.Constant([0] * 2 * points + [math.log(_FIRST_HEAT)] * points),
            name="heatmaps",
        )

    def call(self, maps: Sequence[tf.Tensor], training: bool | None = None) -> Logits:
        hidden = [layer(each, training=training) for layer, each in zip(self.hidden, maps, strict=True)]
        # The coarse levels see the whole body, which tells a left paw from a right one.
        merged = hidden[-1]
        for finer in hidden[-2::-1]:
            merged = finer + resize(merged, finer.shape[1:3])
        poses = [layer(each) for layer, each in zip(self.predictors, hidden, strict=True)]
        cells = self.heatmaps(self.mix(merged, training=training))
        return {"slots": model.by_slot(poses, self._values), "cells": model.by_slot([cells], self._values)}

    def by_name(self, values: Values, statistics: Mapping[str, Any]) -> Values:
        """Another run's weights, with each point's outputs in its place here. A new point keeps its fresh ones."""
        stored, names = statistics.get(NAMES, self._names), self._names
        try:
            places = np.array(keypoints.places_among(names, stored))
        except ValueError:
            places = np.array([stored.index(name) if name in stored else -1 for name in names])
        if new := [name for name, place in zip(names, places, strict=True) if place < 0]:
            log.info("Keypoints are matched by name. New, with fresh weights: %s.", ", ".join(new))
        outputs = {id(each) for layer in (*self.predictors, self.heatmaps) for each in layer.weights}

        def moved(variable: tf.Variable, value: np.ndarray) -> np.ndarray:
            own = np.array(variable).reshape(-1, len(names))
            own[:, places >= 0] = value.reshape(-1, len(stored))[:, places[places >= 0]]
            return own.reshape(variable.shape)

        return [(path, each, moved(each, value) if id(each) in outputs else value) for path, each, value in values]


def _mean(values: tf.Tensor, weights: tf.Tensor, scale: float) -> Loss:
    return Loss(tf.reduce_sum(values, axis=[1, 2]), tf.reduce_sum(weights, axis=[1, 2]), scale)


def _rough_points(y: tf.Tensor, x: tf.Tensor, centres: tf.Tensor, strides: tf.Tensor) -> list[tf.Tensor]:
    """Slots' logits as y and x in input pixels."""
    return [centres[..., axis : axis + 1] + each * (_POSE_CELLS * strides) for axis, each in enumerate((y, x))]


def _beyond(places: tf.Tensor, first: tf.Tensor, last: tf.Tensor, rough: tf.Tensor) -> tf.Tensor:
    """How far they lie outside a box along one axis. It is grown to hold the rough point, as a tail may stick out."""
    return tf.nn.relu(tf.maximum(tf.minimum(first, rough) - places, places - tf.maximum(last, rough)))


def _weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values * weights, -1, keepdims=True) / (tf.reduce_sum(weights, -1, keepdims=True) + _TINY)


@dataclasses.dataclass(frozen=True)
class KeypointBranch(heads.Branch):
    """`values` is three times the number of points, and `cells` the rows and columns of the neck's finest map."""

    field: Keypoints
    cells: Sequence[int] = dataclasses.field(kw_only=True)

    def layer(self, grid: Grid) -> PoseLayer:
        return PoseLayer(self.field.names, grid.anchors.shape[1], grid.strides.tolist(), self.filters)

    def targets(self) -> Callable[[Instances, np.ndarray], Example]:
        return functools.partial(targets.keypoint_targets, self.field.name, np.array(self.cells))

    def _pose_losses(self, inputs: LossInputs) -> dict[str, Loss]:
        grid, labels, name = inputs.grid, inputs.labels, self.field.name
        y, x, presence = tf.split(inputs.logits["slots"], 3, axis=2)
        y, x = _rough_points(y, x, grid.slot_centres, grid.slot_strides[:, None])
        (true_y, true_x), known = tf.split(labels[f"slot_{name}"], 2, axis=2), labels[f"slot_{name}_known"]
        sides = tf.maximum(tf.reduce_max(labels["slot_boxes"][:, 2:], axis=1), grid.slot_strides)[..., None]
        errors = (tf.abs(y - true_y * grid.size[0]) + tf.abs(x - true_x * grid.size[1])) / sides
        is_labelled = tf.reduce_max(known, axis=2, keepdims=True)
        absences = tf.reduce_mean(sigmoid_cross_entropy(known, presence), axis=2, keepdims=True)
        return {"pose": _mean(errors * known, known, 3.0), "presence": _mean(absences * is_labelled, is_labelled, 0.5)}

    def _heatmap_losses(self, inputs: LossInputs) -> dict[str, Loss]:
        y, x, logits = tf.split(inputs.logits["cells"], 3, axis=2)
        (true_y, true_x), heat = tf.split(inputs.labels["heatmap_offsets"], 2, axis=2), inputs.labels["heatmaps"]
        wanted, counted = tf.nn.relu(heat), tf.cast(heat > targets.IGNORED, tf.float32)
        focal = sigmoid_cross_entropy(wanted, logits) * tf.square(tf.sigmoid(logits) - wanted) * counted
        # An image with no points counts as one cell, so that a batch of such images still learns the background.
        weight, near = tf.maximum(tf.reduce_sum(wanted, axis=[1, 2]), 1), tf.square(wanted)
        return {
            "heatmap": Loss(tf.reduce_sum(focal, axis=[1, 2]), weight, 10.0),
            "offset": _mean((tf.abs(y - true_y) + tf.abs(x - true_x)) * near, near, 1.0),
        }

    def loss(self, inputs: LossInputs) -> dict[str, Loss]:
        return self._pose_losses(inputs) | self._heatmap_losses(inputs)

    def _hottest_cells(self, logits: tf.Tensor, grid: Grid, rows: int) -> list[tf.Tensor]:
        """The y and x in input pixels that each points at, and its heat: each [batch, 1, points, cells]."""
        points, shape, stride = self.values // 3, grid.shapes[0], float(grid.strides[0])
        count = int(shape.prod())
        kept = min(count, max(_FEWEST_CELLS, min(_CELLS_A_ROW * rows, _MOST_PAIRS // (rows * points))))
        y, x, heat = tf.split(tf.transpose(tf.reshape(logits, [-1, count, 3 * points]), [0, 2, 1]), 3, axis=1)
        heat, cells = tf.math.top_k(heat, kept)
        cells += tf.reshape(tf.range(tf.shape(heat)[0] * points) * count, [-1, points, 1])
        centres = np.indices(shape, np.float32).reshape(2, -1) + 0.5
        places = [tf.gather(tf.reshape((own + centres[axis]) * stride, [-1]), cells) for axis, own in enumerate((y, x))]
        return [each[:, None] for each in (*places, tf.sigmoid(heat))]

    def decode(self, logits: Logits, found: heads.Detections) -> tf.Tensor:
        grid, size, stride = found.grid, np.array(found.grid.size, np.float32), float(found.grid.strides[0])
        own = found.gather(tf.reshape(logits["slots"], [-1, int(grid.starts[-1]), self.values]))
        y, x, presence = tf.split(own, 3, axis=2)
        strides = tf.gather(grid.slot_strides[:, None], found.slots)
        y, x = (each[..., None] for each in _rough_points(y, x, tf.gather(grid.slot_centres, found.slots), strides))

        # From here on, the axes are the batch, the rows, the points and the cells.
        cell_y, cell_x, heat = self._hottest_cells(logits["cells"], grid, found.slots.shape[1])
        origin, end = (tf.tile(found.to_image(tf.fill([2], corner)), [2]) for corner in (0.0, 1.0))
        boxes = (found.boxes - origin) / (end - origin) * np.tile(size, 2)
        top, left, bottom, right = tf.split(boxes[:, :, None], 4, axis=3)
        side = tf.maximum(bottom - top, right - left)
        apart = tf.square(cell_y - y) + tf.square(cell_x - x)
        outside = tf.square(_beyond(cell_y, top, bottom, y)) + tf.square(_beyond(cell_x, left, right, x))
        reaches = [tf.square(tf.maximum(share * side, stride)) for share in (_REACH, _REACH_OUTSIDE)]
        remoteness = 1 + apart / reaches[0] + outside / reaches[1]
        merits = heat / (remoteness * tf.sqrt(remoteness))
        best = tf.reduce_max(merits, axis=3, keepdims=True)
        is_best = tf.cast(merits >= best, tf.float32)
        best_y, best_x, peak = (_weighted_mean(each, is_best) for each in (cell_y, cell_x, heat))
        # The cells that point at the same place vote, so it matters little which of them is the best.
        agreement = tf.nn.relu(1 - (tf.square(cell_y - best_y) + tf.square(cell_x - best_x)) / stride**2)
        votes = agreement * tf.square(heat / (peak + _TINY))
        trust = tf.clip_by_value((best - _FAINT) / (_CLEAR - _FAINT), 0.0, 1.0)
        y, x = (rough + trust * (_weighted_mean(cell, votes) - rough) for rough, cell in ((y, cell_y), (x, cell_x)))
        scores = tf.sqrt(tf.sigmoid(presence)[..., None] * tf.maximum(trust * peak, _FAINT))
        return tf.concat([tf.clip_by_value(found.to_image(tf.concat([y, x], 3) / size), 0.0, 1.0), scores], axis=3)
