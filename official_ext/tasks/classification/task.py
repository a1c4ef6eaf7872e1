"""Image classification."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import augment, readers
from official_ext.data.examples import Examples
from official_ext.data.images.resizing import SizeLimit
from official_ext.decoders.factory import build_model
from official_ext.evaluation import confusion, intervals, multi_label, thresholds
from official_ext.losses.base import LossInputs, compute_loss, named_terms
from official_ext.losses.classification import class_weights
from official_ext.tasks import Example, Loss, Request, Source, Task, plain_settings
from official_ext.tasks.base import image_ops
from official_ext.tasks.classification import config, model
from official_ext.tasks.classification.pipeline import ClassificationPipeline, MultiLabelPipeline


@task_factory.register_task_cls(config.ClassificationTaskConfig)
class ClassificationTask(Task):
    """Image classification, with one label an image or several."""

    best_metric = "accuracy"
    label_kinds: kinds.Declared = (kinds.Class(),)
    output_kinds: kinds.Declared = (kinds.Class(),)
    score_directions = dict.fromkeys(("accuracy", "top_5_accuracy", *multi_label.SCORE_NAMES), "higher") | {
        thresholds.FALSE_ALARMS: "lower"
    }
    cuts_probabilities = True
    claims: ClassVar[Mapping[str, str]] = {**Task.claims, "cuts_probabilities": "postprocess"}
    is_multi_label = False

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        # A subclass may have a config of its own.
        if getattr(params, "multi_label", False):
            self.is_multi_label, self.best_metric = True, "mAP"
            self.label_kinds, self.output_kinds = (kinds.MultiLabel(),), (kinds.MultiLabel(params.threshold),)
        elif type(params) is config.ClassificationTaskConfig and params.threshold != type(params).threshold:
            raise UserError("task.threshold: is only for task.multi_label=true. Set that, or leave this out.")

    @property
    def inference_keys(self) -> tuple[str, ...]:
        return ("threshold",) if self.is_multi_label else ()

    def read_data(self, request: Request) -> Source:
        return readers.read(request, (kinds.MultiLabel() if self.is_multi_label else kinds.Class(),))

    def size_limit(self) -> SizeLimit:
        return augment.size_limit(self.task_config.model.input_size, self.task_config.augmentation)

    def fit(self, examples: Examples) -> dict[str, Any]:
        if len(self.dataset.classes) < 2 and not self.is_multi_label:
            raise UserError(f"The data's only class is {self.dataset.classes}. Give it images of another too.")
        counts = [examples.summary.class_counts[index] for index in range(len(self.dataset.classes))]
        weights = class_weights(getattr(self.task_config.losses, "class_weights", None), counts)
        statistics: dict[str, Any] = {"class_weights": weights} if weights else {}
        if self.is_multi_label:
            # The head starts at each class's share, or its first steps would go on learning that most are absent.
            total = len(examples.summary.names)
            statistics["log_odds"] = [round(math.log((count + 1) / (total - count + 1)), 4) for count in counts]
        return statistics

    def build_pipeline(self) -> ClassificationPipeline:
        size, settings = self.task_config.model.input_size, plain_settings(self.task_config.augmentation)
        pipeline = MultiLabelPipeline if self.is_multi_label else ClassificationPipeline
        return pipeline((size[0], size[1]), settings, len(self.info.classes), self.label_kinds, self._is_bicubic)

    @property
    def _is_bicubic(self) -> bool:
        return getattr(self.task_config.model, "upsampling", None) == "bicubic"

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        size = self.task_config.model.input_size
        return super().preprocess(image_ops.resize_bicubic(images, size) if self._is_bicubic else images)

    def build_model(self) -> tf_keras.Model:
        classes = len(self.info.classes)
        bias = self.info.statistics.get("log_odds")
        assemble = functools.partial(model.Classifier, num_classes=classes, level=None, first_bias=bias)
        return build_model("classifier", self.task_config.model, classes, assemble, returns=(None,))

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: tf.Tensor) -> dict[str, Loss]:
        smoothing = self.task_config.losses.label_smoothing
        shares = labels["shares"] * (1 - smoothing) + smoothing / len(self.info.classes)
        inputs = LossInputs({**labels, "shares": shares}, outputs, self.info.classes)
        if self.is_multi_label:
            return self._multi_label_losses(inputs, labels["shares"])
        terms = named_terms(compute_loss(config.ClassificationLossConfig, self.task_config.losses, inputs))
        if not (by_class := self.info.statistics.get("class_weights")):
            return terms
        weights = tf.linalg.matvec(labels["shares"], tf.constant(by_class, tf.float32))
        return {name: Loss(term.total * weights, term.weights * weights, term.scale) for name, term in terms.items()}

    def _multi_label_losses(self, inputs: LossInputs, present: tf.Tensor) -> dict[str, Loss]:
        """A class's weight is on the images that have it. Cross-entropy is taken for each class alone."""
        settings, base = self.task_config.losses, config.ClassificationLossConfig
        weights = 1 + present * (tf.constant(self.info.statistics.get("class_weights", 1), tf.float32) - 1)
        inputs = dataclasses.replace(inputs, labels={**inputs.labels, "weights": weights})
        chosen = base.of("binary_cross_entropy") if settings.type == "cross_entropy" else settings
        return named_terms(compute_loss(base, chosen, inputs))

    def build_metrics(self, training: bool = True) -> list[Any]:
        has_accuracy = training and not self.is_multi_label
        return [tf_keras.metrics.SparseCategoricalAccuracy("accuracy")] if has_accuracy else []

    def process_metrics(self, metrics: Any, labels: Any, model_outputs: Any, **kwargs: Any) -> None:
        super().process_metrics(metrics, labels["shares" if self.is_multi_label else "label"], model_outputs)

    def postprocess(self, outputs: tf.Tensor, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        if self.is_multi_label:
            probs = tf.sigmoid(outputs)
            return {"logits": outputs, "probs": probs, "labels": tf.cast(probs > self.task_config.threshold, tf.int32)}
        classes = tf.argmax(outputs, axis=1, output_type=tf.int32)
        return {"logits": outputs, "probs": tf.nn.softmax(outputs), "classes": classes}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        if self.is_multi_label:
            return multi_label.measure(example, prediction)
        label, logits = int(example["label"]), prediction["logits"]
        # Of equal logits the lower class ranks first, as in argmax.
        rank = np.count_nonzero(logits[:label] >= logits[label]) + np.count_nonzero(logits[label:] > logits[label])
        return {"pairs": [(label, int(prediction["classes"]))], "top_5": int(rank < 5)}

    def _multi_label_scores(self, sums: dict[str, Any]) -> dict[str, Any]:
        threshold = self.task_config.threshold
        if self.awaits_threshold:
            threshold = sums.get(thresholds.MIN_SCORE) or multi_label.best_threshold(sums) or threshold
            sums = multi_label.cut_at(threshold, sums)
        return multi_label.summarize(sums, self.info.classes) | {thresholds.MIN_SCORE: threshold}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        classes = self.info.classes
        if self.is_multi_label:
            return self._multi_label_scores(sums)
        truth, predicted = np.array(sums["pairs"]).T
        matrix = confusion.count(truth, predicted, len(classes))
        return {
            "accuracy": confusion.accuracy(matrix),
            "top_5_accuracy": sums["top_5"] / sums["num_examples"],
            **{f"accuracy/{name}": share for name, share in zip(classes, confusion.recalls(matrix), strict=True)},
            **confusion.as_details(matrix),
            "classes": classes,
        }

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        classes = self.info.classes
        # Scores that a subclass adds can only come from its `summarize`.
        found = {} if type(self).summarize is ClassificationTask.summarize else super().resample(sums, draws)
        if self.is_multi_label:
            sums = multi_label.cut_at(draws.scores[thresholds.MIN_SCORE], sums) if self.awaits_threshold else sums
            return found | multi_label.resample(sums, classes, draws)
        truth, predicted = np.array(sums["pairs"]).T
        rows, ones, is_right = np.arange(len(truth)), np.ones(len(truth)), truth == predicted
        hits, true = (intervals.table(rows[own], truth[own], (len(rows), len(classes))) for own in (is_right, rows))
        pools, in_top_5 = draws.pooled("top_5")
        found["accuracy"] = draws.ratio(is_right, ones)
        found["top_5_accuracy"] = draws.share(pools.totals(in_top_5) / draws.totals(ones), ones)
        recalls, _ = draws.class_ratios(hits, true)
        return found | {f"accuracy/{name}": share for name, share in zip(classes, recalls, strict=True)}
