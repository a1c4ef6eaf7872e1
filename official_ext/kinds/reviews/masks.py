"""Reviews of masks: the regions where a sure prediction differs from the label, away from the edges of both."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from official_ext.kinds.fields import Arrays
from official_ext.kinds.reviews.base import NOTHING, AuditedSplit, Review, Suspicion

_SIDE = 192
# Edges may be this share of the image's side apart.
_EDGE_SLACK = 0.012
# Added to each class's area, as a share of the image, so that a speck is no finding.
_LEAST_AREA = 0.03
# The excess share of a class that is in dispute at a score of one half.
_HALF_AT = 0.1
_USUAL = 0.5


@dataclasses.dataclass(frozen=True, slots=True)
class MaskReview(Review):
    """One image.

    Attributes:
        labels, disputed: The classes that are labelled or predicted, and the share of each one's area in dispute.
        largest: The largest disputed region: its label, its predicted class and its share of the image.
    """

    accuracy: float | None
    mean_iou: float | None
    labels: np.ndarray
    disputed: np.ndarray
    largest: tuple[int, int, float] | None = None
    region: Sequence[float] | None = None

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        return {"mean_iou": self.mean_iou, "accuracy": self.accuracy}


def _scores(truth: np.ndarray, predicted: np.ndarray) -> tuple[float | None, float | None]:
    """Pixel accuracy, and the mean IoU of the classes that are labelled or predicted."""
    count = max(int(truth.max()), int(predicted.max()), 0) + 1
    hits, total = np.zeros(count), np.zeros(count)
    for own, guess in zip(*(np.array_split(each, each.size // 2**21 + 1) for each in (truth, predicted)), strict=True):
        hits += np.bincount(own[(own == guess) & (own >= 0)], minlength=count)
        total += np.bincount(own[own >= 0], minlength=count)
        total += np.bincount(guess[(own >= 0) & (guess >= 0)], minlength=count)
    if not (labelled := int(np.count_nonzero(truth >= 0))):
        return None, None
    return float(hits.sum() / labelled), float((hits[total > 0] / (total - hits)[total > 0]).mean())


def _sureness(outputs: Arrays, grid: Any, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """How far the predicted class's probability is ahead of the label's. Without logits to spare, it is 1."""
    count, size = max(int(truth.max()), int(predicted.max())) + 1, outputs["mask"].shape
    # A large image's logits may be made only when they are read.
    if not isinstance(outputs, dict) or (logits := outputs.get("logits")) is None:
        return np.ones(truth.shape)
    if logits.shape[:-1] != size or logits.shape[-1] < count:
        return np.ones(truth.shape)
    powers = np.exp(logits[grid] - logits[grid].max(axis=-1, keepdims=True))
    own, guess = (np.take_along_axis(powers, each.clip(0)[..., None], -1)[..., 0] for each in (truth, predicted))
    return np.asarray(np.nan_to_num((guess - own) / powers.sum(axis=-1)).clip(0))


def _largest(truth: np.ndarray, predicted: np.ndarray, doubt: np.ndarray) -> tuple[tuple[int, int, float], list[float]]:
    """Of the pair of classes that is most in dispute, the weightiest connected region."""
    pairs = truth.astype(np.int64) * (count := int(predicted.max()) + 1) + predicted
    found, places = np.unique(pairs[doubt > 0], return_inverse=True)
    pair = int(found[np.bincount(places, doubt[doubt > 0]).argmax()])
    is_own = (pairs == pair) & (doubt > 0)
    _, parts, facts, _ = cv2.connectedComponentsWithStats(is_own.astype(np.uint8))
    left, top, width, height, area = facts[np.bincount(parts[is_own], doubt[is_own]).argmax()].tolist()
    region = np.array([top, left, top + height, left + width]) / (truth.shape * 2)
    return (pair // count, pair % count, area / truth.size), region.tolist()


def review(example: Arrays, outputs: Arrays) -> MaskReview:
    step = -(-max(example["mask"].shape) // _SIDE)
    grid = tuple(slice(min(step // 2, side - 1), None, step) for side in example["mask"].shape)
    truth, predicted = example["mask"][grid], outputs["mask"][grid]
    is_known = (truth >= 0) & (predicted >= 0)
    labels = np.union1d(truth[is_known], predicted[is_known])
    reach = np.ones((2 * round(_EDGE_SLACK * max(truth.shape)) + 1,) * 2, np.uint8)
    is_alone = np.zeros(truth.shape, bool)
    for label in labels:
        for one, other in ((truth, predicted), (predicted, truth)):
            is_alone |= (one == label) & (cv2.dilate(((other == label) | ~is_known).astype(np.uint8), reach) == 0)
    doubt = (is_alone & is_known) * _sureness(outputs, grid, truth, predicted)
    areas = [is_known & ((truth == label) | (predicted == label)) for label in labels]
    disputed = np.array([doubt[area].sum() / (area.sum() + _LEAST_AREA * truth.size) for area in areas])
    largest = _largest(truth, predicted, doubt) if doubt.any() else (None, None)
    return MaskReview(*_scores(example["mask"], outputs["mask"]), labels, disputed, *largest)


def suspicions(reviews: Sequence[MaskReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """An image is suspect as far as a class is more in dispute there than it usually is."""
    labels, disputed = (np.concatenate([getattr(each, name) for each in reviews]) for name in ("labels", "disputed"))
    # Zeros are added, so that a class of a few images cannot set its own standard.
    usual = {label: np.quantile(np.append(disputed[labels == label], [0, 0]), _USUAL) for label in np.unique(labels)}
    for each in reviews:
        excess = float(np.max(each.disputed - [usual[label] for label in each.labels], initial=0))
        score, reason = excess / (excess + _HALF_AT), NOTHING
        if each.largest and score >= 0.1:
            label, predicted, share = each.largest
            size = f"{share:.0%}" if share >= 0.01 else "under 1%"
            own, other = split.classes[label], split.classes[predicted]
            reason = f"wrong region: {size} of the image is labelled {own}, but looks like {other}"
        yield Suspicion(score, reason, None if reason == NOTHING else each.region)
