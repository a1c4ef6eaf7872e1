"""The head that predicts, at each cell, the distances to a box's sides and a score for each class."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.tasks.detection import assigners, heads, model
from official_ext.tasks.detection.config import AnchorFreeHeadConfig
from official_ext.tasks.detection.grid import PointGrid, level_name

_FIRST_SCORE = 0.01
# The first boxes are about four cells across: their bins peak this far along the range, with this deviation.
_FIRST_PLACE, _FIRST_SPREAD = 0.3, 0.25


class Predictors(tf_keras.layers.Layer):
    """Gives [batch, slots, 4 * bins + classes] logits: the top's, left's, bottom's and right's, then the classes'."""

    def __init__(self, num_classes: int, bins: int, strides: Sequence[int], name: str = "head") -> None:
        super().__init__(name=name)
        self._box_values = 4 * bins
        side = [-(((place / (bins - 1) - _FIRST_PLACE) / _FIRST_SPREAD) ** 2) / 2 for place in range(bins)]
        prior = [*side * 4, *[math.log(_FIRST_SCORE)] * num_classes]
        self.points = [
            tf_keras.layers.Conv2D(
                len(prior),
                1,
                kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
                bias_initializer=tf_keras.initializers.Constant(prior),
                name=level_name(stride),
            )
            for stride in strides
        ]

    def channel_names(self, classes: Sequence[str]) -> list[int | str]:
        """A name for each output channel, by which `task.init_checkpoint` matches it."""
        return [*range(self._box_values), *classes]

    def call(self, maps: Sequence[tf.Tensor]) -> tf.Tensor:
        levels = [predictor(each) for predictor, each in zip(self.points, maps, strict=True)]
        return model.by_slot(levels, self.points[0].filters)


@heads.register("anchor_free", AnchorFreeHeadConfig)
class AnchorFreeHead(heads.DetectionHead):
    def grid(self, statistics: dict[str, Any]) -> PointGrid:
        return PointGrid.with_bins(self.size, self.strides, self.settings.bins)

    def assigner(self, grid: PointGrid, losses: Any) -> heads.Assigner:
        return functools.partial(assigners.anchor_free_targets, grid, max_boxes=self.settings.max_boxes)

    def layer(self, num_classes: int) -> Predictors:
        return Predictors(num_classes, self.settings.bins, self.strides)

    def decode(self, grid: PointGrid, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits, classes = grid.with_static_slots(logits), 4 * grid.bins
        return grid.corners(logits[..., :classes]), tf.sigmoid(logits[..., classes:])
