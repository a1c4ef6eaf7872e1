"""COCO's matching of one image, and AP and AR from those matches. A test holds them equal to pycocotools'."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.data.source import Example
from official_ext.kinds import Boxes, FieldKind, Instances, box_geometry
from official_ext.kinds.instances import BOXES

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# In square pixels, ends included: all objects, then the small, medium and large ones.
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
MOST_OF_A_CLASS = 100

RIGHT, WRONG, IGNORED = 1, 0, -1


@dataclasses.dataclass(frozen=True)
class Matches:
    """What became of each detection of an image, or of several. They are listed by class, and then best first.

    Attributes:
        classes, scores: [detections].
        ranks: [detections], each one's place among those of its image and class, from 0, over its tiles' number.
            Those that count beyond COCO's limit share the last place within it.
        outcomes: [detections, AREA_RANGES, IOU_THRESHOLDS] of RIGHT, WRONG or IGNORED.
        true_classes: [true boxes].
        counted: [true boxes, AREA_RANGES], whether it is to be found: in that range, and not a crowd.
    """

    classes: np.ndarray
    scores: np.ndarray
    ranks: np.ndarray
    outcomes: np.ndarray
    true_classes: np.ndarray
    counted: np.ndarray

    @classmethod
    def joined(cls, images: list["Matches"]) -> "Matches":
        return cls(*(np.concatenate([getattr(each, name) for each in images]) for name in cls.__dataclass_fields__))


def _in_range(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _near_pairs(
    found: Instances, truth: Instances, field: FieldKind, size: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of detections and of true objects that may match, and their similarity. Each detection's best come first."""
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for start in range(0, len(found), MOST_OF_A_CLASS):  # Bounds the memory of an image with thousands of boxes.
        own = found[start : start + MOST_OF_A_CLASS]
        alike = np.flatnonzero(np.isin(truth["classes"], own["classes"]))
        ious = field.similarity(own, truth[alike], size)
        rows, columns = np.nonzero((ious >= IOU_THRESHOLDS[0]) & (own["classes"][:, None] == truth["classes"][alike]))
        parts.append((rows + start, alike[columns], ious[rows, columns]))
    rows, columns, ious = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((-columns, -ious, rows))  # Of equal overlaps, COCO takes the later box.
    return rows[order], columns[order], ious[order]


def match(example: Example, prediction: Example, tiles: int = 1, field: FieldKind = BOXES) -> Matches:
    """The best detection takes the free true box that it overlaps most, then the next does, and so on.

    A box that is counted goes before one that is not. A crowd may be taken any number of times.
    As in COCO, 100 detections of a class count (20 for keypoints), unless the image has more objects: then all do.

    Args:
        example: `image`, `boxes` in fractions, `classes`, `is_crowd` and `area` in square pixels.
        prediction: `detection_boxes` in fractions, `detection_scores`, `detection_classes`, `num_detections`.
        tiles: How many the image was predicted in. COCO's limits on the number of detections hold for each.
        field: The one whose similarity takes the place of the boxes' IoU. Both of the above must have it.
    """
    kind, size = Boxes(fields=[] if field == BOXES else [field]), example["image"].shape[:2]
    found, truth = kind.detections(prediction), kind.instances(example)
    count, scores, classes = len(found), found["scores"], found["classes"]
    order = np.lexsort((-scores, classes))
    ranks = (np.arange(count) - np.searchsorted(classes[order], classes[order])) // tiles
    is_crowd = truth.is_crowd
    if np.count_nonzero(~is_crowd) <= field.most_scored:  # A fuller image could not be scored within COCO's limit.
        order, ranks = order[ranks < field.most_scored], ranks[ranks < field.most_scored]
    boxes, ranks = found["boxes"][order] * np.array(size * 2, np.float64), ranks.clip(max=MOST_OF_A_CLASS - 1)
    counted = _in_range(truth["area"]) & (~is_crowd & field.is_labelled(truth[field.name]))[:, None]

    unmatched = np.where(_in_range(box_geometry.areas(boxes)), WRONG, IGNORED).astype(np.int8)
    outcomes = unmatched[:, :, None].repeat(len(IOU_THRESHOLDS), axis=2)
    rows, columns, ious = _near_pairs(found[order], truth, field, size)
    # [true boxes, ranges, thresholds]: 2 for a free box that counts, 1 for a free one that does not, 0 once taken.
    appeal = (1 + counted.astype(np.int8))[:, :, None].repeat(len(IOU_THRESHOLDS), axis=2)
    is_close = (ious[:, None] >= IOU_THRESHOLDS)[:, None]
    bounds = np.searchsorted(rows, np.arange(len(boxes) + 1))
    for row in np.flatnonzero(np.diff(bounds)):
        own = slice(bounds[row], bounds[row + 1])
        options = appeal[columns[own]] * is_close[own]
        best, chosen = options.max(axis=0), columns[own][options.argmax(axis=0)]
        outcomes[row][best == 2], outcomes[row][best == 1] = RIGHT, IGNORED
        taken = (best > 0) & ~is_crowd[chosen]
        appeal[chosen[taken], *np.nonzero(taken)] = 0
    return Matches(classes[order], scores[order], ranks, outcomes, example["classes"], counted)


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
