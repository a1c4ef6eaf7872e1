"""What a detector does at its best threshold: its right, false and missed boxes, and the classes it confuses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.kinds.box_pairs import Pairs
from official_ext.tasks import confusion, thresholds


def _joined(images: Sequence[Pairs], *names: str) -> list[np.ndarray]:
    return [np.concatenate([getattr(each, name) for each in images]) for name in names]


def _overall_curve(images: Sequence[Pairs]) -> thresholds.Curve:
    scores, is_right, true_classes = _joined(images, "scores", "is_right", "true_classes")
    return thresholds.Curve.of(scores, is_right, len(true_classes))


def scores(images: Sequence[Pairs], classes: Sequence[str]) -> dict[str, Any]:
    """The best threshold, overall and for each class, and the confusion matrix at it.

    The matrix has one more row, for false boxes, and one more column, for missed ones.
    """
    labels, own, is_right, true_classes = _joined(images, "classes", "scores", "is_right", "true_classes")
    order, to_find = np.argsort(labels, kind="stable"), np.bincount(true_classes, minlength=len(classes))
    parts = np.split(order, np.searchsorted(labels[order], np.arange(1, len(classes))))
    curves = [thresholds.Curve.of(own[rows], is_right[rows], to_find[label]) for label, rows in enumerate(parts)]
    results: dict[str, Any] = thresholds.summarize(_overall_curve(images), curves, classes)
    if (best := results[thresholds.BEST]) is None:
        return results
    truth, predicted = np.hstack([each.cells(best, len(classes)) for each in images])
    matrix = confusion.count(truth, predicted, len(classes) + 1)
    return {**results, **confusion.as_details(matrix), confusion.BACKGROUND: ["missed", "false"]}


def counts_at_best(images: Sequence[Pairs]) -> np.ndarray:
    """[images, 3]: each one's `counts`, at the threshold that is best for them all."""
    best = _overall_curve(images).best()
    return np.array([each.counts(np.inf if best is None else best) for each in images])
