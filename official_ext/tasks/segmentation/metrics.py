"""Segmentation scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.tasks import confusion

DIRECTIONS = {
    **dict.fromkeys(("mean_iou", "iou", "accuracy", "f1", "precision", "recall"), "higher"),
    "error_rate": "lower",
}


def scores(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "mean_iou": confusion.mean_iou(matrix),
        "accuracy": confusion.accuracy(matrix),
        **{f"iou/{name}": iou for name, iou in zip(classes, confusion.ious(matrix), strict=True)},
        "confusion_matrix": matrix,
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


class TrainingScores(tf_keras.metrics.Metric):
    """Accuracy and mean IoU of the training batches."""

    def __init__(self, num_classes: int) -> None:
        super().__init__(name="training_scores", dtype="float64")
        self.matrix = self.add_weight("matrix", (num_classes, num_classes), initializer="zeros")

    def update_state(self, masks: tf.Tensor, predicted: tf.Tensor) -> None:
        classes = self.matrix.shape[0]
        truth, guess = (tf.one_hot(tf.reshape(each, [-1]), classes) for each in (masks, predicted))
        self.matrix.assign_add(tf.cast(tf.matmul(truth, guess, transpose_a=True), tf.float64))

    def reset_state(self) -> None:
        self.matrix.assign(tf.zeros(self.matrix.shape, tf.float64))

    def result(self) -> dict[str, tf.Tensor]:
        matrix = tf.convert_to_tensor(self.matrix)
        hits = tf.linalg.diag_part(matrix)
        unions = tf.reduce_sum(matrix, axis=0) + tf.reduce_sum(matrix, axis=1) - hits
        present = tf.reduce_sum(tf.cast(unions > 0, tf.float64))
        mean_iou = tf.reduce_sum(tf.math.divide_no_nan(hits, unions)) / present
        return {"accuracy": tf.reduce_sum(hits) / tf.reduce_sum(matrix), "mean_iou": mean_iou}
