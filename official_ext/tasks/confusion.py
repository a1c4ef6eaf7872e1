"""Scores from a confusion matrix, whose rows are the truth and whose columns the prediction.

With many classes the matrix is sparse, so that its cost follows the mistakes and not the square of the classes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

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
