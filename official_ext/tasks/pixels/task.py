"""What every task that labels pixels shares: its keys, its loss, its scores and its outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import config, kinds
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import section, setting
from official_ext.data.augment.pipeline import MaskPipeline
from official_ext.data.examples import Examples
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import Example
from official_ext.evaluation import confusion, intervals
from official_ext.losses import Loss, LossInputs, PixelLossConfig, pixels
from official_ext.losses.base import compute_loss, named_terms
from official_ext.losses.classification import class_weights
from official_ext.tasks.base.task import Task

MOST_LOGITS_AT_ONCE = 1 << 25
_MOST_LOGITS_IN_A_STRIP = 1 << 21
_MOST_CLASSES = 1000


@dataclasses.dataclass
class PixelTaskConfig(config.TaskConfig):
    """What every task with masks has."""

    losses: PixelLossConfig = section(PixelLossConfig)
    ignore_label: int | None = setting(255, "The mask value that counts in neither loss nor score.")
    class_values: list[int] | None = setting(
        None, "Each class's value in the masks, in index order; null finds them.", minimum=0, maximum=65_534
    )


def strips(logits: np.ndarray, size: Sequence[int]) -> Iterator[np.ndarray]:
    """[rows, width, classes] from the top down, with the arithmetic of `tf.image.resize`, so with its values."""
    (height, width), (source_height, _, classes) = size, logits.shape
    places = (np.arange(height, dtype=np.float32) + 0.5) * (np.float32(source_height) / np.float32(height)) - 0.5
    above, below = (rounded(places).clip(0, source_height - 1).astype(int) for rounded in (np.floor, np.ceil))
    shares = (places - np.floor(places))[:, None, None]
    step = max(1, _MOST_LOGITS_IN_A_STRIP // (width * classes))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        first, last = above[rows][0], below[rows][-1]
        wide = tf.image.resize(logits[first : last + 1], [last + 1 - first, width]).numpy()
        upper, strip = wide[above[rows] - first], wide[below[rows] - first]
        strip -= upper
        strip *= shares[rows]
        strip += upper
        yield strip


class LargePrediction(Mapping[str, np.ndarray]):
    """One image's served outputs. They are made when they are read, and `logits` only if they are."""

    def __init__(
        self, logits: np.ndarray, size: Sequence[int], classify: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    ) -> None:
        self._logits, self._size, self._classify = logits, size, classify

    def longest_side_that_fits(self) -> int:
        """The image's longer side, once it is shrunk so far that its logits may be held whole."""
        excess = math.prod(self._size) * self._logits.shape[-1] / MOST_LOGITS_AT_ONCE
        return int(max(self._size) / math.sqrt(max(excess, 1)))

    @functools.cached_property
    def _others(self) -> dict[str, np.ndarray]:
        parts = [self._classify(tf.constant(strip[None])) for strip in strips(self._logits, self._size)]
        return {name: np.concatenate([part[name][0] for part in parts]) for name in parts[0]}

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(tf.image.resize(self._logits, self._size)) if name == "logits" else self._others[name]

    def __contains__(self, name: object) -> bool:
        return name == "logits" or name in self._others

    def __iter__(self) -> Iterator[str]:
        return iter(["logits", *self._others])

    def __len__(self) -> int:
        return 1 + len(self._others)


@functools.cache
def _warn_if_set(auxiliary_weight: float) -> None:
    if auxiliary_weight not in (0, PixelLossConfig.auxiliary_weight):
        log.warning("task.losses.auxiliary_weight=%g has no effect: the model has no auxiliary head.", auxiliary_weight)


class PixelTask(Task):
    """For a model that returns `logits`, at any resolution. Scores are taken at each mask's own."""

    best_metric = "mean_iou"
    output_kinds = (kinds.Mask(),)
    score_directions = confusion.DIRECTIONS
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
        counts = [examples.summary.class_counts[index] for index in range(len(classes))]
        return {"class_weights": class_weights(weights, counts, pixels.balanced_weights)}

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
        return [confusion.TrainingScores(len(self.info.classes))] if training else []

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
            if len(batch) * math.prod(image_size) * batch.shape[-1] > MOST_LOGITS_AT_ONCE:
                large = (LargePrediction(each, image_size, self.classify_pixels) for each in batch)
                return cast(Iterator[Example], large)
        return super().postprocess_for_scoring(outputs, image_size)

    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        predict = self.reference_predictor(model)
        for example, prediction in super().evaluated_examples(model, limit):
            if isinstance(prediction, LargePrediction) and not self.tiler:
                # An export gives whole logits, which would take gigabytes. So both get a smaller image.
                example = SizeLimit(prediction.longest_side_that_fits(), "longest").apply(example, self.label_kinds)
                prediction = predict(example["image"])
            yield example, prediction

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {"confusion": confusion.count(example["mask"], prediction["mask"], len(self.info.classes))}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return confusion.class_scores(sums["confusion"], self.info.classes)

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        own = confusion.resample(self.info.classes, draws) if draws.keeps("confusion") else {}
        return super().resample(sums, draws) | own
