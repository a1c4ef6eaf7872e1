"""A task wrapped for training, so that its model also matches the teacher's maps. The loop does not know of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import kinds
from official_ext.backbones import replay, resize
from official_ext.common.errors import UserError
from official_ext.config.schema import TEACHER
from official_ext.distillation.examples import FEATURES, KNOWN, PROBABILITIES
from official_ext.losses import Loss
from official_ext.tasks import Task
from official_ext.tasks.base import image_ops, init_checkpoint

FEATURE_STRIDE = 16
_HIDDEN_CHANNELS = 256


def feature_grid(task: Task) -> list[int]:
    return [-(-side // FEATURE_STRIDE) for side in task.input_size or ()]


def _maps_to_match(task: Task, kept: Mapping[str, Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    """The coarse maps of those parts of the model that learn: its backbone, and a detector's neck."""
    maps = [each for part, own in kept.items() if part != replay.BACKBONE or not task.freezes_backbone for each in own]
    maps = sorted((each for each in maps if each.shape.rank == 4), key=lambda each: each.shape[1])
    return [each for each in maps if each.shape[1] <= max(feature_grid(task)[0], maps[0].shape[1])]


def trace_maps(task: Task, model: tf_keras.Model) -> list[tf.Tensor]:
    """Those maps, for a blank image. A model that takes any size has none."""
    with replay.keeping() as kept:
        model(task.blank_features(model), training=False)
    return _maps_to_match(task, kept) if task.input_size else []


class Projector(tf_keras.layers.Layer):
    """From the student's maps to the teacher's channels, as in FitNets (Romero et al., 2015). No export has it."""

    def __init__(self, count: int, grid: Sequence[int], channels: int) -> None:
        super().__init__(name=init_checkpoint.TRAINING_ONLY)
        self._grid = tuple(grid)
        self.hidden = [tf_keras.layers.Conv2D(_HIDDEN_CHANNELS, 1, name=f"hidden{at}") for at in range(count)]
        self.last = tf_keras.layers.Conv2D(channels, 1, name="last")

    def call(self, maps: Sequence[tf.Tensor]) -> tf.Tensor:
        parts = [resize(layer(each), self._grid) for layer, each in zip(self.hidden, maps, strict=True)]
        return self.last(tf.nn.relu(tf.add_n(parts)))


def _over_cells(losses: tf.Tensor, known: tf.Tensor, scale: float) -> Loss:
    return Loss(tf.reduce_sum(losses * known, axis=[1, 2]), tf.reduce_sum(known, axis=[1, 2]), scale)


def feature_loss(projected: tf.Tensor, wanted: tf.Tensor, known: tf.Tensor, weight: float) -> Loss:
    """The cosine distance at each cell."""
    similarity = tf.reduce_sum(tf.math.l2_normalize(projected, -1, 1e-6) * tf.math.l2_normalize(wanted, -1), axis=-1)
    return _over_cells(1 - similarity, known, weight)


def output_loss(
    logits: tf.Tensor, wanted: tf.Tensor, known: tf.Tensor, temperature: float, weight: float, is_multi_label: bool
) -> Loss:
    """The Kullback-Leibler divergence of the softened probabilities at each cell (Hinton et al., 2015)."""
    logits = tf.reshape(logits, tf.shape(wanted)) / temperature
    if is_multi_label:  # Each class is a choice between two.
        logits, wanted = tf.stack([logits, tf.zeros_like(logits)], -1), tf.stack([wanted, 1 - wanted], -1)
    losses = tf.reduce_sum(wanted * (tf.math.log(tf.maximum(wanted, 1e-12)) - tf.nn.log_softmax(logits)), axis=-1)
    # The square keeps the gradient's size as the temperature changes.
    return _over_cells(tf.reduce_mean(losses, axis=-1) if is_multi_label else losses, known, weight * temperature**2)


class Student:
    """All that it does not define is the task's. `channels` are those of the teacher's features; 0 matches none."""

    def __init__(self, task: Task, channels: int) -> None:
        self._task, self._channels = task, channels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def build_model(self) -> tf_keras.Model:
        model = self._task.build_model()
        if self._channels:
            maps = trace_maps(self._task, model)
            projector = Projector(len(maps), feature_grid(self._task), self._channels)
            projector(maps)
            setattr(model, init_checkpoint.TRAINING_ONLY, projector)
        return model

    def train_step(self, inputs: Any, model: tf_keras.Model, optimizer: Any, metrics: Any = None) -> dict[str, Any]:
        with replay.keeping() as kept:
            task = self._task.with_further_losses(functools.partial(self._losses, model, kept))
            return task.train_step(inputs, model=model, optimizer=optimizer, metrics=metrics)

    def _losses(
        self, model: tf_keras.Model, kept: Any, labels: Mapping[str, tf.Tensor], outputs: Any
    ) -> dict[str, Loss]:
        task, settings, terms = self._task, self._task.task_config.distillation, {}
        if FEATURES in labels:
            projected = image_ops.as_float32(getattr(model, init_checkpoint.TRAINING_ONLY)(_maps_to_match(task, kept)))
            wanted, known = labels[FEATURES], labels[FEATURES + KNOWN]
            terms["loss/teacher_features"] = feature_loss(projected, wanted, known, settings.feature_weight)
        if PROBABILITIES in labels:
            wanted, known = labels[PROBABILITIES], labels[PROBABILITIES + KNOWN]
            logits = task.postprocess(outputs, tf.constant(wanted.shape[1:3].as_list())).get("logits")
            if logits is None:
                raise UserError(f"{TEACHER}: the task serves no `logits`. Set task.distillation.output_weight=0.")
            is_multi_label = any(isinstance(kind, kinds.MultiLabel) for kind in task.output_kinds or ())
            terms["loss/teacher_outputs"] = output_loss(
                logits, wanted, known, settings.temperature, settings.output_weight, is_multi_label
            )
        return terms
