"""Reviews of masks: the regions where a sure prediction differs from the label, away from the edges of both.

A whole object that the model takes for another class is judged by itself too, however small a part of its class it is.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from official_ext.kinds.fields import Arrays
from official_ext.kinds.review import CLEAR, NOTHING, AuditedSplit, Objects, Review, Suspicion, discount, wrong_classes

_SIDE = 192
# Edges may be this share of the image's side apart.
_EDGE_SLACK = 0.012
# Added to each class's area, as a share of the image, so that a speck is no finding.
_LEAST_AREA = 0.03
# The excess share of a class that is in dispute at a score of one half.
_HALF_AT = 0.1
_USUAL = 0.5
# An object is a connected region of one label. It counts in full from this share of the image, and not at all under
# a quarter of that.
_FULL_OBJECT, _MOST_OBJECTS = 0.002, 200
# The model sees an object in full if it is this share of the predicted region, which may take in a neighbour.
_OWN_OUTLINE = 0.5


@dataclasses.dataclass(frozen=True, slots=True)
class MaskReview(Review):
    """One image.

    Attributes:
        labels, disputed: The classes that are labelled or predicted, and the share of each one's area in dispute.
        largest: The largest disputed region: its label, its predicted class and its share of the image.
        objects, places: The largest objects; and of each, its region and then its share of the image.
        lead: How far the model's class is usually ahead of the next.
    """

    accuracy: float | None
    mean_iou: float | None
    labels: np.ndarray
    disputed: np.ndarray
    objects: Objects
    places: np.ndarray
    lead: float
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


def _leads(outputs: Arrays, grid: Any, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """How far the predicted class's probability is ahead of the label's, or where it is right, of the next class's.

    Without logits to spare, it is 1.
    """
    count, size = max(int(truth.max()), int(predicted.max())) + 1, outputs["mask"].shape
    # A large image's logits may be made only when they are read.
    if not isinstance(outputs, dict) or (logits := outputs.get("logits")) is None:
        return np.ones(truth.shape)
    if logits.shape[:-1] != size or logits.shape[-1] < max(count, 2):
        return np.ones(truth.shape)
    powers = np.exp(logits[grid] - logits[grid].max(axis=-1, keepdims=True))
    own, guess = (np.take_along_axis(powers, each.clip(0)[..., None], -1)[..., 0] for each in (truth, predicted))
    own = np.where(truth == predicted, np.partition(powers, -2, axis=-1)[..., -2], own)
    return np.asarray(np.nan_to_num((guess - own) / powers.sum(axis=-1)).clip(0))


def _objects(truth: np.ndarray, predicted: np.ndarray, leads: np.ndarray) -> tuple[Objects, np.ndarray]:
    """A class's score in an object is its lead, averaged over the object, with 0 where it is not predicted.

    Another class counts only as far as the model outlines the object. A speck that it merges into its surroundings is
    a usual miss.
    """
    rows, sizes = [], np.ones(truth.shape)
    for label in np.unique(predicted).tolist():
        _, parts, facts, _ = cv2.connectedComponentsWithStats((is_own := predicted == label).astype(np.uint8))
        sizes[is_own] = facts[parts[is_own], -1]
    for label in np.unique(truth[truth >= 0]).tolist():
        _, parts, facts, _ = cv2.connectedComponentsWithStats((truth == label).astype(np.uint8))
        for part in np.flatnonzero(facts[1:, -1] >= _FULL_OBJECT / 4 * truth.size) + 1:
            left, top, width, height, area = facts[part].tolist()
            window = slice(top, top + height), slice(left, left + width)
            inside = (parts[window] == part) & (predicted[window] >= 0)
            seen, outlined = predicted[window][inside], (area / sizes[window][inside] / _OWN_OUTLINE).clip(max=1)
            scores = np.bincount(seen, leads[window][inside] * np.where(seen == label, 1, outlined), label + 1) / area
            own, scores[label] = scores[label], 0
            region = np.array([top, left, top + height, left + width]) / (truth.shape * 2)
            rows.append([label, own, scores.argmax(), scores.max(), *region, area / truth.size])
    table = np.array(sorted(rows, key=lambda row: -row[-1])[:_MOST_OBJECTS], np.float32).reshape(-1, 9)
    return Objects(table[:, 0].astype(int), table[:, 1], table[:, 2].astype(int), table[:, 3]), table[:, 4:]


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
    leads = _leads(outputs, grid, truth, predicted)
    doubt = (is_alone & is_known) * leads
    areas = [is_known & ((truth == label) | (predicted == label)) for label in labels]
    disputed = np.array([doubt[area].sum() / (area.sum() + _LEAST_AREA * truth.size) for area in areas])
    largest = _largest(truth, predicted, doubt) if doubt.any() else (None, None)
    objects = _objects(truth, predicted, np.where(truth == predicted, leads, doubt))
    scores = _scores(example["mask"], outputs["mask"])
    return MaskReview(*scores, labels, disputed, *objects, float(np.median(leads)), *largest)


def _excesses(reviews: Sequence[MaskReview]) -> list[float]:
    """For each image, how much more a class is in dispute there than it usually is, as far as that is rare."""
    labels, disputed = (np.concatenate([getattr(each, name) for each in reviews]) for name in ("labels", "disputed"))
    # A timid model is read as a bold one is.
    disputed = (disputed / max(float(np.median([each.lead for each in reviews])), 0.01)).clip(max=1)
    found = np.zeros(len(labels))
    for label in np.unique(labels):
        own = disputed[rows := labels == label]
        # Zeros are added, so that a class of a few images cannot set its own standard.
        usual = np.sort(np.append(own, [0, 0]))
        alike = len(usual) - 1 - np.searchsorted(usual, own / 2)
        found[rows] = (own - np.quantile(usual, _USUAL)) * discount(alike / len(usual))
    parts = np.split(found, np.cumsum([len(each.labels) for each in reviews])[:-1])
    return [float(each.max(initial=0)) for each in parts]


def suspicions(reviews: Sequence[MaskReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """An image is suspect if an object of it has the wrong class, or a class is more in dispute than usual."""
    by_image = wrong_classes([each.objects for each in reviews], split.is_training)
    for each, excess, strengths in zip(reviews, _excesses(reviews), by_image, strict=True):
        wrong = _HALF_AT * (strengths * (each.places[:, -1] / _FULL_OBJECT).clip(max=1) / CLEAR) ** 3
        finding, region = each.largest, each.region
        if wrong.max(initial=0) > min(excess, _HALF_AT):
            *region, area = each.places[at := wrong.argmax()].tolist()
            finding = each.objects.labels[at], each.objects.rivals[at], area
        total = excess + float(wrong.max(initial=0))
        score, reason = total / (total + _HALF_AT), NOTHING
        if finding and score >= 0.1:
            label, predicted, share = finding
            size = f"{share:.0%}" if share >= 0.01 else "under 1%"
            own, other = split.classes[label], split.classes[predicted]
            reason = f"wrong region: {size} of the image is labelled {own}, but looks like {other}"
        yield Suspicion(score, reason, None if reason == NOTHING else region)
