"""Gives a task that is written the Model Garden way the interface of ours."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_task

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.config.loading import MODEL_GARDEN
from official_ext.data.dataset import DataInfo
from official_ext.data.source import Example
from official_ext.tasks.base import image_ops
from official_ext.tasks.base.interface import AnyTask


def _flat_counts(features: Any, labels: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    truth = labels["groundtruths"]
    return features, {**labels, "groundtruths": {**truth, "num_detections": truth["num_detections"][:, 0]}}


def _has_nested_counts(spec: Any) -> bool:
    labels = spec[1] if isinstance(spec, tuple) and len(spec) == 2 else None
    truth = labels.get("groundtruths") if isinstance(labels, dict) else None
    return isinstance(truth, dict) and "num_detections" in truth and truth["num_detections"].shape[1:] == [1]


def build_inputs(task: Any, params: Any, context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
    """`task.build_inputs`, in a form that Model Garden's COCO evaluator can read."""
    dataset = task.build_inputs(params, context) if context else task.build_inputs(params)
    # RetinaNet gives each image's count of boxes as a list of one, which NumPy 2.4 refuses to take as a number.
    return dataset.map(_flat_counts) if _has_nested_counts(getattr(dataset, "element_spec", None)) else dataset


def require_files(task: Any, split: str) -> None:
    """Raises UserError unless the local files of `train_data` or `validation_data` exist.

    Model Garden's defaults name files that only its authors have.
    """
    if not type(task).build_inputs.__module__.startswith(MODEL_GARDEN):
        return  # Another pipeline may mean anything by these keys.
    settings = task.task_config
    params = getattr(settings, split)
    paths = params.input_path
    if params.tfds_name and paths:
        raise UserError(f"task.{split}: has both tfds_name and input_path. Set one of them to ''.")
    if not (params.tfds_name or paths):
        raise UserError(f"task.{split}.input_path: not set. Give the TFRecord files to read, or a tfds_name.")
    for patterns in [paths] if isinstance(paths, str) else paths if isinstance(paths, list | tuple) else ():
        for pattern in filter(None, map(str.strip, patterns.split(","))):
            if not files.is_remote(pattern) and not any(map(os.path.isfile, [pattern, *glob.glob(pattern)])):
                raise UserError(f"task.{split}.input_path: no file matches {pattern}. Give your TFRecord files.")
    annotations = getattr(settings, "annotation_file", None) if split == "validation_data" else None
    if annotations and not files.is_remote(annotations) and not os.path.isfile(annotations):
        raise UserError(
            f"task.annotation_file: there is no file {annotations}. Set it to '' to use the boxes in the records."
        )


def _features_of(batch: Any) -> Any:
    """The model's part of a batch, or of its spec."""
    return batch[0] if isinstance(batch, tuple) else batch


def _named(outputs: Any) -> dict[str, tf.Tensor]:
    names = ["_".join(map(str, path)) for path in tf.__internal__.nest.yield_flat_paths(outputs)]
    leaves = zip(names, tf.nest.flatten(image_ops.as_float32(outputs)), strict=True)
    return {name if name[:1].isalpha() else f"outputs_{name}".rstrip("_"): value for name, value in leaves}


