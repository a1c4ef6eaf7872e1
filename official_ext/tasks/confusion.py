"""Scores from a confusion matrix, whose rows are the truth and whose columns the prediction."""

import numpy as np


def count(truth: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """The matrix of two arrays of class indices. Negative truths are left out."""
    labelled = truth >= 0
    pairs = truth[labelled].astype(np.int64) * num_classes + predicted[labelled]
    return np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, num_classes)


def ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def accuracy(matrix: np.ndarray) -> float | None:
    return ratio(np.trace(matrix), matrix.sum())


def recalls(matrix: np.ndarray) -> list[float | None]:
    return list(map(ratio, np.diag(matrix), matrix.sum(axis=1)))


def ious(matrix: np.ndarray) -> list[float | None]:
    """None for a class that is neither present nor predicted."""
    return list(map(ratio, np.diag(matrix), matrix.sum(axis=0) + matrix.sum(axis=1) - np.diag(matrix)))


def mean_iou(matrix: np.ndarray) -> float | None:
    defined = [iou for iou in ious(matrix) if iou is not None]
    return ratio(sum(defined), len(defined))
