"""What a detector does at a threshold: its right, false and missed boxes, and the classes it confuses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.evaluation import confusion, intervals, thresholds
from official_ext.kinds.boxes import matching, tile_merging
from official_ext.kinds.boxes.matching import Pairs


def _joined(images: Sequence[Pairs], *names: str) -> list[np.ndarray]:
    return [np.concatenate([getattr(each, name) for each in images]) for name in names]


def _overall_curve(images: Sequence[Pairs], across_classes: bool) -> thresholds.Curve:
    scores, is_right, true_classes = _joined(images, "scores", "is_right", "true_classes")
    # No threshold may let an object's second class back in.
    floor = tile_merging.RIVALS_SHARE * float(scores.max(initial=0)) if across_classes else 0.0
    return dataclasses.replace(thresholds.Curve.of(scores, is_right, len(true_classes)), floor=floor)


def _alarms(counts: np.ndarray, has_crowd: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each image has no object and is given one, and whether it has none."""
    is_empty = (counts[:, 2] == 0) & ~np.array(has_crowd or False)
    return (is_empty & (counts[:, 1] > 0)).astype(int), is_empty.astype(int)


def scores(
    images: Sequence[Pairs],
    classes: Sequence[str],
    min_score: float | None = None,
    across_classes: bool = False,
    has_crowd: Sequence[bool] = (),
) -> dict[str, Any]:
    """The scores and the confusion matrix at `min_score`, and the best threshold, overall and for each class.

    The matrix has one more row, for false boxes, and one more column, for missed ones.

    Args:
        min_score: By default, the best threshold for these images.
        across_classes: Whether the detections were suppressed across classes.
        has_crowd: By image. One that has only a crowd is not empty.
    """
    labels, own, is_right, true_classes = _joined(images, "classes", "scores", "is_right", "true_classes")
    order, to_find = np.argsort(labels, kind="stable"), np.bincount(true_classes, minlength=len(classes))
    parts = np.split(order, np.searchsorted(labels[order], np.arange(1, len(classes))))
    curves = [thresholds.Curve.of(own[rows], is_right[rows], to_find[label]) for label, rows in enumerate(parts)]
    best = thresholds.summarize(overall := _overall_curve(images, across_classes), curves, classes)
    cut = next(each for each in (min_score, best[thresholds.BEST], matching.DEFAULT_MIN_SCORE) if each is not None)
    alarms, empty = _alarms(np.array([each.counts(cut) for each in images]), has_crowd)
    truth, predicted = np.hstack([each.cells(cut, len(classes)) for each in images])
    return {
        thresholds.MIN_SCORE: cut,
        **thresholds.scores_at(overall, cut),
        thresholds.FALSE_ALARMS: confusion.ratio(alarms.sum(), empty.sum()),
        **best,
        **confusion.as_details(confusion.count(truth, predicted, len(classes) + 1)),
        confusion.BACKGROUND: ["missed", "false"],
    }


def resample(
    images: Sequence[Pairs], draws: intervals.Resamples, has_crowd: Sequence[bool] = ()
) -> intervals.Resampled:
    """The overall ones of `scores`, with the thresholds held."""
    best = draws.scores.get(thresholds.BEST)
    counts, at_best = (
        np.array([each.counts(cut) for each in images])
        for cut in (draws.scores[thresholds.MIN_SCORE], np.inf if best is None else best)
    )
    return {
        **draws.precision_recall_f1(*counts.T),
        **draws.precision_recall_f1(at_best[:, 0], at_best[:, 1], at_best[:, 2], "best_"),
        thresholds.FALSE_ALARMS: draws.ratio(*_alarms(counts, has_crowd)),
    }
