"""Detection of boxes in photographs."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Self

import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, auto
from official_ext.data import readers
from official_ext.data.examples import Examples
from official_ext.data.images.resizing import SizeLimit
from official_ext.decoders.factory import Shape, build_model
from official_ext.evaluation import detection_intervals, intervals, operating_point, thresholds
from official_ext.kinds import box_geometry
from official_ext.kinds.boxes import matching
from official_ext.losses.base import LossInputs, compute_loss, named_terms
from official_ext.tasks import Chosen, Example, InitCheckpoint, Loss, Request, Source, Task, boxes, plain_settings
from official_ext.tasks.base import auto_settings
from official_ext.tasks.boxes import letterbox
from official_ext.tasks.detection import anchor_free_head, anchor_head, config, decoding, detail, heads, limits, model  # noqa: F401
from official_ext.tasks.detection.grid import LEVELS
from official_ext.tasks.detection.pipeline import YoloPipeline


@task_factory.register_task_cls(config.DetectionTaskConfig)
class DetectionTask(Task):
    best_metric = "AP"
    label_kinds: kinds.Declared = (kinds.Boxes(),)
    output_kinds: kinds.Declared = (kinds.Boxes(),)
    inference_keys = ("nms",)
    score_directions = dict.fromkeys(boxes.SCORE_NAMES, "higher") | dict.fromkeys(
        ("unassigned_boxes", thresholds.FALSE_ALARMS), "lower"
    )

    def __init__(self, params: config.DetectionTaskConfig, *args: Any, **kwargs: Any) -> None:
        config.check(params)
        super().__init__(params, *args, **kwargs)
        self._size = tuple(params.model.input_size[:2])
        if params.nms.across_classes and self.output_kinds:  # Merging tiles then works across classes too.
            pairs = params.nms.overlapping_classes
            self.output_kinds = tuple(
                dataclasses.replace(kind, overlapping_classes=pairs) if isinstance(kind, kinds.Boxes) else kind
                for kind in self.output_kinds
            )

    def read_data(self, request: Request) -> Source:
        return readers.read(request, (kinds.Boxes(),), readers.BoxOptions(self.task_config.annotation_file))

    def size_limit(self) -> SizeLimit:
        return SizeLimit(math.ceil(max(self._size) * max(1, *self.task_config.augmentation.scale)), "longest")

    def object_sizes(self, example: Example) -> Iterable[float]:
        shares = box_geometry.areas(example["boxes"][~example["is_crowd"]])
        return [math.sqrt(share * math.prod(example["image"].shape[:2])) for share in shares.tolist()]

    def choose_settings(self, config: ExperimentConfig) -> dict[str, Chosen]:
        # Mosaics vary the stored features at each step, so detail is worth more than a second view.
        chosen, task = auto_settings.for_task(self, config, auto_settings.Needs(letterbox=True, views=1))
        return chosen | limits.choose(task, config)

    def for_scoring(self, *args: Any, **kwargs: Any) -> Self:
        task, limit = super().for_scoring(*args, **kwargs), self.task_config.nms.max_detections
        if (most := limits.most_objects(task, "validation")) > limit:
            log.warning(
                "An image has %d objects, but this model gives at most %d. Pass --params_override=%s=%d, to `predict`"
                " and `export` too.",
                most,
                limit,
                auto.MAX_DETECTIONS,
                limits.rows_for(most),
            )
        return task

    @functools.cached_property
    def _head(self) -> heads.DetectionHead:
        settings = self.task_config.model.head_config()
        head = heads.HEADS.require(settings.type, f"{heads.KEY}.type").part(settings, self.task_config)
        if not isinstance(head, heads.DetectionHead):
            raise UserError(f"{heads.KEY}.type: the head {settings.type} must subclass heads.DetectionHead.")
        return head

    def fit(self, examples: Examples) -> dict[str, Any]:
        if not self.dataset.classes:
            raise UserError("The data has no boxes and names no classes. Label it, or set task.data.classes.")
        for key in config.idle_augmentation(self.task_config):
            views = self.task_config.feature_cache.views
            log.warning("task.augmentation.%s has no effect while task.feature_cache.views is %d.", key, views)
        return self._head.fit(examples)

    def inherit_statistics(self, statistics: dict[str, Any], start: InitCheckpoint) -> dict[str, Any]:
        if not start.loads("head"):
            return statistics
        return self._head.inherit_statistics(statistics, start, self.dataset.classes)

    @functools.cached_property
    def grid(self) -> Any:
        return self._head.grid(self.info.statistics)

    def build_pipeline(self) -> YoloPipeline:
        assigner = self._head.assigner(self.grid, config.loss_config(self.task_config))
        return YoloPipeline(self._size, plain_settings(self.task_config.augmentation), assigner)

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        return letterbox.images_in(images, self._size, self.normalisation)

    def build_model(self) -> tf_keras.Model:
        settings, classes = self.task_config.model, len(self.info.classes)
        takes_image = getattr(settings.decoder_config(), "takes_image", False)
        assemble = functools.partial(model.Yolo, head=self._head.layer(classes), takes_image=takes_image)
        maps: list[Shape] = [(*(side // 2**level for side in self._size), None) for level in LEVELS]
        return build_model("yolo", settings, classes, assemble, maps, takes_image)

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: Any) -> dict[str, Loss]:
        inputs = LossInputs(labels, outputs, self.info.classes, self.grid)
        return named_terms(compute_loss(config.DetectionLossConfig, config.loss_config(self.task_config), inputs))

    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        found = decoding.in_image(*self._head.decode(self.grid, outputs), image_size, self._size)
        return boxes.suppress(*found, self.task_config.nms)

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {
            "matches": [boxes.match(example, prediction, self.num_tiles(example))],
            "pairs": [matching.pair(example, prediction)],
            "has_crowd": [bool(example["is_crowd"].any())],
        }

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        classes, across_classes = self.info.classes, self.task_config.nms.across_classes
        scores = boxes.coco_scores(sums["matches"], classes)
        if "pairs" not in sums:
            return scores
        min_score, has_crowd = sums.get(thresholds.MIN_SCORE, self.min_score), sums.get("has_crowd", ())
        return scores | operating_point.scores(sums["pairs"], classes, min_score, across_classes, has_crowd)

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        classes, pairs = self.info.classes, sums["pairs"]
        found = detection_intervals.coco_scores(sums["matches"], classes, draws) | detection_intervals.class_f1s(
            pairs, classes, draws
        )
        return found | operating_point.resample(pairs, draws, sums.get("has_crowd", ()))
