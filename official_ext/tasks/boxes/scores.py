"""COCO's scores from each image's matches. A test holds them equal to pycocotools'."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.tasks.boxes.matching import AREA_RANGES, IOU_THRESHOLDS, RIGHT, WRONG, Matches

SCORE_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "ARmax1", "ARmax10", "ARmax100", "ARs", "ARm", "ARl")

_RECALLS = np.linspace(0, 1, 101)
_MOST_DETECTIONS = (1, 10, 100)


def _precisions(outcomes: np.ndarray, to_find: int) -> np.ndarray:
    """At each of _RECALLS, the best precision with at least that recall. `outcomes` are in order of score."""
    # Precision peaks only at a right detection, so the others need no point on the curve.
    wrong = np.cumsum(outcomes == WRONG)[outcomes == RIGHT]
    right = np.arange(1, len(wrong) + 1)
    best_from_here = np.maximum.accumulate((right / (right + wrong + np.spacing(1)))[::-1])[::-1]
    return np.append(best_from_here, 0)[np.searchsorted(right / to_find, _RECALLS)]


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def coco_scores(images: list[Matches], classes: Sequence[str]) -> dict[str, Any]:
    """The twelve figures and each class's AP, None where there is no truth; and each class's curve at IoU 0.5."""
    matches = Matches.joined(images)
    edges = np.arange(len(classes) + 1) - 0.5  # A class index outside `classes` is left out.
    to_find = np.stack([np.histogram(matches.true_classes[own], edges)[0] for own in matches.counted.T])
    order = np.lexsort((-matches.scores, matches.classes))
    bounds = np.searchsorted(matches.classes[order], edges)
    average = np.full((len(AREA_RANGES), len(IOU_THRESHOLDS), len(classes)), np.nan)
    recall = np.full((len(_MOST_DETECTIONS), *average.shape), np.nan)
    curves = {}
    for area, label in np.argwhere(to_find):
        rows, count = order[bounds[label] : bounds[label + 1]], to_find[area, label]
        outcomes = matches.outcomes[rows, area]
        precisions = np.array([_precisions(column, count) for column in outcomes.T])
        average[area, :, label] = precisions.mean(axis=1)
        for place, most in enumerate(_MOST_DETECTIONS):
            recall[place, area, :, label] = (outcomes[matches.ranks[rows] < most] == RIGHT).sum(axis=0) / count
        if area == 0:
            curves[classes[label]] = precisions[0].tolist()
    figures = [average[0], average[0, 0], average[0, 5], *average[1:], *recall[:, 0], *recall[-1, 1:]]
    return {
        **dict(zip(SCORE_NAMES, map(_mean, figures), strict=True)),
        **{f"AP/{name}": _mean(own) for name, own in zip(classes, average[0].T, strict=True)},
        "classes": list(classes),
        "precision_recall": curves,
    }
