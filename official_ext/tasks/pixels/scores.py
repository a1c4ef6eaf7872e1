"""Scores over pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.tasks import bootstrap, confusion, thresholds

DIRECTIONS = {
    **dict.fromkeys(("mean_iou", "iou", "accuracy", "f1", "precision", "recall"), "higher"),
    **dict.fromkeys(("error_rate", thresholds.FALSE_ALARMS), "lower"),
}


def class_scores(matrix: confusion.Matrix, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "mean_iou": confusion.mean_iou(matrix),
        "accuracy": confusion.accuracy(matrix),
        **{f"iou/{name}": iou for name, iou in zip(classes, confusion.ious(matrix), strict=True)},
        **confusion.as_details(matrix),
        "classes": list(classes),
    }


def binary_scores(matrix: np.ndarray) -> dict[str, float | None]:
    """Over all pixels; class 1 is the foreground."""
    (_, false_alarms), (misses, hits) = matrix
    return {
        "f1": confusion.ratio(2 * hits, 2 * hits + false_alarms + misses),
        "precision": confusion.ratio(hits, hits + false_alarms),
        "recall": confusion.ratio(hits, hits + misses),
        "error_rate": confusion.ratio(false_alarms + misses, matrix.sum()),
    }


def resample(
    classes: Sequence[str],
    draws: bootstrap.Resamples,
    measure: str = "confusion",
    as_matrix: Callable[[Any], confusion.Matrix] = lambda matrix: matrix,
) -> bootstrap.Resampled:
    """`class_scores` and `binary_scores`. A group counts in each by its pixels of that class."""
    pools, margins = draws.pooled(measure, lambda sums: confusion.margins(as_matrix(sums)))
    hits, true, predicted = margins.transpose(1, 0, 2)
    ious, mean = pools.class_ratios(hits, true + predicted - hits)
    right, labelled = hits.sum(axis=1), true.sum(axis=1)
    found: bootstrap.Resampled = {"mean_iou": mean, "accuracy": pools.ratio(right, labelled)}
    if len(classes) == 2:
        found |= pools.precision_recall_f1(hits[:, 1], predicted[:, 1], true[:, 1])
        found["error_rate"] = pools.ratio(labelled - right, labelled)
    return found | {f"iou/{name}": share for name, share in zip(classes, ious, strict=True)}


class TrainingScores(tf_keras.metrics.Metric):
    """Accuracy and mean IoU of the training batches. Its variable is `confusion.margins`, flattened."""

    def __init__(self, num_classes: int) -> None:
        super().__init__(name="training_scores", dtype="float64")
        self.counts = self.add_weight("counts", (3 * num_classes,), initializer="zeros")

    def update_state(self, masks: tf.Tensor, predicted: tf.Tensor) -> None:
        # On a GPU, arithmetic in int32 is done by the host.
        truth, guess = (tf.reshape(tf.cast(each, tf.int64), [-1]) for each in (masks, predicted))
        # One-hot rows of -1 are all zero. A segment sum would not be deterministic on every GPU.
        none = tf.constant(-1, tf.int64)
        marked = tf.stack([tf.where(truth == guess, truth, none), truth, tf.where(truth >= 0, guess, none)], axis=1)
        rows = tf.reshape(tf.one_hot(marked, self.counts.shape[0] // 3), [-1, self.counts.shape[0]])
        self.counts.assign_add(tf.cast(tf.reduce_sum(rows, axis=0), tf.float64))

    def reset_state(self) -> None:
        self.counts.assign(tf.zeros(self.counts.shape, tf.float64))

    def result(self) -> dict[str, tf.Tensor]:
        hits, true, predicted = tf.split(tf.convert_to_tensor(self.counts), 3)
        unions = true + predicted - hits
        present = tf.reduce_sum(tf.cast(unions > 0, tf.float64))
        mean_iou = tf.reduce_sum(tf.math.divide_no_nan(hits, unions)) / present
        return {"accuracy": tf.reduce_sum(hits) / tf.reduce_sum(true), "mean_iou": mean_iou}
