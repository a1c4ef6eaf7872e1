"""Segmentation of photographs, into any classes or into one foreground class."""

import functools
from typing import Any

import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import augment, readers
from official_ext.data.mask_pipeline import PhotographPipeline
from official_ext.data.resizing import SizeLimit
from official_ext.decoders.factory import build_model
from official_ext.tasks import Example, Request, Source, plain_settings, shrinking, thresholds
from official_ext.tasks.pixels import scores
from official_ext.tasks.pixels.task import PixelTask
from official_ext.tasks.segmentation import config
from official_ext.tasks.segmentation.detail import Detail  # noqa: F401  (registers it)
from official_ext.tasks.segmentation.icnet import ICNet  # noqa: F401  (registers it)
from official_ext.tasks.segmentation.model import Segmenter
from official_ext.tasks.segmentation.pspnet import PSPNet  # noqa: F401  (registers it)


def _rgb(color: list[int], key: str) -> tuple[int, int, int]:
    if len(color) != 3 or not 0 <= min(color) <= max(color) <= 255:
        raise UserError(f"{key}: give a colour as [r, g, b], from 0 to 255; found {color}.")
    return color[0], color[1], color[2]


@task_factory.register_task_cls(config.SegmentationTaskConfig)
class SegmentationTask(PixelTask):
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
        return list(shrinking.thicknesses(example["mask"])[1].tolist())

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


@task_factory.register_task_cls(config.BinaryTaskConfig)
class BinarySegmentationTask(SegmentationTask):
    best_metric = "f1"
    output_kinds = (kinds.Mask(),)
    is_binary = True
    first_dice_class = 1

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
            measures["probabilities"] = thresholds.histogram(example["mask"], prediction["foreground_probability"])
        return measures

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        results = {**scores.binary_scores(sums["confusion"]), **super().summarize(sums)}
        if "probabilities" in sums:
            results |= thresholds.summarize(thresholds.Curve.of_histogram(sums["probabilities"]), prefix="best_")
        return results
