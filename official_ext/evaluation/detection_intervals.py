"""A detector's scores for each bootstrap resample, without matching or sorting again."""

from collections.abc import Sequence

import numpy as np

from official_ext.evaluation import thresholds
from official_ext.evaluation.average_precision import IOU_THRESHOLDS, RIGHT, WRONG, Matches
from official_ext.evaluation.intervals import RESAMPLES, Resampled, Resamples, table
from official_ext.kinds.boxes.matching import Pairs

_RECALLS = np.linspace(0, 1, 101)
# A class's longer curve is read at this many of its right detections, which bounds the time and the memory.
_MOST_POINTS = 2000
# Weights are added up in float32, which must not keep a resample from its full recall.
_ROUNDING = np.append(0, np.full(RESAMPLES, 1e-5))[:, None]
_SIZES = ("", "s", "m", "l")


def _average_precisions(outcomes: np.ndarray, images: np.ndarray, to_find: np.ndarray, draws: Resamples) -> np.ndarray:
    """One class at one IoU. `outcomes` are in order of score, and `to_find` is by resample."""
    is_right, is_wrong = outcomes == RIGHT, outcomes == WRONG
    if not (count := int(is_right.sum())):
        return np.zeros(len(to_find))
    step = -(-count // _MOST_POINTS)
    # Each detection counts from the next point of the curve on. The last right one is always a point.
    places = (np.cumsum(is_right) - is_right + -count % step) // step
    right, wrong = (draws.running_counts(images[own], places[own], -(-count // step)) for own in (is_right, is_wrong))
    envelope = np.maximum.accumulate((right / np.maximum(right + wrong, 1e-12))[::-1], axis=0)[::-1]
    # The first point to reach each recall, found for all resamples in one search by moving them apart.
    apart = np.arange(len(to_find))[:, None]
    recalls = right.T / to_find[:, None] + _ROUNDING
    first = np.searchsorted((recalls + 2 * apart).ravel(), _RECALLS + 2 * apart) - len(right) * apart
    return np.asarray(np.where(first < len(right), envelope[first.clip(max=len(right) - 1), apart], 0).mean(axis=1))


def coco_scores(images: list[Matches], classes: Sequence[str], draws: Resamples) -> Resampled:
    """COCO's figures, and each class's `AP`."""
    matches, numbers, shape = Matches.joined(images), np.arange(len(images)), (len(images), len(classes))
    image_of = numbers.repeat([len(each.classes) for each in images])
    true_image = numbers.repeat([len(each.true_classes) for each in images])
    order = np.lexsort((-matches.scores, matches.classes))
    bounds = np.searchsorted(matches.classes[order], np.arange(len(classes) + 1))
    found: Resampled = {}
    for area, size in enumerate(_SIZES):
        counted = matches.counted[:, area] & (matches.true_classes < len(classes))
        truth = table(true_image[counted], matches.true_classes[counted], shape)
        to_find, outcomes = draws.totals(truth), matches.outcomes[:, area]
        averages = np.full((len(IOU_THRESHOLDS), *to_find.shape), np.nan, np.float32)
        for label in np.flatnonzero(to_find[0]):
            rows = order[bounds[label] : bounds[label + 1]]
            for at, column in enumerate(outcomes[rows].T):
                averages[at, :, label] = _average_precisions(column, image_of[rows], to_find[:, label], draws)
        by_class, found[f"AP{size}"] = draws.of_classes(averages.mean(axis=0, dtype=np.float64), truth)
        if not size:
            found |= {f"AP{iou}": draws.of_classes(averages[at], truth)[1] for iou, at in ((50, 0), (75, 5))}
            found |= {f"AP/{name}": share for name, share in zip(classes, by_class, strict=True)}
        hits = (outcomes == RIGHT) & (matches.classes < len(classes))[:, None]
        limits = {name: int(name[5:]) for name in draws.scores if name.startswith("ARmax") and name[5:].isdigit()}
        for name, most in ({f"AR{size}": np.inf} if size else limits).items():
            rows = np.nonzero(hits & (matches.ranks < most)[:, None])[0]
            right = table(image_of[rows], matches.classes[rows], shape) / len(IOU_THRESHOLDS)
            found[name] = draws.class_ratios(right, truth)[1]
    return found


def class_f1s(images: Sequence[Pairs], classes: Sequence[str], draws: Resamples) -> Resampled:
    """Each class's `best_f1`, with its threshold held."""
    numbers, shape = np.arange(len(images)), (len(images), len(classes))
    labels, scores, is_right, true_classes = (
        np.concatenate([getattr(each, name) for each in images])
        for name in ("classes", "scores", "is_right", "true_classes")
    )
    cuts = np.array([draws.scores.get(f"{thresholds.BEST}/{name}") for name in classes], float)
    image_of, kept = numbers.repeat([len(each.classes) for each in images]), scores >= cuts[labels]
    truth = table(numbers.repeat([len(each.true_classes) for each in images]), true_classes, shape)
    right, found = (table(image_of[rows], labels[rows], shape) for rows in (kept & is_right, kept))
    shares, _ = draws.class_ratios(2 * right, found + truth)
    return {f"best_f1/{name}": share for name, share in zip(classes, shares, strict=True)}
