"""Precision, recall and F1 against the confidence threshold, and the threshold with the best F1."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

BEST = "best_threshold"
# The threshold that the other scores are taken at, and the share of images with no object in which one is found.
# Among the sums of a part of a split, MIN_SCORE is that of the whole.
MIN_SCORE, FALSE_ALARMS = "min_score", "false_alarm_rate"
SCORE_NAMES = ("precision", "recall", "f1")
# Pixels are too many to sort, so their probabilities are counted in this many bins.
BINS = 100

_DRAWN_AT = np.linspace(0, 1, BINS + 1)
_MOST_CLASS_CURVES = 12
_MOST_PIXELS_AT_ONCE = 1 << 21


def _between(low: float, high: float) -> float:
    """A short number in the middle half of a gap, so that rounding moves no score across it."""
    middle = (low + high) / 2
    rounded = (round(middle, digits) for digits in range(2, 17))
    return next((each for each in rounded if abs(each - middle) <= (high - low) / 4), middle)


def ratios(right: Any, kept: Any, to_find: Any) -> dict[str, np.ndarray]:
    """Precision, recall and F1 from counts or arrays of them; NaN where undefined."""
    with np.errstate(invalid="ignore"):
        values = np.divide(right, kept), np.divide(right, to_find), np.divide(2 * right, kept + to_find)
    return dict(zip(SCORE_NAMES, values, strict=True))


@dataclasses.dataclass(frozen=True)
class Curve:
    """What each threshold keeps.

    Attributes:
        scores: The distinct scores, from the highest.
        right, kept: How many predictions with at least that score are right, and how many there are.
        floor: No threshold is chosen under this.
    """

    scores: np.ndarray
    right: np.ndarray
    kept: np.ndarray
    to_find: int
    floor: float = 0.0

    @classmethod
    def of(cls, scores: np.ndarray, is_right: np.ndarray, to_find: int) -> "Curve":
        order = np.argsort(-scores)
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        return cls(scores[order][ends].astype(np.float64), np.cumsum(is_right[order])[ends], ends + 1, int(to_find))

    @classmethod
    def of_histogram(cls, counts: np.ndarray) -> "Curve":
        """From what `histogram` gives. Its best threshold never cuts through a bin that is in use."""
        used = np.flatnonzero(counts[:, 1:].any(axis=0))[::-1] + 1
        wrong, right = counts[:, used].cumsum(axis=1)
        return cls((used + 0.5) / BINS, right, right + wrong, int(counts[1].sum()), 0.5 / BINS)

    def at(self, thresholds: float | np.ndarray) -> dict[str, np.ndarray]:
        places = np.searchsorted(-self.scores, -np.asarray(thresholds), "right")
        return ratios(np.append(0, self.right)[places], np.append(0, self.kept)[places], self.to_find)

    def best(self) -> float | None:
        """The threshold with the highest F1. None where no prediction is right."""
        right = np.where(self.scores >= self.floor, self.right, 0)
        if not right.any():
            return None
        place = int(np.argmax(right / (self.kept + self.to_find)))
        return _between(max(float(np.append(self.scores, 0)[place + 1]), self.floor), float(self.scores[place]))


def histogram(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """[2, BINS]: the pixels of class 0 and of class 1 by probability. A bin holds its upper edge."""
    counts, truth, probabilities = np.zeros(2 * BINS, np.int64), np.ravel(truth), np.ravel(probabilities)
    for start in range(0, len(truth), _MOST_PIXELS_AT_ONCE):
        labels, part = truth[start : start + _MOST_PIXELS_AT_ONCE], probabilities[start : start + _MOST_PIXELS_AT_ONCE]
        bins = np.ceil(part * BINS, dtype=np.float32)
        cells = np.fmax(bins - 1, 0).astype(np.int16) + labels * BINS  # fmax takes NaN for 0.
        counts += np.bincount(cells[labels >= 0], minlength=2 * BINS)
    return counts.reshape(2, BINS)


def bins_above(threshold: float) -> np.ndarray:
    """[BINS]: whether a bin of `histogram` lies above a threshold that `Curve.of_histogram` chose."""
    return np.asarray((np.arange(BINS) + 0.5) / BINS >= threshold)


def scores_at(curve: Curve, threshold: float) -> dict[str, float | None]:
    return {name: None if np.isnan(value) else float(value) for name, value in curve.at(threshold).items()}


def _at_best(curve: Curve) -> dict[str, float | None]:
    best = curve.best()
    return {BEST: best, **scores_at(curve, np.inf if best is None else best)}


def summarize(overall: Curve, by_class: Sequence[Curve] = (), classes: Sequence[str] = ()) -> dict[str, Any]:
    """This split's best threshold with the scores at it, each class's own, and the curves for the report."""
    results: dict[str, Any] = {name if name == BEST else f"best_{name}": at for name, at in _at_best(overall).items()}
    own = dict(zip(classes, map(_at_best, by_class), strict=True))
    results |= {f"{BEST}/{name}": scores[BEST] for name, scores in own.items()}
    results |= {f"best_f1/{name}": scores["f1"] for name, scores in own.items()}
    largest = sorted(range(len(classes)), key=lambda label: -by_class[label].to_find)[:_MOST_CLASS_CURVES]
    drawn = {classes[label]: by_class[label] for label in sorted(largest) if by_class[label].to_find}
    results["confidence_curves"] = {
        **{name: values.round(4) for name, values in overall.at(_DRAWN_AT).items()},
        "f1_of_classes": {name: curve.at(_DRAWN_AT)["f1"].round(4) for name, curve in drawn.items()},
    }
    return results
