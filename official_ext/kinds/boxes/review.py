"""Reviews of boxes.

A disagreement counts as far as it is rare for its class in this split. Where a model often misses a class, or its
objects are often left unlabelled, one more such case says little. A box on which the model sees another class is
judged apart from those: that is evidence against the label, where they only lack evidence for it.
A further field is judged by its own similarity, on the objects that the model finds.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.kinds import box_geometry
from official_ext.kinds.boxes import matching
from official_ext.kinds.fields import Arrays
from official_ext.kinds.instances import FieldKind, Instances
from official_ext.kinds.review import CLEAR, NOTHING, AuditedSplit, Objects, Review, Suspicion, wrong_classes

_LEAST_SCORE, _DEFAULT_THRESHOLD = 0.02, 0.25
_ROWS_AT_ONCE = 128
# A detection vouches for a box not at all at the first IoU, and fully from the second.
_NO_FIT, _FULL_FIT = 0.35, 0.8
# A detection is sure at this quantile of the scores of its class's right detections.
_SURE = 0.75
# A disagreement that this share of a class's boxes have counts by half. Those within _ALIKE of it are the same.
_RARE, _ALIKE = 0.01, 0.05
# An image's score is one half where its disagreements come to this.
_HALF_AT = 0.3
# A disagreement of under _FAINT is no reason, and a detection that is less sure than _DRAWN is not drawn.
_FAINT, _DRAWN = 0.05, 0.5
_TOUCHING, _MOST_FINDINGS = 0.1, 50


class _Agreement(NamedTuple):
    """For each true object: the row of its detection, or -1, and how alike the two are in one further field."""

    rows: np.ndarray
    similarity: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class BoxReview(Review):
    """An image's true boxes, less the crowds, and its detections, less the faintest and those inside a crowd.

    Attributes:
        further: The detections' further fields, by their names as outputs.
        agreements: By the name of each of those that has a similarity.
        telling: The field that tells objects apart, with its values for the detections and for the true objects.
    """

    pairs: matching.Pairs
    true_boxes: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    further: Arrays
    agreements: Mapping[str, _Agreement]
    telling: tuple[FieldKind, np.ndarray, np.ndarray]

    def ious(self, rows: Any, columns: Any = slice(None)) -> np.ndarray:
        """Of those detections with those true objects."""
        ious, (field, found, truth) = box_geometry.iou(self.boxes[rows], self.true_boxes[columns]), self.telling
        meet = np.nonzero(ious)
        if (own := matching.paired_iou(field, found[rows][meet[0]], truth[columns][meet[1]])) is not None:
            ious[meet] = own
        return ious

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        right, kept, true = self.pairs.counts(_DEFAULT_THRESHOLD if threshold is None else threshold)
        ratios = {"precision": (right, kept), "recall": (right, true), "f1": (2 * right, kept + true)}
        counts = {"true_boxes": true, "right": right, "false": kept - right, "missed": true - right}
        return counts | {name: part / whole if whole else None for name, (part, whole) in ratios.items()}


def _agreement(field: FieldKind, found: Instances, truth: Instances, size: Sequence[int]) -> _Agreement:
    """Of the surer detections on an object, the most alike speaks for it: another may be its neighbour's."""
    rows, similarity = np.full(len(truth), -1), np.ones(len(truth))
    for at in np.flatnonzero(field.is_labelled(truth[field.name])).tolist():
        is_on_it = box_geometry.iou(found["boxes"], truth["boxes"][at, None])[:, 0] >= matching.IOU
        scores = found["scores"] * (is_on_it & (found["classes"] == truth["classes"][at]))
        if len(near := np.flatnonzero(scores > scores.max(initial=0) / 2)):
            alike = field.similarity(found[near], truth[at], size)[:, 0]
            rows[at], similarity[at] = near[alike.argmax()], alike.max()
    return _Agreement(rows, similarity)


def review(example: Arrays, outputs: Arrays, fields: Sequence[FieldKind] = ()) -> BoxReview:
    fields = [field for field in fields if field.output_name in outputs]
    judged = [field for field in fields if field.has_similarity and field.name in example]
    found, truth = matching.detections(outputs, _LEAST_SCORE, fields), matching.labelled(example, judged)
    in_crowds = box_geometry.iou(found["boxes"], truth["boxes"][truth.is_crowd], True).max(axis=1, initial=0)
    found, truth = found[in_crowds < matching.IOU], truth[~truth.is_crowd]
    telling = matching.telling_field(judged)
    return BoxReview(
        matching.pair(example, outputs, judged),
        truth["boxes"],
        found["boxes"],
        found["classes"].astype(int),
        found["scores"],
        {field.output_name: found[field.name] for field in fields},
        {field.name: _agreement(field, found, truth, example["image"].shape[:2]) for field in judged},
        (telling, found[telling.name], truth[telling.name]),
    )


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


