"""What every task that labels pixels shares: its loss, its scores and its outputs."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import tensorflow as tf
import tf_keras

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.examples import Examples
from official_ext.data.mask_pipeline import MaskPipeline
from official_ext.data.resizing import SizeLimit
from official_ext.losses import LossInputs, PixelLossConfig, pixels
from official_ext.losses.factory import compute_loss, named_terms
from official_ext.tasks import Example, Loss, Task, bootstrap, confusion
from official_ext.tasks.pixels import scores, upsampling

_MOST_CLASSES = 1000


@functools.cache
def _warn_if_set(auxiliary_weight: float) -> None:
    if auxiliary_weight not in (0, PixelLossConfig.auxiliary_weight):
        log.warning("task.losses.auxiliary_weight=%g has no effect: the model has no auxiliary head.", auxiliary_weight)


class PixelTask(Task):
    """For a model that returns `logits`, at any resolution. Scores are taken at each mask's own."""

    best_metric = "mean_iou"
    output_kinds = (kinds.Mask(),)
    score_directions = scores.DIRECTIONS
    first_dice_class = 0
    # A subclass's own postprocess may look across pixels, so it gets whole images.
    scores_in_strips = True
    claims: ClassVar[Mapping[str, str]] = {**Task.claims, "scores_in_strips": "postprocess"}

    def fit(self, examples: Examples) -> dict[str, Any]:
        classes, weights = self.dataset.classes, self.task_config.losses.class_weights
        if not 2 <= len(classes) <= _MOST_CLASSES:
            raise UserError(
                f"The masks' values make {len(classes)} classes, but 2 to {_MOST_CLASSES} are needed. They must be"
                " class indices; for masks of 0 and 255, use icnet_binary. task.ignore_label sets a value aside."
            )
        if weights == "balanced":
            weights = pixels.balanced_weights([examples.summary.class_counts[index] for index in range(len(classes))])
        elif weights and (isinstance(weights, str) or len(weights) != len(classes) or min(weights) < 0):
            raise UserError(
                f"task.losses.class_weights: give 'balanced', or {len(classes)} numbers of 0 or more, not {weights}."
            )
        return {"class_weights": weights or None}

    def build_pipeline(self) -> MaskPipeline:
        return MaskPipeline(self.input_size)

    def auxiliary_logits(self, outputs: Any) -> dict[str, tf.Tensor]:
        """The outputs, by name, of the heads that only help the training."""
        return {}

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: Any) -> dict[str, Loss]:
        settings, masks, heads = self.task_config.losses, labels["mask"], self.auxiliary_logits(outputs)

        def of_head(logits: tf.Tensor) -> Loss | dict[str, Loss]:
            own = pixels.labels_like(masks, logits, self.info.statistics["class_weights"])
            return compute_loss(PixelLossConfig, settings, LossInputs({**labels, **own}, logits, self.info.classes))

        terms = named_terms(of_head(outputs["logits"]), "loss/main")
        if settings.dice_weight:
            terms["loss/dice"] = pixels.dice(masks, outputs["logits"], self.first_dice_class, settings.dice_weight)
        for head, logits in heads.items():
            result = of_head(logits)
            for name, term in named_terms(result).items():
                key = f"loss/{head}" if isinstance(result, Loss) else f"{name}_{head}"
                terms[key] = dataclasses.replace(term, scale=term.scale * settings.auxiliary_weight)
        if not heads and isinstance(settings, PixelLossConfig):
            _warn_if_set(settings.auxiliary_weight)
        return terms

    def build_metrics(self, training: bool = True) -> list[Any]:
        return [scores.TrainingScores(len(self.info.classes))] if training else []

    def process_metrics(self, metrics: Any, labels: Any, model_outputs: Any, **kwargs: Any) -> None:
        logits = model_outputs["logits"]
        for metric in metrics:
            metric.update_state(pixels.mask_like(labels["mask"], logits), tf.argmax(logits, axis=-1))

    def postprocess(self, outputs: Any, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = tf.image.resize(outputs["logits"], image_size) if self.input_size else outputs["logits"]
        return {"logits": logits, **self.classify_pixels(logits)}

    def classify_pixels(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        """The other served outputs. It may be given a strip of an image, so each pixel must be taken alone."""
        return {"mask": tf.argmax(logits, axis=-1, output_type=tf.int32)}

    def postprocess_for_scoring(self, outputs: Any, image_size: tuple[int, int]) -> Iterator[Example]:
        if self.input_size and self.scores_in_strips:
            batch = outputs["logits"]
            if len(batch) * math.prod(image_size) * batch.shape[-1] > upsampling.MOST_LOGITS_AT_ONCE:
                large = (upsampling.LargePrediction(each, image_size, self.classify_pixels) for each in batch)
                return cast(Iterator[Example], large)
        return super().postprocess_for_scoring(outputs, image_size)

    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        predict = self.reference_predictor(model)
        for example, prediction in super().evaluated_examples(model, limit):
            if isinstance(prediction, upsampling.LargePrediction) and not self.tiler:
                # An export gives whole logits, which would take gigabytes. So both get a smaller image.
                example = SizeLimit(prediction.longest_side_that_fits(), "longest").apply(example, self.label_kinds)
                prediction = predict(example["image"])
            yield example, prediction

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {"confusion": confusion.count(example["mask"], prediction["mask"], len(self.info.classes))}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return scores.class_scores(sums["confusion"], self.info.classes)

    def resample(self, sums: dict[str, Any], draws: bootstrap.Resamples) -> bootstrap.Resampled:
        own = scores.resample(self.info.classes, draws) if draws.keeps("confusion") else {}
        return super().resample(sums, draws) | own
