"""Reviews of boxes.

A disagreement counts as far as it is rare for its class in this split. Where a model often misses a class, or its
objects are often left unlabelled, one more such case says little.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.kinds import box_geometry, box_pairs
from official_ext.kinds.fields import Arrays
from official_ext.kinds.reviews.base import NOTHING, AuditedSplit, Review, Suspicion

_LEAST_SCORE, _DEFAULT_THRESHOLD = 0.02, 0.25
_ROWS_AT_ONCE = 128
# A detection vouches for a box not at all at the first IoU, and fully from the second.
_NO_FIT, _FULL_FIT = 0.35, 0.8
# A detection is sure at this quantile of the scores of its class's right detections.
_SURE = 0.75
# A disagreement that this share of a class's boxes have counts by half. Those within _ALIKE of it are the same.
_RARE, _ALIKE = 0.03, 0.05
# A disagreement of under _FAINT is no reason, and a detection that is less sure than _DRAWN is not drawn.
_FAINT, _DRAWN = 0.05, 0.5
_TOUCHING, _MOST_REASONS = 0.1, 3


@dataclasses.dataclass(frozen=True, slots=True)
class BoxReview(Review):
    """An image's true boxes, less the crowds, and its detections, less the faintest and those inside a crowd."""

    pairs: box_pairs.Pairs
    true_boxes: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        right, kept, true = self.pairs.counts(_DEFAULT_THRESHOLD if threshold is None else threshold)
        ratios = {"precision": (right, kept), "recall": (right, true), "f1": (2 * right, kept + true)}
        counts = {"true_boxes": true, "right": right, "false": kept - right, "missed": true - right}
        return counts | {name: part / whole if whole else None for name, (part, whole) in ratios.items()}


def review(example: Arrays, outputs: Arrays) -> BoxReview:
    count, is_crowd = int(outputs.get("num_detections", len(outputs["detection_scores"]))), box_pairs.crowds(example)
    boxes, classes, scores = (outputs[f"detection_{name}"][:count] for name in ("boxes", "classes", "scores"))
    in_crowds = box_geometry.iou(boxes, example["boxes"][is_crowd], True).max(axis=1, initial=0)
    kept = (scores >= _LEAST_SCORE) & (in_crowds < box_pairs.IOU)
    pairs = box_pairs.pair(example, outputs)
    return BoxReview(pairs, example["boxes"][~is_crowd], boxes[kept], classes[kept].astype(int), scores[kept])


class _Gaps(NamedTuple):
    """An image's disagreements, from 0 to 1: of each true box, and of each detection."""

    unsupported: np.ndarray
    unlabelled: np.ndarray


def _by_class(labels: np.ndarray, values: np.ndarray) -> dict[int, np.ndarray]:
    """Each class's values, sorted."""
    order = np.lexsort((values, labels))
    found, starts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(values[order], starts[1:]), strict=False))


def _sure_scores(reviews: Sequence[BoxReview], count: int) -> np.ndarray:
    """By class, the score of a sure detection. A class with few right detections borrows from the others."""
    labels = np.concatenate([each.pairs.true_classes for each in reviews])
    scores = np.concatenate([each.pairs.found_at for each in reviews])
    labels, scores = labels[scores >= _LEAST_SCORE], scores[scores >= _LEAST_SCORE]
    sure = np.full(count, overall := np.quantile(scores, _SURE) if len(scores) else 1.0)
    for label, own in _by_class(labels, scores).items():
        sure[label] = (len(own) * np.quantile(own, _SURE) + 3 * overall) / (len(own) + 3)
    return sure


