"""The head that predicts boxes relative to anchors, after Scaled-YOLOv4 (Wang et al., 2021)."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
import tensorflow as tf

from official_ext.common.logs import log
from official_ext.data.examples import Examples
from official_ext.data.images import resizing
from official_ext.tasks import Example, InitCheckpoint
from official_ext.tasks.detection import assigners, heads, model
from official_ext.tasks.detection.config import AnchorHeadConfig
from official_ext.tasks.detection.grid import Grid

_IMAGES_FOR_ANCHORS = 2000
_DRAWS = 5000
# Spreads the anchors where there are fewer distinct boxes than anchors.
_JITTER = 0.1
_STOP = (cv2.TERM_CRITERIA_MAX_ITER, 50, 0.0)


def _box_sizes(examples: Iterable[Example], size: Sequence[int]) -> np.ndarray:
    """[boxes, 2]: the width and height of each object, once letterboxed to `size`."""
    boxes = [resizing.boxes_in(each["boxes"][~each["is_crowd"]], each["image"].shape, size) for each in examples]
    corners = np.concatenate(boxes)
    return (corners[:, 2:] - corners[:, :2])[:, ::-1]


def fit_anchors(sizes: np.ndarray, count: int, zoom: Sequence[float], size: Sequence[int]) -> list[list[float]]:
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


@heads.register("anchor", AnchorHeadConfig)
class AnchorHead(heads.DetectionHead):
    def fit(self, examples: Examples) -> dict[str, Any]:
        settings = self.task_config
        if settings.model.anchors:
            return {"anchors": [list(anchor) for anchor in settings.model.anchors]}
        sizes = _box_sizes(examples.sample(_IMAGES_FOR_ANCHORS), self.size)
        count = len(self.strides) * settings.model.anchors_per_level
        return {"anchors": fit_anchors(sizes, count, settings.augmentation.scale, self.size)}

    def inherit_statistics(
        self, statistics: dict[str, Any], start: InitCheckpoint, classes: list[str]
    ) -> dict[str, Any]:
        """It predicts sizes relative to its anchors, so weights that are kept need them too."""
        given = self.task_config.model.anchors
        if start.info is None:
            if not given:
                log.warning("The anchors of %s are unknown. If you have them, set task.model.anchors.", start.prefix)
            return statistics
        stored = start.info.statistics.get("anchors", [])
        if len(stored) != len(statistics["anchors"]) or set(start.info.classes).isdisjoint(classes):
            return statistics
        if not given:
            log.info("The anchors are those of task.init_checkpoint.")
            return {**statistics, "anchors": stored}
        if stored != statistics["anchors"]:
            log.warning("task.model.anchors are not those of task.init_checkpoint, so box sizes are learned again.")
        return statistics

    def grid(self, statistics: dict[str, Any]) -> Grid:
        return Grid.of(self.size, self.strides, statistics["anchors"])

    def assigner(self, grid: Grid, losses: Any) -> heads.Assigner:
        return functools.partial(assigners.anchor_targets, grid, threshold=losses.anchor_threshold)

    def layer(self, num_classes: int) -> model.Head:
        return model.Head(num_classes, self.task_config.model.anchors_per_level, strides=self.strides)

    def decode(self, grid: Grid, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = grid.with_static_slots(logits)
        scores = tf.sigmoid(logits[..., 4:5]) * tf.sigmoid(logits[..., 5:])
        return grid.corners(logits[..., :4]), scores
