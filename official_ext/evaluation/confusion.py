"""Accuracy, IoU and F1 from a confusion matrix, whose rows are the truth and whose columns the prediction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tf_keras
from scipy import sparse

from official_ext.evaluation import intervals, thresholds

# Scores from a confusion matrix, whose rows are the truth and whose columns the prediction.
# With many classes the matrix is sparse, so that its cost follows the mistakes and not the square of the classes.


Matrix: TypeAlias = np.ndarray | sparse.csr_array

MOST_IN_A_MATRIX = 256
# The detail that names a further last column and row, as a detector's matrix has for missed and false boxes.
BACKGROUND = "confusion_background"

_MOST_PAIRS_AT_ONCE = 1 << 21


def _count(truth: np.ndarray, predicted: np.ndarray, num_classes: int) -> Matrix:
    labelled = truth >= 0
    pairs = truth[labelled].astype(np.int64) * num_classes + predicted[labelled]
    if num_classes <= MOST_IN_A_MATRIX:
        return np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, num_classes)
    cells, counts = np.unique(pairs, return_counts=True)
    return sparse.csr_array((counts, np.divmod(cells, num_classes)), (num_classes, num_classes))


def count(truth: np.ndarray, predicted: np.ndarray, num_classes: int) -> Matrix:
    """The matrix of two arrays of class indices. Negative truths are left out."""
    if np.shape(truth) != np.shape(predicted):
        raise ValueError(f"The labels are {np.shape(truth)}, but the predictions {np.shape(predicted)}.")
    parts = np.size(truth) // _MOST_PAIRS_AT_ONCE + 1
    pieces = zip(np.array_split(np.ravel(truth), parts), np.array_split(np.ravel(predicted), parts), strict=True)
    return sum(_count(labels, guesses, num_classes) for labels, guesses in pieces)


def as_details(matrix: Matrix) -> dict[str, Any]:
    """`confusion_matrix`; or, if it is sparse, `confusion_counts`: [truth, predicted, count] for each cell in use."""
    if not sparse.issparse(matrix):
        return {"confusion_matrix": matrix}
    cells = sparse.coo_array(matrix)
    return {"confusion_counts": np.stack([cells.row, cells.col, cells.data], axis=1)}


def from_details(details: Mapping[str, Any], num_classes: int) -> sparse.csr_array | None:
    """The matrix in an evaluation's details. None unless it has a row and a column for each class."""
    shape = (num_classes, num_classes)
    try:
        if "confusion_counts" in details:
            truth, predicted, counts = np.reshape(details["confusion_counts"], (-1, 3)).astype(np.int64).T
            return sparse.csr_array((counts, (truth, predicted)), shape)
        matrix = np.asarray(details.get("confusion_matrix", ()), float)
    except (TypeError, ValueError):
        return None
    return sparse.csr_array(matrix) if matrix.shape == shape and matrix.size else None


def labels_of(details: Mapping[str, Any], classes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names of the rows and of the columns of the matrix in an evaluation's details."""
    further = [f"({name})" for name in details.get(BACKGROUND, ())]
    return [*classes, *further[1:]], [*classes, *further[:1]]


def margins(matrix: Matrix) -> np.ndarray:
    """[3, classes]: how often each class was right, true and predicted."""
    return np.stack([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)])


def ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def accuracy(matrix: Matrix) -> float | None:
    return ratio(matrix.trace(), matrix.sum())


def recalls(matrix: Matrix) -> list[float | None]:
    return list(map(ratio, matrix.diagonal(), matrix.sum(axis=1)))


def ious(matrix: Matrix) -> list[float | None]:
    """None for a class that is neither present nor predicted."""
    hits, true, predicted = margins(matrix)
    return list(map(ratio, hits, true + predicted - hits))


def mean_iou(matrix: Matrix) -> float | None:
    defined = [iou for iou in ious(matrix) if iou is not None]
    return ratio(sum(defined), len(defined))


DIRECTIONS = {
    **dict.fromkeys(("mean_iou", "iou", "accuracy", "f1", "precision", "recall"), "higher"),
    **dict.fromkeys(("error_rate", thresholds.FALSE_ALARMS), "lower"),
}


def class_scores(matrix: Matrix, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "mean_iou": mean_iou(matrix),
        "accuracy": accuracy(matrix),
        **{f"iou/{name}": iou for name, iou in zip(classes, ious(matrix), strict=True)},
        **as_details(matrix),
        "classes": list(classes),
    }


def binary_scores(matrix: np.ndarray) -> dict[str, float | None]:
    """Over all pixels; class 1 is the foreground."""
    (_, false_alarms), (misses, hits) = matrix
    return {
        "f1": ratio(2 * hits, 2 * hits + false_alarms + misses),
        "precision": ratio(hits, hits + false_alarms),
        "recall": ratio(hits, hits + misses),
        "error_rate": ratio(false_alarms + misses, matrix.sum()),
    }


def resample(
    classes: Sequence[str],
    draws: intervals.Resamples,
    measure: str = "confusion",
    as_matrix: Callable[[Any], Matrix] = lambda matrix: matrix,
) -> intervals.Resampled:
    """`class_scores` and `binary_scores`. A group counts in each by its pixels of that class."""
    pools, totals = draws.pooled(measure, lambda sums: margins(as_matrix(sums)))
    hits, true, predicted = totals.transpose(1, 0, 2)
    ious, mean = pools.class_ratios(hits, true + predicted - hits)
    right, labelled = hits.sum(axis=1), true.sum(axis=1)
    found: intervals.Resampled = {"mean_iou": mean, "accuracy": pools.ratio(right, labelled)}
    if len(classes) == 2:
        found |= pools.precision_recall_f1(hits[:, 1], predicted[:, 1], true[:, 1])
        found["error_rate"] = pools.ratio(labelled - right, labelled)
    return found | {f"iou/{name}": share for name, share in zip(classes, ious, strict=True)}


class TrainingScores(tf_keras.metrics.Metric):
    """Accuracy and mean IoU of the training batches. Its variable is `margins`, flattened."""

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
