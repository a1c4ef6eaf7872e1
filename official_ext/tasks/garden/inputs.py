"""A Model Garden task's own input pipeline, with clear errors for its paths."""

import glob
import os
from typing import Any

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.config.loading import MODEL_GARDEN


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
