"""A few predictions from a live model, cheaply: eager, in one batch, and on this process alone."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.data.examples import Examples
from official_ext.data.source import Example, is_photograph
from official_ext.evaluation import thresholds
from official_ext.inference import drawing
from official_ext.kinds.boxes.matching import DEFAULT_MIN_SCORE
from official_ext.kinds.canvas import thumbnail
from official_ext.kinds.dispatch import Overlay
from official_ext.tasks.base import previews
from official_ext.tasks.base.interface import AnyTask


@dataclasses.dataclass(frozen=True)
class Sample:
    """A validation example, and what the model makes of it."""

    name: str
    example: Example
    prediction: Example

    def overlays(self, task: AnyTask) -> tuple[Overlay, Overlay]:
        """The truth and the prediction."""
        return Overlay.of_labels(self.example, task.label_kinds), Overlay.of_outputs(self.prediction, task.output_kinds)


@contextlib.contextmanager
def on_first_replica(model: tf_keras.Model) -> Iterator[None]:
    """Outside a replica, reading batch-norm statistics is an all-reduce, which only the chief would join."""
    strategy = model.distribute_strategy
    if strategy is tf.distribute.get_strategy():
        yield
        return
    with strategy.scope(), tf.distribute.ReplicaContext(strategy, replica_id_in_sync_group=0):
        yield


def at_threshold(task: AnyTask, scores: Mapping[str, Any]) -> AnyTask:
    """The task as `predict` would serve the checkpoint that has those validation scores."""
    return task.at_threshold(task.default_threshold(scores.get(thresholds.BEST)))


def min_score_of(task: AnyTask) -> float:
    return DEFAULT_MIN_SCORE if task.min_score is None else task.min_score


def predict(task: AnyTask, model: tf_keras.Model, examples: Examples, indices: Sequence[int]) -> list[Sample]:
    """The model's predictions for those of the validation `examples`. Nothing is traced."""
    with on_first_replica(model):
        pairs = previews.predictions(task, model, indices)
    return [Sample(examples.summary.names[index], *pair) for index, pair in zip(indices, pairs, strict=True)]


def thumbnails(images: Sequence[np.ndarray], side: int) -> list[np.ndarray]:
    """uint8 RGB pictures whose longer side is `side`. A small image keeps its square pixels."""
    if not is_photograph(images[0]):
        # Rasters are stretched together. Alone, a patch of calm water would be all noise.
        steps = [max(1, max(image.shape[:2]) // side) for image in images]
        images = [image[::step, ::step] for image, step in zip(images, steps, strict=True)]
        columns = [image.reshape(image.shape[0] * image.shape[1], 1, -1) for image in images]
        parts = np.split(drawing.picture(np.concatenate(columns)), np.cumsum(list(map(len, columns))))[:-1]
        images = [part.reshape(*image.shape[:2], 3) for part, image in zip(parts, images, strict=True)]
    return [thumbnail(image, side) for image in images]