class GardenTask(AnyTask):
    """The task keeps its own input pipeline and steps. What is served is its bare model, on preprocessed inputs."""

    takes_raw_images = False

    def __init__(self, task: base_task.Task, best_metric: str = "") -> None:
        super().__init__(task.task_config, getattr(task, "logging_dir", None))
        self._task, self.loss = task, task.loss
        self.best_metric = best_metric or self.best_metric
        for name in ("best_metric", "score_directions", "output_kinds"):
            setattr(self, name, getattr(task, name, getattr(self, name)))

    @property
    def as_written(self) -> base_task.Task:
        return self._task

    # Model Garden's own interface.

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._task.create_optimizer(*args, **kwargs)

    def build_model(self) -> tf_keras.Model:
        return self._task.build_model()

    def initialize(self, model: tf_keras.Model) -> None:
        try:
            self._task.initialize(model)
        except (tf.errors.NotFoundError, AssertionError, ValueError) as error:
            if not self.task_config.init_checkpoint:
                raise
            raise UserError(
                f"task.init_checkpoint: {self.task_config.init_checkpoint} cannot be loaded ({str(error)[:300]})."
                " Give a checkpoint of this model, or '' for none."
            ) from error

    def build_inputs(self, params: Any, input_context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        return build_inputs(self._task, params, input_context)

    def build_metrics(self, training: bool = True) -> Any:
        return self._task.build_metrics(training=training)

    def train_step(self, inputs: Any, model: tf_keras.Model, optimizer: Any, metrics: Any = None) -> Any:
        return self._task.train_step(inputs, model=model, optimizer=optimizer, metrics=metrics)

    def validation_step(self, inputs: Any, model: tf_keras.Model, metrics: Any = None) -> Any:
        return self._task.validation_step(inputs, model=model, metrics=metrics)

    def inference_step(self, inputs: Any, model: tf_keras.Model) -> Any:
        return self._task.inference_step(inputs, model)

    def aggregate_logs(self, state: Any, step_logs: Any) -> Any:
        return self._task.aggregate_logs(state, step_logs)

    def reduce_aggregated_logs(self, aggregated_logs: Any, global_step: Any = None) -> Any:
        return self._task.reduce_aggregated_logs(aggregated_logs, global_step=global_step)

    # The rest of ours.

    @property
    def dataset(self) -> None:
        return None

    @property
    def info(self) -> DataInfo:
        return DataInfo([])

    @property
    def input_size(self) -> tuple[int, int] | None:
        return None

    def check_data(self, validates: bool = True, resumes: bool = False) -> None:
        if self.task_config.train_data.global_batch_size < 1:
            raise UserError("task.train_data.global_batch_size: set it to 1 or more.")
        for split in ("train_data", "validation_data") if validates else ("train_data",):
            require_files(self._task, split)

    def input_errors(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def for_stored_run(self, metadata: Mapping[str, Any]) -> Self:
        return self

    def with_info(self, info: DataInfo) -> Self:
        return self

    def for_training(self, remaining_steps: range, accumulation: int) -> Self:
        if accumulation > 1:
            raise UserError("trainer.gradient_accumulation_steps: a task with its own train_step cannot use it; set 1.")
        return self

    def for_scoring(self, split: str | None) -> Self:
        if split:
            raise UserError("--split: this task reads its own data. Override task.validation_data instead.")
        require_files(self._task, "validation_data")
        return self

    def blank_features(self, model: tf_keras.Model, side: int = 32) -> Any:
        if not model.built:
            return _features_of(next(iter(self.build_inputs(self.task_config.train_data))))
        (specs, *_), _ = model.save_spec()
        return tf.nest.map_structure(
            lambda spec: tf.zeros([1, *(length or side for length in spec.shape[1:])], spec.dtype), specs
        )

    def served_input(self) -> tf.TensorSpec:
        spec = _features_of(self.build_inputs(self.task_config.validation_data).element_spec)
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            raise UserError(
                "This task has no `serve`, and its model does not take one tensor, so it cannot be exported as it is."
                " Subclass official_ext.tasks.Task."
            )
        return tf.TensorSpec(spec.shape[1:], spec.dtype)

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return _named(self.inference_step(images, model))

    def typical_inputs(self, limit: int) -> Iterator[np.ndarray]:
        batches = self.build_inputs(self.task_config.validation_data)
        return batches.map(lambda *batch: _features_of(batch)).unbatch().take(limit).as_numpy_iterator()

    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        predict = self.reference_predictor(model)
        return (({"image": features}, predict(features)) for features in self.typical_inputs(limit))
