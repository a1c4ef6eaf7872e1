"""The head that predicts boxes relative to anchors, after Scaled-YOLOv4 (Wang et al., 2021)."""

import functools
from typing import Any

import tensorflow as tf

from official_ext.common.logs import log
from official_ext.data.examples import Examples
from official_ext.tasks import InitCheckpoint
from official_ext.tasks.detection import anchors, assign, decoding, heads, loss, model  # noqa: F401  (registers the loss)
from official_ext.tasks.detection.config import AnchorHeadConfig
from official_ext.tasks.detection.grid import LEVELS, Grid

_IMAGES_FOR_ANCHORS = 2000


@heads.register("anchor", AnchorHeadConfig)
class AnchorHead(heads.DetectionHead):
    def fit(self, examples: Examples) -> dict[str, Any]:
        settings = self.task_config
        if settings.model.anchors:
            return {"anchors": [list(anchor) for anchor in settings.model.anchors]}
        sizes = anchors.box_sizes(examples.sample(_IMAGES_FOR_ANCHORS), self.size)
        count = len(LEVELS) * settings.model.anchors_per_level
        return {"anchors": anchors.fit(sizes, count, settings.augmentation.scale, self.size)}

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
        return Grid.of(self.size, statistics["anchors"])

    def assigner(self, grid: Grid, losses: Any) -> heads.Assigner:
        return functools.partial(assign.targets, grid, threshold=losses.anchor_threshold)

    def layer(self, num_classes: int) -> model.Head:
        return model.Head(num_classes, self.task_config.model.anchors_per_level)

    def decode(self, grid: Grid, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = decoding.with_slots(grid, logits)
        scores = tf.sigmoid(logits[..., 4:5]) * tf.sigmoid(logits[..., 5:])
        return decoding.corners(*grid.decode(logits[..., :4])), scores
