"""Scores for several labels an image. A test holds them equal to scikit-learn's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # `scipy.stats` takes a third of a second to import, so it waits until it is used.
from scipy import special

from official_ext.data.source import Example
from official_ext.evaluation import intervals, thresholds
from official_ext.evaluation.confusion import ratio

SCORE_NAMES = ("mAP", "AP", "roc_auc", "f1", "macro_f1", "precision", "recall", "exact_match")

_RECALLS = np.linspace(0, 1, 101)
_MOST_CURVES = 256
# In a resample, a class's longer curve is read at this many points.
_MOST_POINTS = 2000


def measure(example: Example, prediction: Example) -> dict[str, Any]:
    truth, found = example["labels"], prediction["labels"] > 0
    return {
        # Logits rank as probabilities do, but float32 does not round the sure ones to a tie.
        "rows": [(np.flatnonzero(truth), np.array(prediction["logits"], np.float32))],
        "counts": np.stack([truth & found, truth, found]),
        "found": [np.flatnonzero(found)],
        "exact": int(np.array_equal(truth, found)),
    }


def _curve(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The precision and the recall at each distinct score, from the highest."""
    order = np.argsort(-scores, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
    hits = np.cumsum(truth[order])[ends]
    return hits / (ends + 1), hits / hits[-1]


def _roc_auc(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that an image with the class scores above one without it."""
    positives = int(truth.sum())
    wins = scipy.stats.rankdata(scores)[truth].sum(dtype=np.float64) - positives * (positives + 1) / 2
    return ratio(wins, positives * (len(truth) - positives))


def _mean(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))


def _tables(sums: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The truth and the logits, [images, classes]."""
    logits = np.stack([row for _, row in sums["rows"]])
    truth = np.zeros(logits.shape, bool)
    for image, (labels, _) in enumerate(sums["rows"]):
        truth[image, labels] = True
    return truth, logits


def _best_thresholds(truth: np.ndarray, logits: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    probs = special.expit(logits)
    by_class = [thresholds.Curve.of(own, has, has.sum()) for own, has in zip(probs.T, truth.T, strict=True)]
    return thresholds.summarize(thresholds.Curve.of(probs.ravel(), truth.ravel(), truth.sum()), by_class, classes)


def best_threshold(sums: dict[str, Any]) -> float | None:
    truth, logits = _tables(sums)
    return thresholds.Curve.of(special.expit(logits).ravel(), truth.ravel(), truth.sum()).best()


def cut_at(threshold: float, sums: dict[str, Any]) -> dict[str, Any]:
    """The sums as `measure` would have given them at that threshold."""
    truth, logits = _tables(sums)
    found = special.expit(logits) > threshold
    counts, exact = np.stack([truth & found, truth, found]).sum(axis=1), int((truth == found).all(axis=1).sum())
    return {**sums, "counts": counts, "found": list(map(np.flatnonzero, found)), "exact": exact}


def _alarms(sums: dict[str, Any]) -> np.ndarray:
    """[2, images]: whether an image that has no class is given one, and whether it has none."""
    is_empty = np.array([not len(labels) for labels, _ in sums["rows"]])
    return np.stack([is_empty & [len(found) > 0 for found in sums["found"]], is_empty]).astype(int)


def summarize(sums: dict[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    """A class that no image has is given no AP, and is left out of the means over classes."""
    truth, logits = _tables(sums)
    hits, true, found = sums["counts"]
    precisions: list[float | None] = [None] * len(classes)
    areas, curves = precisions.copy(), {}
    for label in np.flatnonzero(true).tolist():
        precision, recall = _curve(truth[:, label], logits[:, label])
        precisions[label] = float(precision @ np.diff(recall, prepend=0))
        areas[label] = _roc_auc(truth[:, label], logits[:, label])
        if len(classes) <= _MOST_CURVES:
            curves[classes[label]] = precision[np.searchsorted(recall, _RECALLS.clip(1e-9))].tolist()
    f1 = list(map(ratio, 2 * hits, true + found))
    by_class = {
        "AP": precisions,
        "roc_auc": areas,
        "f1": f1,
        "precision": list(map(ratio, hits, found)),
        "recall": list(map(ratio, hits, true)),
    }
    return {
        "mAP": _mean(precisions),
        "roc_auc": _mean(areas),
        "f1": ratio(2 * hits.sum(), true.sum() + found.sum()),
        "macro_f1": _mean([f1[label] for label in np.flatnonzero(true)]),
        "precision": ratio(hits.sum(), found.sum()),
        "recall": ratio(hits.sum(), true.sum()),
        "exact_match": sums["exact"] / sums["num_examples"],
        thresholds.FALSE_ALARMS: ratio(*_alarms(sums).sum(axis=1)),
        **{f"{score}/{name}": own[at] for score, own in by_class.items() for at, name in enumerate(classes)},
        **_best_thresholds(truth, logits, classes),
        "classes": list(classes),
        "precision_recall": curves,
    }


def _resampled_areas(truth: np.ndarray, scores: np.ndarray, draws: intervals.Resamples) -> np.ndarray:
    """[2, resamples]: one class's AP and ROC AUC."""
    levels = np.unique(scores[truth])
    levels = levels[:: -(-len(levels) // _MOST_POINTS)][::-1]
    images, places = np.arange(len(scores)), np.searchsorted(-levels, -scores)
    hits, misses = (draws.running_counts(images[own], places[own], len(levels)) for own in (truth, ~truth))
    above = draws.running_counts(images[~truth], np.searchsorted(-levels, -scores[~truth], "right"), len(levels))
    gains = np.diff(hits, axis=0, prepend=0) / hits[-1]
    beaten = 1 - (misses + above) / 2 / draws.totals(~truth)
    return np.stack([(gains * hits / (hits + misses)).sum(axis=0), (gains * beaten).sum(axis=0)])


def resample(sums: dict[str, Any], classes: Sequence[str], draws: intervals.Resamples) -> intervals.Resampled:
    """The best thresholds are held."""
    truth, logits = _tables(sums)
    found, areas = np.zeros_like(truth), np.full((2, 1 + intervals.RESAMPLES, len(classes)), np.nan)
    for image, labels in enumerate(sums["found"]):
        found[image, labels] = True
    for label in np.flatnonzero(truth.any(axis=0)):
        areas[..., label] = _resampled_areas(truth[:, label], logits[:, label], draws)
    names = [thresholds.BEST, *(f"{thresholds.BEST}/{name}" for name in classes)]
    cuts, probs = np.array([draws.scores.get(name) for name in names], float), special.expit(logits)
    true, hits, at_own_cut = truth.astype(np.uint8), truth & found, probs >= cuts[1:]
    f1 = draws.totals(2 * hits) / draws.totals(true + found)
    by_class = {
        "AP": draws.of_classes(areas[0], true),
        # It is as unsure as the rarer side makes it.
        "roc_auc": draws.of_classes(areas[1], np.where(truth.mean(axis=0) <= 0.5, true, 1 - true)),
        "f1": draws.of_classes(f1, true + found),
        "precision": draws.class_ratios(hits, found),
        "recall": draws.class_ratios(hits, true),
        "best_f1": draws.class_ratios(2 * (truth & at_own_cut), true + at_own_cut),
    }
    scores: intervals.Resampled = {
        "mAP": by_class["AP"][1],
        "roc_auc": by_class["roc_auc"][1],
        "macro_f1": draws.of_classes(np.where(truth.any(axis=0), f1, np.nan), true + found)[1],
        "exact_match": draws.ratio((truth == found).all(axis=1), np.ones(len(truth))),
        thresholds.FALSE_ALARMS: draws.ratio(*_alarms(sums)),
    }
    for prefix, kept in (("", found), ("best_", probs >= cuts[0])):
        scores |= draws.precision_recall_f1((truth & kept).sum(axis=1), kept.sum(axis=1), truth.sum(axis=1), prefix)
    return scores | {
        f"{score}/{name}": own[at] for score, (own, _) in by_class.items() for at, name in enumerate(classes)
    }
