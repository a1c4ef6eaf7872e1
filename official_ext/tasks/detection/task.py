"""Detection of boxes in photographs."""

import functools
import math
from typing import Any

import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.examples import Examples
from official_ext.data.formats import detection as formats
from official_ext.data.resizing import SizeLimit
from official_ext.decoders.factory import Shape, build_model
from official_ext.kinds import box_pairs
from official_ext.losses.factory import LossInputs, compute_loss, named_terms
from official_ext.tasks import (
    Example,
    InitCheckpoint,
    Loss,
    Request,
    Source,
    Task,
    bootstrap,
    boxes,
    plain_settings,
    thresholds,
)
from official_ext.tasks.boxes import annotations, letterbox, operating_point, resampling
from official_ext.tasks.detection import anchors, config, decoding, loss, model  # noqa: F401  (registers the loss)
from official_ext.tasks.detection.grid import LEVELS, Grid
from official_ext.tasks.detection.pipeline import YoloPipeline

_IMAGES_FOR_ANCHORS = 2000


@task_factory.register_task_cls(config.DetectionTaskConfig)
class DetectionTask(Task):
    best_metric = "AP"
    label_kinds = output_kinds = (kinds.Boxes(),)
    inference_keys = ("nms",)
    score_directions = dict.fromkeys(boxes.SCORE_NAMES, "higher") | {"unassigned_boxes": "lower"}

    def __init__(self, params: config.DetectionTaskConfig, *args: Any, **kwargs: Any) -> None:
        config.check(params)
        super().__init__(params, *args, **kwargs)
        self._size = tuple(params.model.input_size[:2])

    def read_data(self, request: Request) -> Source:
        return formats.read(request, annotation_file=self.task_config.annotation_file)

    def size_limit(self) -> SizeLimit:
        return SizeLimit(math.ceil(max(self._size) * max(1, *self.task_config.augmentation.scale)), "longest")

    def fit(self, examples: Examples) -> dict[str, Any]:
        settings = self.task_config
        if not self.dataset.classes:
            raise UserError("The data has no boxes and names no classes. Label it, or set task.data.classes.")
        if settings.model.anchors:
            return {"anchors": [list(anchor) for anchor in settings.model.anchors]}
        sizes = anchors.box_sizes(examples.sample(_IMAGES_FOR_ANCHORS), self._size)
        count = len(LEVELS) * settings.model.anchors_per_level
        return {"anchors": anchors.fit(sizes, count, settings.augmentation.scale, self._size)}

    def inherit_statistics(self, statistics: dict[str, Any], start: InitCheckpoint) -> dict[str, Any]:
        """A head predicts sizes relative to its anchors, so one that is kept needs them too."""
        if not start.loads("head"):
            return statistics
        if start.info is None:
            if not self.task_config.model.anchors:
                log.warning("The anchors of %s are unknown. If you have them, set task.model.anchors.", start.prefix)
            return statistics
        stored = start.info.statistics.get("anchors", [])
        if len(stored) != len(statistics["anchors"]) or set(start.info.classes).isdisjoint(self.dataset.classes):
            return statistics
        if not self.task_config.model.anchors:
            log.info("The anchors are those of task.init_checkpoint.")
            return {**statistics, "anchors": stored}
        if stored != statistics["anchors"]:
            log.warning("task.model.anchors are not those of task.init_checkpoint, so box sizes are learned again.")
        return statistics

    @functools.cached_property
    def grid(self) -> Grid:
        return Grid.of(self._size, self.info.statistics["anchors"])

    def build_pipeline(self) -> YoloPipeline:
        settings = self.task_config
        return YoloPipeline(self.grid, plain_settings(settings.augmentation), settings.losses.anchor_threshold)

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        return letterbox.images_in(images, self._size, self.normalisation)

    def build_model(self) -> tf_keras.Model:
        settings, classes = self.task_config.model, len(self.info.classes)
        assemble = functools.partial(model.Yolo, head=model.Head(classes, settings.anchors_per_level))
        maps: list[Shape] = [(*shape, None) for shape in self.grid.shapes.tolist()]
        return build_model("yolo", settings, classes, assemble, returns=maps)

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: Any) -> dict[str, Loss]:
        inputs = LossInputs(labels, outputs, self.info.classes, self.grid)
        return named_terms(compute_loss(config.DetectionLossConfig, self.task_config.losses, inputs))

    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        return boxes.suppress(*decoding.scored_boxes(self.grid, outputs, image_size), self.task_config.nms)

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {
            "matches": [boxes.match(example, prediction, self.num_tiles(example))],
            "pairs": [box_pairs.pair(example, prediction)],
            "truth": [annotations.truth_of(example)],
            "detections": [annotations.detections_of(example, prediction)],
        }

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        scores = boxes.coco_scores(sums["matches"], self.info.classes)
        return scores | (operating_point.scores(sums["pairs"], self.info.classes) if "pairs" in sums else {})

    def resample(self, sums: dict[str, Any], draws: bootstrap.Resamples) -> bootstrap.Resampled:
        at_best = thresholds.ratios(*draws.totals(operating_point.counts_at_best(sums["pairs"])).T)
        return resampling.average_precisions(sums["matches"], self.info.classes, draws) | at_best
