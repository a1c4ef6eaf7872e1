"""Keras metrics as plain sums, which add across loops and processes and fit in a checkpoint's state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tf_keras

from official_ext.common import files
from official_ext.evaluation import confusion

Sums = dict[str, Any]

LOSS = "training_loss"
_PREFIX = "metric_variable:"


def _variables(metrics: Sequence[tf_keras.metrics.Metric]) -> dict[str, Any]:
    listed = [variable for metric in metrics for variable in metric.variables]
    return {f"{_PREFIX}{place}": variable for place, variable in enumerate(listed)}


def drain(metrics: Sequence[tf_keras.metrics.Metric]) -> Sums:
    """Reads the metrics' variables, and resets them."""
    sums = {name: np.asarray(variable.numpy(), np.float64) for name, variable in _variables(metrics).items()}
    for metric in metrics:
        metric.reset_state()
    return sums


def add(parts: Iterable[Mapping[str, Any]]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, value in part.items():
            total[name] = np.add(total.get(name, 0.0), value)
    return total


def from_checkpoint(metrics: Sequence[tf_keras.metrics.Metric], sums: Sums) -> Sums:
    """Stored sums in the metrics' shapes. Format 1 kept a per-pixel task's counts as a whole confusion matrix."""
    flat = [name for name, variable in _variables(metrics).items() if variable.shape.rank == 1]
    matrices = {name: np.array(sums[name]) for name in flat if np.ndim(sums.get(name, 0)) == 2}
    return sums | {name: confusion.margins(matrix).ravel() for name, matrix in matrices.items()}


def logs_in(sums: Sums) -> Sums:
    """The sums that are not a metric's variables."""
    return {name: value for name, value in sums.items() if not name.startswith(_PREFIX)}


def results(metrics: Sequence[tf_keras.metrics.Metric], sums: Sums) -> dict[str, Any]:
    """What the metrics give for drained sums. It leaves them reset."""
    for name, variable in _variables(metrics).items():
        # Assigning to a mirrored metric would divide the sum among all the job's replicas. The other copies are 0.
        first_copy = getattr(variable, "values", [variable])[0]
        first_copy.assign(np.asarray(sums[name], variable.dtype.as_numpy_dtype))
    values = {}
    for metric in metrics:
        result = metric.result()
        values.update(files.plain(result if isinstance(result, dict) else {metric.name: result}))
        metric.reset_state()
    return values
