"""Segmentation that finds out for itself whether the masks show one foreground or several classes."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from official.core import task_factory

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, auto, length
from official_ext.data.augment.pipeline import PhotographPipeline
from official_ext.data.examples import Examples
from official_ext.data.readers.parsers.label_codes import DEEP_WHITE
from official_ext.data.readers.parsers.mask_rules import SoftEdgesError
from official_ext.data.survey import Survey
from official_ext.tasks.base import auto_settings
from official_ext.tasks.base.auto_settings import Chosen
from official_ext.tasks.segmentation.config import BINARY_MASKS, AnyMasksTaskConfig
from official_ext.tasks.segmentation.task import BinarySegmentationTask, SegmentationTask

# Values from here on are taken for brightness, where they are not classes' indices.
_LEAST_BRIGHTNESS = 128
_LEAST_SOFT_LEVELS = 32
# The share of the pixels that the dim side of soft edges may take.
_MOST_EDGE = 0.2


def _shows_brightness(survey: Survey) -> bool:
    """Whether masks that were read as class indices are in truth a bright foreground on black."""
    # Unlabelled pixels are counted first, and deeper values as 255.
    counts = np.sum([np.bincount(each["mask"].clip(-1, 255).ravel() + 1, minlength=257) for each in survey.examples], 0)
    unlabelled, by_value = counts[0], counts[1:]
    marked = np.flatnonzero(by_value[1:]) + 1
    if not len(marked):  # A foreground of 255 was set aside as the ignore label.
        return bool(unlabelled)
    has_soft_edges = (
        len(marked) >= _LEAST_SOFT_LEVELS and by_value[1:_LEAST_BRIGHTNESS].sum() < _MOST_EDGE * counts.sum()
    )
    return bool(marked[-1] >= _LEAST_BRIGHTNESS and (len(marked) == 1 or has_soft_edges))


@task_factory.register_task_cls(AnyMasksTaskConfig)
class AnyMasksTask(BinarySegmentationTask):
    """With two classes it has the binary scores and outputs, however its masks are written."""

    @property
    def is_binary(self) -> bool:  # type: ignore[override]
        return bool(self.task_config.binary_masks)

    cuts_probabilities = BinarySegmentationTask.cuts_probabilities

    @property
    def _has_one_foreground(self) -> bool:
        return len(self.info.classes) == 2

    @property
    def best_metric(self) -> str:  # type: ignore[override]
        return "f1" if self._has_one_foreground else "mean_iou"

    @property
    def inference_keys(self) -> tuple[str, ...]:
        return ("threshold",) if self._has_one_foreground else ()

    @property
    def first_dice_class(self) -> int:  # type: ignore[override]
        return int(self._has_one_foreground)

    def choose_settings(self, config: ExperimentConfig) -> dict[str, Chosen]:
        if BINARY_MASKS not in auto.pending(config):
            return auto_settings.for_task(self, config, auto_settings.Needs(views=3))[0]
        rest = [key for key in config.task.auto.keys if key != BINARY_MASKS]
        configs = [length.with_settings(config, {BINARY_MASKS: each, auto.KEYS: rest}) for each in (False, True)]
        tasks = [type(self)(each.task) for each in configs]
        is_binary = self._needs_binary_reading(*tasks)
        reason = "the masks show a bright foreground on black" if is_binary else "the masks' values are classes"
        return {BINARY_MASKS: Chosen(is_binary, reason), **tasks[is_binary].choose_settings(configs[is_binary])}

    @staticmethod
    def _needs_binary_reading(by_index: "AnyMasksTask", binary: "AnyMasksTask") -> bool:
        if by_index.task_config.foreground_from:
            return True
        try:
            source = by_index.dataset.source
        except SoftEdgesError:
            return True
        if by_index.task_config.class_values or (source.classes and len(source.classes) != 2):
            return False
        match source.class_ids:
            case [0, int(level)] if _LEAST_BRIGHTNESS <= level <= 255 or level == DEEP_WHITE:
                return True
        survey = by_index.survey
        if survey.unreadable <= len(survey.examples):
            return bool(survey.examples) and _shows_brightness(survey)
        try:  # Such as JPEG masks, or a red foreground.
            foregrounds = binary.survey
        except UserError:
            return False
        return bool(foregrounds.examples) and not foregrounds.unreadable

    def fit(self, examples: Examples) -> dict[str, Any]:
        if len(self.dataset.classes) > 2 and self.task_config.threshold != AnyMasksTaskConfig.threshold:
            log.warning("task.threshold has no effect: the data has more than two classes.")
        return super().fit(examples)

    def build_pipeline(self) -> PhotographPipeline:
        return dataclasses.replace(super().build_pipeline(), upright_views=self.task_config.upright_views)

    def classify_pixels(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return (BinarySegmentationTask if self._has_one_foreground else SegmentationTask).classify_pixels(self, logits)

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return (BinarySegmentationTask if self._has_one_foreground else SegmentationTask).summarize(self, sums)
