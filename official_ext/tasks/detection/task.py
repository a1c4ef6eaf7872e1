"""Detection of boxes in photographs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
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
from official_ext.kinds.dispatch import boxes_kind
from official_ext.losses.base import LossInputs, compute_loss, named_terms
from official_ext.losses.classification import class_weights
from official_ext.losses.pixels import balanced_weights
from official_ext.tasks import Chosen, Example, InitCheckpoint, Loss, Request, Source, Task, boxes, plain_settings
from official_ext.tasks.base import auto_settings
from official_ext.tasks.boxes import letterbox
from official_ext.tasks.detection import (  # noqa: F401  (they register their parts)
    anchor_free_head,
    anchor_head,
    config,
    detail_neck,
    heads,
    limits,
    losses,
    model,
    side_refinement,
)
from official_ext.tasks.detection.pipeline import YoloPipeline

_FIELD_SCORES = ("AP", "AP50")


@task_factory.register_task_cls(config.DetectionTaskConfig)
class DetectionTask(Task):
    """For a further field of the objects, a subclass names it in both of the kinds, and gives it one of `branches`."""

    best_metric = "AP"
    branches: Sequence[heads.Branch] = ()
    label_kinds: kinds.Declared = (kinds.Boxes(),)
    output_kinds: kinds.Declared = (kinds.Boxes(),)
    inference_keys: Sequence[str] = ("nms",)
    score_directions = dict.fromkeys(boxes.SCORE_NAMES, "higher") | dict.fromkeys(
        ("unassigned_boxes", thresholds.FALSE_ALARMS), "lower"
    )

    def __init__(self, params: config.DetectionTaskConfig, *args: Any, **kwargs: Any) -> None:
        config.check(params)
        super().__init__(params, *args, **kwargs)
        self._size = tuple(params.model.input_size[:2])
        self._refines_sides = getattr(params.model.head, "refine_sides", False)
        self._fields = [branch.field for branch in self.branches]
        for name in ("label_kinds", "output_kinds"):
            if missing := [field.name for field in self._fields if field not in boxes_kind(getattr(self, name)).fields]:
                raise UserError(
                    f"The task has a branch for '{missing[0]}'. Add that to the Boxes' `fields` in its `{name}`."
                )
        self._scored_fields = [field for field in self._fields if field.has_similarity]
        if params.nms.across_classes and self.output_kinds:  # Merging tiles then works across classes too.
            pairs = params.nms.overlapping_classes
            self.output_kinds = tuple(
                dataclasses.replace(kind, overlapping_classes=pairs) if isinstance(kind, kinds.Boxes) else kind
                for kind in self.output_kinds
            )

    def read_data(self, request: Request) -> Source:
        wanted = kinds.Boxes(fields=boxes_kind(self.label_kinds).fields)
        return readers.read(request, (wanted,), readers.BoxOptions(self.task_config.annotation_file))

    def size_limit(self) -> SizeLimit:
        return SizeLimit(math.ceil(max(self._size) * max(1, *self.task_config.augmentation.scale)), "longest")

    def object_sizes(self, example: Example) -> Iterable[float]:
        shares = box_geometry.areas(example["boxes"][~example["is_crowd"]])
        return [math.sqrt(share * math.prod(example["image"].shape[:2])) for share in shares.tolist()]

    def choose_settings(self, config: ExperimentConfig) -> dict[str, Chosen]:
        # Mosaics vary the stored features at each step, so detail is worth more than a second view.
        chosen, task = auto_settings.for_task(self, config, auto_settings.Needs(letterbox=True, views=1))
        return chosen | limits.choose(task, config) | limits.for_large_objects(self, config, bool(task.tiler))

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
        settings = self.task_config.model.head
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
        counts = [examples.summary.class_counts[index] for index in range(len(self.dataset.classes))]
        weights = class_weights(getattr(self.task_config.losses, "class_weights", None), counts, balanced_weights)
        return self._head.fit(examples) | ({"class_weights": weights} if weights else {})

    def inherit_statistics(self, statistics: dict[str, Any], start: InitCheckpoint) -> dict[str, Any]:
        if not start.loads("head"):
            return statistics
        return self._head.inherit_statistics(statistics, start, self.dataset.classes)

    @functools.cached_property
    def grid(self) -> Any:
        return self._head.grid(self.info.statistics)

    def build_pipeline(self) -> YoloPipeline:
        assigner = self._head.assigner(self.grid, config.loss_config(self.task_config))
        augmentation, field_targets = (
            plain_settings(self.task_config.augmentation),
            [each.targets() for each in self.branches],
        )
        return YoloPipeline(self._size, augmentation, assigner, self.label_kinds, field_targets)

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        return letterbox.images_in(images, self._size, self.normalisation)

    def build_model(self) -> tf_keras.Model:
        settings, classes = self.task_config.model, len(self.info.classes)
        takes_image = getattr(settings.decoder_config(), "takes_image", False)
        head, branches = self._head.layer(classes), {each.field.name: each.layer(self.grid) for each in self.branches}
        if self._refines_sides:
            branches[side_refinement.NAME] = side_refinement.Foreground()
        assemble = functools.partial(model.Yolo, head=head, takes_image=takes_image, branches=branches)
        maps: list[Shape] = [(*(side // stride for side in self._size), None) for stride in settings.strides]
        return build_model("yolo", settings, classes, assemble, maps, takes_image)

    def _head_logits(self, outputs: Any) -> tf.Tensor:
        return outputs[model.LOGITS] if self.branches or self._refines_sides else outputs

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: Any) -> dict[str, Loss]:
        weights = self.info.statistics.get("class_weights")
        inputs = LossInputs(labels, self._head_logits(outputs), self.info.classes, self.grid, weights)
        fits = [each.quality(dataclasses.replace(inputs, logits=outputs[each.field.name])) for each in self.branches]
        inputs = dataclasses.replace(inputs, quality=next((each for each in fits if each is not None), None))
        terms = named_terms(compute_loss(config.DetectionLossConfig, config.loss_config(self.task_config), inputs))
        for branch in self.branches:
            name = branch.field.name
            own = branch.loss(dataclasses.replace(inputs, logits=outputs[name]))
            parts = {f"{name}_{part}": term for part, term in own.items()} if isinstance(own, dict) else {name: own}
            terms |= {f"loss/{part}": term for part, term in parts.items()}
        if self._refines_sides:
            stride = self.task_config.model.strides[0]
            terms["loss/sides"] = side_refinement.loss(outputs[side_refinement.NAME], labels, stride)
        return terms

    def suppress(self, corners: tf.Tensor, scores: tf.Tensor, outputs: Any) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """As `boxes.suppress_with_indices`. A subclass may go by a branch's `outputs` instead."""
        return boxes.suppress_with_indices(corners, scores, self.task_config.nms)

    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        scored = letterbox.boxes_out(*self._head.decode(self.grid, self._head_logits(outputs)), image_size, self._size)
        served, slots = self.suppress(*scored, outputs)
        if self._refines_sides:
            foreground, kept = outputs[side_refinement.NAME], served["detection_boxes"]
            served["detection_boxes"] = side_refinement.refined(foreground, kept, image_size, self._size)
        for branch in self.branches:
            found = heads.Detections(self.grid, slots, served["detection_boxes"], image_size, dict(served))
            values = branch.decode(outputs[branch.field.name], found)
            is_real = tf.range(self.task_config.nms.max_detections) < served["num_detections"][:, None]
            is_real = tf.cast(is_real, values.dtype)[(..., *[None] * (values.shape.rank - 2))]
            served[branch.field.output_name] = values * is_real
        return served

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        match = functools.partial(boxes.match, example, prediction, self.num_tiles(example))
        return {
            "matches": [match()],
            **{f"{field.name}_matches": [match(field)] for field in self._scored_fields},
            "pairs": [matching.pair(example, prediction, self._scored_fields)],
            "has_crowd": [bool(example["is_crowd"].any())],
        }

    def _field_scores(self, sums: dict[str, Any], scores_of: Callable[[list[boxes.Matches]], Any]) -> dict[str, Any]:
        """Such as `tip_AP`: by each further field's own similarity."""
        by_field = {field.score_name: scores_of(sums[f"{field.name}_matches"]) for field in self._scored_fields}
        return {f"{field}_{name}": scores[name] for field, scores in by_field.items() for name in _FIELD_SCORES}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        classes, across_classes = self.info.classes, self.task_config.nms.across_classes
        coco_scores = functools.partial(boxes.coco_scores, classes=classes)
        scores = coco_scores(sums["matches"]) | self._field_scores(sums, coco_scores)
        if "pairs" not in sums:
            return scores
        min_score, has_crowd = sums.get(thresholds.MIN_SCORE, self.min_score), sums.get("has_crowd", ())
        return scores | operating_point.scores(sums["pairs"], classes, min_score, across_classes, has_crowd)

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        classes, pairs = self.info.classes, sums["pairs"]
        coco_scores = functools.partial(detection_intervals.coco_scores, classes=classes, draws=draws)
        found = coco_scores(sums["matches"]) | self._field_scores(sums, coco_scores)
        found |= detection_intervals.class_f1s(pairs, classes, draws)
        return found | operating_point.resample(pairs, draws, sums.get("has_crowd", ()))