def _gaps(review: BoxReview, sureness: np.ndarray) -> _Gaps:
    support, fits = np.zeros(len(review.true_boxes)), np.zeros(len(review.boxes))
    for start in range(0, len(review.boxes), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ious = box_geometry.iou(review.boxes[rows], review.true_boxes)
        fit = ((ious - _NO_FIT) / (_FULL_FIT - _NO_FIT)).clip(0, 1)
        fit *= review.classes[rows, None] == review.pairs.true_classes
        support = np.maximum(support, (fit * np.sqrt(sureness[rows, None])).max(axis=0))
        fits[rows] = fit.max(axis=1, initial=0)
    return _Gaps(1 - support, sureness * (1 - fits))


def _by_rarity(labels: list[np.ndarray], gaps: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
    """Each image's gaps, weighed by how few of their class are as wide. `sizes` are the classes' true boxes."""
    all_labels, all_gaps = np.concatenate(labels), np.concatenate(gaps)
    shares = np.zeros(len(all_gaps))
    for label, own in _by_class(all_labels, all_gaps).items():
        others = len(own) - 1 - np.searchsorted(own, all_gaps[rows := all_labels == label] - _ALIKE)
        shares[rows] = (others + 0.5) / (sizes[label] + 1)
    return np.split(all_gaps**2 * _RARE / (_RARE + shares), np.cumsum(list(map(len, gaps)))[:-1])


def _nearest(box: np.ndarray, others: np.ndarray, weights: np.ndarray) -> tuple[int | None, float]:
    """Of the other side's disagreeing boxes, the one that most likely shows the same object, and their IoU."""
    ious = box_geometry.iou(box[None], others)[0]
    merits = ious * weights * (ious >= _TOUCHING) * (weights >= _DRAWN / 2)
    return (int(merits.argmax()), float(ious[merits.argmax()])) if merits.any() else (None, 0)


def _explain(
    review: BoxReview, gaps: _Gaps, truth: int | None, found: int | None, classes: Sequence[str]
) -> tuple[str, int | None, int | None]:
    """The reason for doubting a true box or a detection, with both boxes where the other side has one."""
    if truth is not None:
        found, iou = _nearest(review.true_boxes[truth], review.boxes, gaps.unlabelled)
    elif found is not None:
        truth, iou = _nearest(review.boxes[found], review.true_boxes, gaps.unsupported)
    label = "" if truth is None else classes[review.pairs.true_classes[truth]]
    seen = "" if found is None else f"{classes[review.classes[found]]} ({review.scores[found]:.2f})"
    if truth is not None and found is not None:
        if review.pairs.true_classes[truth] == review.classes[found]:
            return f"misplaced box: {label} overlaps the model's box at IoU {iou:.2f}", truth, found
        if iou >= box_pairs.IOU:
            return f"wrong class: a box is labelled {label}, but looks like {seen}", truth, found
    return "", truth, found


def _suspicion(review: BoxReview, gaps: _Gaps, doubts: _Gaps, sureness: np.ndarray, split: AuditedSplit) -> Suspicion:
    joined, count = np.concatenate(doubts), len(review.true_boxes)
    reasons, regions, explained = list[str](), [], set[int | None]()
    for place in np.argsort(-joined, kind="stable")[: 2 * _MOST_REASONS].tolist():
        if place in explained or joined[place] < max(_FAINT, joined.max() / 3):
            continue
        truth, found = (place, None) if place < count else (None, place - count)
        reason, own, seen = _explain(review, gaps, truth, found, split.classes)
        if reason and own is not None and seen is not None:
            explained |= {own, count + seen}
            corners = np.stack([review.true_boxes[own], review.boxes[seen]])
            regions.append([*corners[:, :2].min(axis=0), *corners[:, 2:].max(axis=0)])
        elif truth is not None:
            reason = f"spurious box: the model finds no {split.classes[review.pairs.true_classes[truth]]} in it"
            regions.append(review.true_boxes[truth].tolist())
        elif found is not None:
            reason = f"missing box: {split.classes[review.classes[found]]} ({review.scores[found]:.2f}) has no label"
            regions.append(review.boxes[found].tolist())
        reasons.append(reason)
    drawn = sureness >= _DRAWN
    values = review.boxes[drawn], review.classes[drawn], review.scores[drawn]
    outputs = dict(zip(("detection_boxes", "detection_classes", "detection_scores"), values, strict=True))
    reason = "; ".join(list(dict.fromkeys(reasons))[:_MOST_REASONS]) or NOTHING
    return Suspicion(float(1 - np.prod(1 - joined)), reason, regions[0] if regions else None, outputs)


def suspicions(reviews: Sequence[BoxReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """An image is suspect if any of its true boxes has no detection, or any sure detection no true box."""
    sure = _sure_scores(reviews, len(split.classes))
    sureness = [(each.scores / sure[each.classes]).clip(max=1) for each in reviews]
    gaps = list(map(_gaps, reviews, sureness))
    true_classes = [each.pairs.true_classes for each in reviews]
    sizes = np.bincount(np.concatenate(true_classes), minlength=len(split.classes))
    unsupported = _by_rarity(true_classes, [each.unsupported for each in gaps], sizes)
    unlabelled = _by_rarity([each.classes for each in reviews], [each.unlabelled for each in gaps], sizes)
    for at, each in enumerate(reviews):
        yield _suspicion(each, gaps[at], _Gaps(unsupported[at], unlabelled[at]), sureness[at], split)
