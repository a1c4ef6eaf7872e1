"""TensorBoard events, in the run's train/ and validation/ folders."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.common import files
from official_ext.data.examples import spread
from official_ext.inference import drawing
from official_ext.reporting import samples
from official_ext.tasks.garden import adapt
from official_ext.training import callbacks

_SIDE = 320
_GAP = 6
_TRAINER_SUFFIX, _EVALUATOR_SUFFIX = ".trainer.v2", ".evaluator.v2"
# A trainer of format 1 named its files as Keras does. These tags tell them from a user's.
_FORMAT_1_TAGS = ({"images_per_second", "learning_rate"}, {"num_examples", "validation_loss"})


def _drop_steps_after(path: Path, step: int) -> None:
    """Rewrites one of our event files without what was logged after `step`. Someone else's stays as it is."""
    records = []
    with contextlib.suppress(tf.errors.DataLossError):
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            records.append(record)
    logged = [tf.compat.v1.Event.FromString(record) for record in records]
    tags = {value.tag for event in logged for value in event.summary.value}
    is_ours = path.name.endswith((_TRAINER_SUFFIX, _EVALUATOR_SUFFIX)) or any(each <= tags for each in _FORMAT_1_TAGS)
    kept = [record for record, event in zip(records, logged, strict=True) if event.step <= step]
    if is_ours and len(kept) < len(records):
        with files.atomic_path(path) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
            for record in kept:
                writer.write(record)


def _side_by_side(pictures: list[np.ndarray]) -> np.ndarray:
    height = max(picture.shape[0] for picture in pictures)
    padded = [np.pad(each, [(0, height - len(each)), (0, _GAP), (0, 0)], constant_values=255) for each in pictures]
    return np.concatenate(padded, axis=1)[:, :-_GAP]


class TensorBoard:
    """A listener. An evaluator writes beside a live trainer, so each leaves the other's files alone."""

    def __init__(self, is_evaluator: bool = False) -> None:
        self._is_evaluator = is_evaluator
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def __call__(self, event: callbacks.Event) -> None:
        match event:
            case callbacks.Started():
                self._started, self._count = event, event.config.tracking.sample_predictions
                if not self._is_evaluator:
                    self._open(event.run.path / "train", event.step)
                # The validation of the step that the run resumes at may be about to be done again.
                validated = [row["step"] for row in event.run.read_metrics("validation")]
                self._open(event.run.path / "validation", max(validated, default=0))
            case callbacks.Summarised(step=step, metrics=metrics):
                self._write("train", step, metrics)
            case callbacks.Validated(step=step, evaluation=evaluation):
                self._write("validation", step, evaluation.metrics_to_show())
                self._draw(step, evaluation.metrics)
            case callbacks.Ended():
                for writer in self._writers.values():
                    writer.close()

    def _open(self, folder: Path, step: int) -> None:
        for path in folder.glob("events.out.tfevents.*"):
            if path.name.endswith(_EVALUATOR_SUFFIX) == self._is_evaluator:
                _drop_steps_after(path, step)
        suffix = _EVALUATOR_SUFFIX if self._is_evaluator else _TRAINER_SUFFIX
        self._writers[folder.name] = tf.summary.create_file_writer(str(folder), filename_suffix=suffix)

    def _write(self, split: str, step: int, metrics: Mapping[str, Any]) -> None:
        with self._writers[split].as_default(step):
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    tf.summary.scalar(name, value)
        self._writers[split].flush()

    def _draw(self, step: int, metrics: Mapping[str, Any]) -> None:
        task = adapt(self._started.task)
        if not (self._count and task.dataset):
            return
        examples, task = task.dataset["validation"], samples.at_threshold(task, metrics)
        found = samples.predict(task, self._started.model, examples, spread(len(examples), self._count))
        if not found[0].overlays(task)[1].style:
            self._count = 0
            return
        pictures = samples.thumbnails([sample.example["image"] for sample in found], _SIDE)
        with self._writers["validation"].as_default(step):
            for number, (sample, plain) in enumerate(zip(found, pictures, strict=True)):
                pair = [
                    drawing.draw(plain, each, task.info.classes, samples.min_score_of(task))
                    for each in sample.overlays(task)
                ]
                tf.summary.image(f"truth_and_prediction/{number}", _side_by_side(pair)[None])
        self._writers["validation"].flush()
