"""Segmentation of photographs, into any classes or into one foreground class."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import augment, readers
from official_ext.data.augment.pipeline import PhotographPipeline
from official_ext.data.images.resizing import SizeLimit
from official_ext.decoders.factory import build_model
from official_ext.evaluation import confusion, intervals, thresholds
from official_ext.tasks import Example, Request, Source, plain_settings
from official_ext.tasks.base import auto_settings
from official_ext.tasks.pixels.task import PixelTask
from official_ext.tasks.segmentation import config, icnet, pspnet  # noqa: F401  (they register their decoders)
from official_ext.tasks.segmentation.model import Segmenter


def _rgb(color: list[int], key: str) -> tuple[int, int, int]:
    if len(color) != 3 or not 0 <= min(color) <= max(color) <= 255:
        raise UserError(f"{key}: give a colour as [r, g, b], from 0 to 255; found {color}.")
    return color[0], color[1], color[2]


@task_factory.register_task_cls(config.SegmentationTaskConfig)
class SegmentationTask(PixelTask):
    """Semantic segmentation of photographs."""

    label_kinds = (kinds.Mask(),)
    is_binary = False

    def read_data(self, request: Request) -> Source:
        settings = self.task_config
        colors = tuple(_rgb(color, "task.class_colors") for color in settings.class_colors or ())
        ignored = _rgb(settings.ignore_color, "task.ignore_color") if settings.ignore_color else None
        options = readers.MaskOptions(
            self.is_binary,
            settings.ignore_label,
            colors,
            ignored,
            class_values=tuple(settings.class_values or ()),
            foreground_from=settings.foreground_from,
        )
        return readers.read(request, (kinds.Mask(),), options)

    def size_limit(self) -> SizeLimit:
        return augment.size_limit(self.task_config.model.input_size, self.task_config.augmentation)

    def object_sizes(self, example: Example) -> list[float]:
        return list(auto_settings.thicknesses(example["mask"])[1].tolist())

    def build_pipeline(self) -> PhotographPipeline:
        size, settings = self.task_config.model.input_size, plain_settings(self.task_config.augmentation)
        return PhotographPipeline((size[0], size[1]), settings, self.label_kinds)

    def build_model(self) -> tf_keras.Model:
        model, classes = self.task_config.model, len(self.info.classes)
        assemble = functools.partial(Segmenter, num_classes=classes, dropout=model.dropout)
        name = model.decoder.type or model.type
        return build_model(name, model, classes, assemble, returns=(None, None, None), takes_image=True)

    def auxiliary_logits(self, outputs: Any) -> dict[str, tf.Tensor]:
        return {name: logits for name, logits in outputs.items() if name != "logits"}


def _confusion_at(threshold: float, histogram: np.ndarray) -> np.ndarray:
    above = thresholds.bins_above(threshold)
    return np.stack([histogram @ ~above, histogram @ above], axis=1)


def _alarms_at(threshold: float, empty_peaks: np.ndarray) -> np.ndarray:
    """Of the images with no foreground, how many are given some, and how many there are."""
    return np.array([empty_peaks @ thresholds.bins_above(threshold), empty_peaks.sum()])


@task_factory.register_task_cls(config.BinaryTaskConfig)
class BinarySegmentationTask(SegmentationTask):
    """Segmentation of one foreground class, at a threshold on its probability."""

    best_metric = "f1"
    output_kinds = (kinds.Mask(),)
    is_binary = True
    first_dice_class = 1
    claims: ClassVar[Mapping[str, str]] = {**PixelTask.claims, "cuts_probabilities": "classify_pixels"}

    @property
    def cuts_probabilities(self) -> bool:  # type: ignore[override]
        return self.scores_in_strips

    @property
    def inference_keys(self) -> tuple[str, ...]:
        return ("threshold",)

    def classify_pixels(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        probability = tf.sigmoid(logits[..., 1] - logits[..., 0])
        mask = tf.cast(probability > self.task_config.threshold, tf.int32)
        return {"mask": mask, "foreground_probability": probability}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        measures = super().measure(example, prediction)
        if "foreground_probability" in prediction:
            counts = thresholds.histogram(example["mask"], prediction["foreground_probability"])
            is_empty = counts[0].any() and not counts[1].any()
            measures["probabilities"] = counts
            measures["alarms"] = is_empty * np.array([measures["confusion"][0, 1] > 0, 1])
            # For a threshold that is yet to be chosen: of an image with no foreground, the highest bin in use.
            measures["empty_peaks"] = is_empty * (
                np.arange(thresholds.BINS) == np.flatnonzero(counts[0]).max(initial=0)
            )
        return measures

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        if "probabilities" not in sums:
            return {**confusion.binary_scores(sums["confusion"]), **super().summarize(sums)}
        curves = thresholds.summarize(thresholds.Curve.of_histogram(sums["probabilities"]))
        threshold = self.task_config.threshold
        if self.awaits_threshold:
            threshold = sums.get(thresholds.MIN_SCORE) or curves[thresholds.BEST] or threshold
            matrix, alarms = _confusion_at(threshold, sums["probabilities"]), _alarms_at(threshold, sums["empty_peaks"])
            sums = {**sums, "confusion": matrix, "alarms": alarms}
        own = {thresholds.MIN_SCORE: threshold, thresholds.FALSE_ALARMS: confusion.ratio(*sums["alarms"])}
        return {**confusion.binary_scores(sums["confusion"]), **super().summarize(sums), **own, **curves}

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        """The threshold is held."""
        found = super().resample(sums, draws)
        if "probabilities" not in sums:
            return found
        if self.awaits_threshold:
            cut = draws.scores[thresholds.MIN_SCORE]
            found |= confusion.resample(
                self.info.classes, draws, "probabilities", functools.partial(_confusion_at, cut)
            )
            pools, alarms = draws.pooled("empty_peaks", functools.partial(_alarms_at, cut))
        else:
            pools, alarms = draws.pooled("alarms")
        return found | {thresholds.FALSE_ALARMS: pools.ratio(*alarms.T)}