def _fit(similarity: np.ndarray) -> np.ndarray:
    return ((similarity - _NO_FIT) / (_FULL_FIT - _NO_FIT)).clip(0, 1)


def _field_gaps(agreement: _Agreement, sureness: np.ndarray) -> np.ndarray:
    """Of each true object. One that the model does not find has none: its box is doubted instead."""
    return np.asarray((1 - _fit(agreement.similarity)) * np.sqrt(np.append(sureness, 0)[agreement.rows]))


def _gaps(review: BoxReview, sureness: np.ndarray) -> _Gaps:
    support, fits = np.zeros(len(review.true_boxes)), np.zeros(len(review.boxes))
    for start in range(0, len(review.boxes), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        fit = _fit(review.ious(rows)) * (review.classes[rows, None] == review.pairs.true_classes)
        fits[rows] = fit.max(axis=1, initial=0)
        if len(support):  # A detection vouches for one box only.
            np.maximum.at(support, fit.argmax(axis=1), fits[rows] * np.sqrt(sureness[rows]))
    return _Gaps(1 - support, sureness * (1 - fits))


def _objects(review: BoxReview) -> tuple[Objects, np.ndarray]:
    """What the model sees in each true box, and the row of the best detection of another class there."""
    labels = review.pairs.true_classes
    scores, rivals, rival_scores, places = (np.zeros(len(labels), dtype) for dtype in (float, int, float, int))
    for start in range(0, len(review.boxes) if len(labels) else 0, _ROWS_AT_ONCE):
        rows = np.arange(len(review.boxes))[start : start + _ROWS_AT_ONCE]
        ious = review.ious(rows)
        own = (ious >= matching.IOU) & (review.classes[rows, None] == labels)
        scores = np.maximum(scores, (own * review.scores[rows, None]).max(axis=0))
        # A detection that has a label of its own, as a rider on a horse has, says nothing of the others.
        is_rival = (ious >= matching.IOU) & (ious == ious.max(axis=1, keepdims=True)) & ~own.any(axis=1, keepdims=True)
        found = is_rival * review.scores[rows, None]
        is_better = found.max(axis=0) > rival_scores
        places[is_better] = rows[found.argmax(axis=0)[is_better]]
        rivals[is_better], rival_scores[is_better] = review.classes[places[is_better]], review.scores[places[is_better]]
    return Objects(labels, scores, rivals, rival_scores), places


def _by_rarity(labels: list[np.ndarray], gaps: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
    """Each image's gaps, weighed by how few of their class are as wide. `sizes` are what those are a share of."""
    all_labels, all_gaps = np.concatenate(labels), np.concatenate(gaps)
    shares = np.zeros(len(all_gaps))
    for label, own in _by_class(all_labels, all_gaps).items():
        others = len(own) - 1 - np.searchsorted(own, all_gaps[rows := all_labels == label] - _ALIKE)
        shares[rows] = (others + 0.5) / (sizes[label] + 1)
    return np.split(all_gaps**2 * _RARE / (_RARE + shares), np.cumsum(list(map(len, gaps)))[:-1])


class _Finding(NamedTuple):
    """`truth` and `found` are the rows of the true box and of the detection that it is about."""

    sort: str
    text: str
    truth: int | None
    found: int | None


def _partner(ious: np.ndarray, label: int, labels: np.ndarray, gaps: np.ndarray) -> tuple[int | None, float]:
    """Of the other side's disagreeing boxes, the one that most likely shows the same object, and their IoU."""
    merits = ious * gaps * (ious >= np.where(labels == label, _TOUCHING, matching.IOU)) * (gaps >= _DRAWN / 2)
    return (int(merits.argmax()), float(ious[merits.argmax()])) if merits.any() else (None, 0)


def _wrong_class(review: BoxReview, truth: int, found: int, classes: Sequence[str]) -> _Finding:
    label, seen = classes[review.pairs.true_classes[truth]], classes[review.classes[found]]
    text = f"a box is labelled {label}, but looks like {seen} ({review.scores[found]:.2f})"
    return _Finding("wrong class", text, truth, found)


def _wrong_field(review: BoxReview, truth: int, name: str, classes: Sequence[str]) -> _Finding:
    label, (rows, similarity) = classes[review.pairs.true_classes[truth]], review.agreements[name]
    text = f"{label} matches the model's at a similarity of {similarity[truth]:.2f}"
    return _Finding(f"'{name}' differs", text, truth, int(rows[truth]))


def _explain(review: BoxReview, gaps: _Gaps, place: int, classes: Sequence[str]) -> _Finding:
    """Why a box is doubted. `place` counts the true boxes, and then the detections."""
    true_classes = review.pairs.true_classes
    truth: int | None
    found: int | None
    if place < len(review.true_boxes):
        truth = place
        found, iou = _partner(
            review.ious(slice(None), [truth])[:, 0], true_classes[truth], review.classes, gaps.unlabelled
        )
    else:
        found = place - len(review.true_boxes)
        truth, iou = _partner(review.ious([found])[0], review.classes[found], true_classes, gaps.unsupported)
    label = "" if truth is None else classes[true_classes[truth]]
    if found is None:
        return _Finding("spurious box", f"the model finds no {label} in it", truth, found)
    seen = f"{classes[review.classes[found]]} ({review.scores[found]:.2f})"
    if truth is None:
        return _Finding("missing box", f"{seen} has no label", truth, found)
    if true_classes[truth] == review.classes[found]:
        return _Finding("misplaced box", f"{label} overlaps the model's box at IoU {iou:.2f}", truth, found)
    return _wrong_class(review, truth, found, classes)


def _reason(findings: Sequence[_Finding]) -> str:
    """The first finding of each sort, with a count of the others."""
    counts = collections.Counter(each.sort for each in findings)
    texts = {each.sort: each.text for each in reversed(findings)}
    parts = (f"{sort}: {texts[sort]}" + f", and {count - 1} more" * (count > 1) for sort, count in counts.items())
    return "; ".join(parts) or NOTHING


def _region(review: BoxReview, finding: _Finding) -> list[float]:
    sides = (review.true_boxes, finding.truth), (review.boxes, finding.found)
    corners = np.stack([boxes[row] for boxes, row in sides if row is not None])
    return [*corners[:, :2].min(axis=0).tolist(), *corners[:, 2:].max(axis=0).tolist()]


def _suspicion(
    review: BoxReview, gaps: _Gaps, doubts: _Gaps, known: dict[int, _Finding], sureness: np.ndarray, split: AuditedSplit
) -> Suspicion:
    """`known` has the true boxes whose class or further field is in more doubt than their place, by row."""
    joined, findings, explained = np.concatenate(doubts), list[_Finding](), set[int | None]()
    for place in np.argsort(-joined, kind="stable")[:_MOST_FINDINGS].tolist():
        if place not in explained and joined[place] >= max(_FAINT, joined.max() / 3):
            findings.append(last := known.get(place) or _explain(review, gaps, place, split.classes))
            explained |= {last.truth, None if last.found is None else len(review.true_boxes) + last.found}
    drawn = sureness >= _DRAWN
    drawn[[each.found for each in findings if each.found is not None]] = True
    values = review.boxes[drawn], review.classes[drawn], review.scores[drawn]
    outputs = dict(zip(("detection_boxes", "detection_classes", "detection_scores"), values, strict=True))
    outputs |= {name: own[drawn] for name, own in review.further.items()}
    total = float(np.linalg.norm(joined))  # One clear error outweighs many slight ones.
    region = _region(review, findings[0]) if findings else None
    return Suspicion(total / (total + _HALF_AT), _reason(findings), region, outputs)


def suspicions(reviews: Sequence[BoxReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """An image is suspect if any of its true boxes has no detection, or any sure detection no true box."""
    sure = _sure_scores(reviews, len(split.classes))
    sureness = [(each.scores / sure[each.classes]).clip(max=1) for each in reviews]
    gaps = list(map(_gaps, reviews, sureness))
    true_classes = [each.pairs.true_classes for each in reviews]
    sizes = np.bincount(np.concatenate(true_classes), minlength=len(split.classes))
    # By its boxes alone, a class with dozens an image would drown the others; by the images alone, it would not count.
    sizes = np.sqrt(sizes * np.minimum(sizes, len(reviews)))
    unsupported = _by_rarity(true_classes, [each.unsupported for each in gaps], sizes)
    unlabelled = _by_rarity([each.classes for each in reviews], [each.unlabelled for each in gaps], sizes)
    by_field = {
        name: _by_rarity(
            true_classes,
            [_field_gaps(each.agreements[name], own) for each, own in zip(reviews, sureness, strict=True)],
            sizes,
        )
        for name in reviews[0].agreements
    }
    objects, places = zip(*map(_objects, reviews), strict=True)
    for at, (each, strengths) in enumerate(zip(reviews, wrong_classes(objects, split.is_training), strict=True)):
        wrong = _HALF_AT * (strengths / CLEAR) ** 3
        rows, most = np.flatnonzero(wrong > unsupported[at]).tolist(), np.maximum(wrong, unsupported[at])
        known = {row: _wrong_class(each, row, int(places[at][row]), split.classes) for row in rows}
        for name, own in by_field.items():
            rows, most = np.flatnonzero(own[at] > most).tolist(), np.maximum(own[at], most)
            known |= {row: _wrong_field(each, row, name, split.classes) for row in rows}
        yield _suspicion(each, gaps[at], _Gaps(most, unlabelled[at]), known, sureness[at], split)
