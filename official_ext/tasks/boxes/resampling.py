"""Average precision for each bootstrap resample, without matching or sorting again."""

from collections.abc import Sequence

import numpy as np

from official_ext.tasks.bootstrap import RESAMPLES, Resampled, Resamples
from official_ext.tasks.boxes.matching import IOU_THRESHOLDS, RIGHT, WRONG, Matches

_RECALLS = np.linspace(0, 1, 101)
# A class's longer curve is read at this many of its right detections, which bounds the time and the memory.
_MOST_POINTS = 2000


def _average_precisions(outcomes: np.ndarray, images: np.ndarray, to_find: np.ndarray, draws: Resamples) -> np.ndarray:
    """One class at one IoU. `outcomes` are in order of score, and `to_find` is by resample."""
    is_right, is_wrong = outcomes == RIGHT, outcomes == WRONG
    if not (count := int(is_right.sum())):
        return np.zeros(len(to_find))
    step = -(-count // _MOST_POINTS)
    # Each detection counts from the next point of the curve on. The last right one is always a point.
    places = (np.cumsum(is_right) - is_right + -count % step) // step
    right, wrong = (draws.running_counts(images[own], places[own], -(-count // step)) for own in (is_right, is_wrong))
    envelope = np.maximum.accumulate((right / np.maximum(right + wrong, 1))[::-1], axis=0)[::-1]
    # The first point to reach each recall, found for all resamples in one search by moving them apart.
    apart = np.arange(len(to_find))[:, None]
    recalls = right.T / np.maximum(to_find, 1)[:, None]
    first = np.searchsorted((recalls + 2 * apart).ravel(), _RECALLS + 2 * apart) - len(right) * apart
    return np.asarray(np.where(first < len(right), envelope[first.clip(max=len(right) - 1), apart], 0).mean(axis=1))


def average_precisions(images: list[Matches], classes: Sequence[str], draws: Resamples) -> Resampled:
    """`AP`, `AP50`, `AP75` and each class's `AP`. A resample leaves out the classes that it has no box of."""
    matches, numbers = Matches.joined(images), np.arange(len(images))
    image_of = numbers.repeat([len(each.classes) for each in images])
    counted = matches.counted[:, 0] & (matches.true_classes < len(classes))
    true_image = numbers.repeat([len(each.true_classes) for each in images])[counted]
    true_classes = matches.true_classes[counted]
    up_to_class = draws.running_counts(true_image, true_classes, len(classes))
    to_find = np.diff(up_to_class, axis=0, prepend=0).astype(np.float64)
    order = np.lexsort((-matches.scores, matches.classes))
    bounds = np.searchsorted(matches.classes[order], np.arange(len(classes) + 1))
    total, by_class = np.zeros((len(IOU_THRESHOLDS), 1 + RESAMPLES)), {}
    for label in np.unique(true_classes):
        rows = order[bounds[label] : bounds[label + 1]]
        columns = matches.outcomes[rows, 0].T
        own = np.array([_average_precisions(column, image_of[rows], to_find[label], draws) for column in columns])
        total += own
        by_class[f"AP/{classes[label]}"] = np.where(to_find[label] > 0, own.mean(axis=0), np.nan)
    means = total / np.where(to_find.any(axis=0), (to_find > 0).sum(axis=0), np.nan)
    return {"AP": means.mean(axis=0), "AP50": means[0], "AP75": means[5], **by_class}
