"""What a detector does at its best threshold: its right, false and missed boxes, and the classes it confuses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.kinds import box_merging
from official_ext.kinds.box_pairs import Pairs
from official_ext.tasks import confusion, thresholds


def _joined(images: Sequence[Pairs], *names: str) -> list[np.ndarray]:
    return [np.concatenate([getattr(each, name) for each in images]) for name in names]


def _overall_curve(images: Sequence[Pairs], across_classes: bool) -> thresholds.Curve:
    scores, is_right, true_classes = _joined(images, "scores", "is_right", "true_classes")
    # No threshold may let an object's second class back in.
    floor = box_merging.RIVALS_SHARE * float(scores.max(initial=0)) if across_classes else 0.0
    return dataclasses.replace(thresholds.Curve.of(scores, is_right, len(true_classes)), floor=floor)


def scores(images: Sequence[Pairs], classes: Sequence[str], across_classes: bool = False) -> dict[str, Any]:
    """The best threshold, overall and for each class, and the confusion matrix at it.

    The matrix has one more row, for false boxes, and one more column, for missed ones.
    """
    labels, own, is_right, true_classes = _joined(images, "classes", "scores", "is_right", "true_classes")
    order, to_find = np.argsort(labels, kind="stable"), np.bincount(true_classes, minlength=len(classes))
    parts = np.split(order, np.searchsorted(labels[order], np.arange(1, len(classes))))
    curves = [thresholds.Curve.of(own[rows], is_right[rows], to_find[label]) for label, rows in enumerate(parts)]
    results: dict[str, Any] = thresholds.summarize(_overall_curve(images, across_classes), curves, classes)
    if (best := results[thresholds.BEST]) is None:
        return results
    truth, predicted = np.hstack([each.cells(best, len(classes)) for each in images])
    matrix = confusion.count(truth, predicted, len(classes) + 1)
    return {**results, **confusion.as_details(matrix), confusion.BACKGROUND: ["missed", "false"]}


def counts_at(images: Sequence[Pairs], threshold: float | None) -> np.ndarray:
    """[images, 3]: each one's `counts`. With no threshold, nothing is kept."""
    return np.array([each.counts(np.inf if threshold is None else threshold) for each in images])
