"""TensorBoard events, in the run's train/ and validation/ folders."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from official_ext.training import events


class TensorBoard:
    """A listener."""

    def __init__(self) -> None:
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Started(run=run):
                self._writers = {
                    name: tf.summary.create_file_writer(str(run.path / name)) for name in ("train", "validation")
                }
            case events.Summarised(step=step, metrics=metrics):
                self._write("train", step, metrics)
            case events.Validated(step=step, evaluation=evaluation):
                self._write("validation", step, evaluation.metrics)
            case events.Ended():
                for writer in self._writers.values():
                    writer.close()

    def _write(self, split: str, step: int, metrics: Mapping[str, Any]) -> None:
        with self._writers[split].as_default(step):
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    tf.summary.scalar(name, value)
        self._writers[split].flush()
