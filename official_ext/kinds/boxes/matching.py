"""Pairs detections with true boxes at IoU 0.5, and an export's detections with the model's."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from official_ext.kinds import box_geometry
from official_ext.kinds.comparison import TOLERANCE, Comparison
from official_ext.kinds.fields import Arrays
from official_ext.kinds.instances import AREA, BOXES, CLASSES, IS_CROWD, OUTPUT_PREFIX, SCORES, FieldKind, Instances

# For a detector that has no stored threshold.
DEFAULT_MIN_SCORE = 0.25
# A box whose overlap is just at the limit may be suppressed in one runtime only.
LEAST_MATCHED_SHARE = 0.98
_BOX_PIXELS = 1.0
_QUANTIZED_BOX_SHARE = 0.1
_CONFIDENT = 0.25
_TIED_SCORES = 1e-5


def detections(outputs: Arrays, min_score: float | None = None, further: Sequence[FieldKind] = ()) -> Instances:
    """Those that are not padding, and score enough: their `boxes`, `scores`, `classes` and `further` fields."""
    scores, kinds = outputs["detection_scores"], (BOXES, SCORES, CLASSES, *further)
    rows = np.arange(len(scores))[: int(outputs.get("num_detections", len(scores)))]
    rows = rows if min_score is None else rows[scores[rows] >= min_score]
    boxes = outputs["detection_boxes"][rows]
    return Instances({kind.name: kind.from_output(outputs[kind.output_name][rows], boxes) for kind in kinds}, kinds)


def names_by_detection(outputs: Arrays) -> list[str]:
    """The outputs that have a row for each detection, whether their kind is declared or not."""
    rows = outputs["detection_scores"].shape
    return [name for name, value in outputs.items() if name.startswith(OUTPUT_PREFIX) and value.shape[:1] == rows]


def confident(outputs: Arrays, min_score: float, pads: bool) -> Arrays:
    scores = outputs["detection_scores"]
    return only_rows(
        outputs, np.flatnonzero(scores[: int(outputs.get("num_detections", len(scores)))] >= min_score), pads
    )


def only_rows(outputs: Arrays, rows: np.ndarray, pads: bool) -> Arrays:
    """The outputs that change when the other detections are left out. `pads` keeps their shapes."""
    kept = {name: outputs[name][rows] for name in names_by_detection(outputs)}
    if "num_detections" not in outputs:
        return kept
    if pads:
        kept = {name: np.concatenate([own, np.zeros_like(outputs[name][len(rows) :])]) for name, own in kept.items()}
    return {**kept, "num_detections": np.array(len(rows), outputs["num_detections"].dtype)[()]}


def find_twins(
    comparison: Comparison, own: Instances, others: Instances, size: Sequence[int], further: Sequence[FieldKind]
) -> None:
    """Reports `detections`, the share with a twin of the same class and score within a pixel, and `box_pixels`.

    For a quantised model it is the share of the confident ones with a twin within a tenth of their size.
    For each further field, it reports the share of the twins that agree on it.
    """
    boxes, other_boxes = (each["boxes"] * [*size, *size] for each in (own, others))
    scores = own["scores"]
    score_gaps = np.abs(scores[:, None] - others["scores"])
    fits = (own["classes"][:, None] == others["classes"]) & (comparison.quantized | (score_gaps <= TOLERANCE))
    distances = np.where(fits, np.abs(boxes[:, None] - other_boxes).max(axis=2), np.inf)
    nearest = distances.min(axis=1, initial=np.inf)
    reach, counted = np.full(len(boxes), _BOX_PIXELS), np.ones(len(boxes), bool)
    if comparison.quantized:
        reach, counted = _QUANTIZED_BOX_SHARE * (boxes[:, 2:] - boxes[:, :2]).max(axis=1), scores >= _CONFIDENT
    matched = counted & (nearest <= reach)
    # Among rivals of one score, which survives suppression is a matter of rounding.
    has_rival = (np.abs(scores[:, None] - scores) <= _TIED_SCORES * scores).sum(axis=1) > 1
    tied = has_rival & (score_gaps <= _TIED_SCORES * scores[:, None]).any(axis=1)
    comparison.add_matches("detections", matched[counted], tied[counted], LEAST_MATCHED_SHARE)
    if matched.any():
        comparison.add_difference("box_pixels", nearest[matched].max())
        twins = others[distances[matched].argmin(axis=1)]
        for kind in further:
            agrees = kind.agrees(own[kind.name][matched], twins[kind.name], size)
            comparison.add_matches(kind.output_name, agrees, tied[matched], LEAST_MATCHED_SHARE)


IOU = 0.5

_RIGHT, _WRONG, _IGNORED = 1, 0, -1
_ROWS_AT_ONCE = 128


@dataclasses.dataclass(frozen=True)
class Pairs:
    """An image's detections, best first, and its true boxes. Unlike COCO's scores, these count every detection.

    Attributes:
        classes, scores, is_right: [detections], less those inside a crowd.
        true_classes, found_at: [true boxes], less the crowds; the score of the detection that found it, or -1.
        mix_ups: [n, 2]: a false detection, and a true box of another class that it lies on; the likeliest first.
    """

    classes: np.ndarray
    scores: np.ndarray
    is_right: np.ndarray
    true_classes: np.ndarray
    found_at: np.ndarray
    mix_ups: np.ndarray

    def counts(self, threshold: float) -> tuple[int, int, int]:
        """The right detections, all detections and the true boxes."""
        kept = self.scores >= threshold
        return int(self.is_right[kept].sum()), int(kept.sum()), len(self.true_classes)

    def cells(self, threshold: float, background: int) -> np.ndarray:
        """[2, n]: the true and the predicted class of every true box and false detection."""
        is_false = (self.scores >= threshold) & ~self.is_right
        predicted = np.where(self.found_at >= threshold, self.true_classes, background)
        for row, column in self.mix_ups.tolist():
            if is_false[row] and predicted[column] == background:
                is_false[row], predicted[column] = False, self.classes[row]
        truth = np.append(self.true_classes, np.full(is_false.sum(), background))
        return np.stack([truth, np.append(predicted, self.classes[is_false])])


def _overlapping(
    found: Instances, truth: Instances, field: FieldKind, size: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of detections and of true boxes, in the order in which COCO's rules try them."""
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for start in range(0, len(found), _ROWS_AT_ONCE):
        ious = field.similarity(found[start : start + _ROWS_AT_ONCE], truth, size)
        rows, columns = np.nonzero(ious >= IOU)
        parts.append((rows + start, columns, ious[rows, columns]))
    rows, columns, ious = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((-columns, -ious, truth.is_crowd[columns], rows))
    return rows[order], columns[order]


def labelled(example: Arrays, further: Sequence[FieldKind] = ()) -> Instances:
    """An example's true objects, with the `further` fields that it has."""
    kinds = (BOXES, CLASSES, IS_CROWD, AREA, *further)
    return Instances({kind.name: example[kind.name] for kind in kinds if kind.name in example}, kinds)


def telling_field(further: Sequence[FieldKind]) -> FieldKind:
    """The field whose similarity says that two objects are the same one."""
    return next((kind for kind in further if kind.tells_apart), BOXES)


def paired_iou(field: FieldKind, one: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """[n], by the field's `overlaps`; None if it has none."""
    if (areas := field.overlaps(one, other)) is None:
        return None
    union = areas[1] + areas[2] - areas[0]
    return np.asarray(areas[0] / np.where(union > 0, union, 1))


def overlapping(boxes: np.ndarray, field: FieldKind, values: np.ndarray, threshold: float) -> np.ndarray:
    """As `box_geometry.overlapping`, but by the `values` of a field that has `overlaps`."""
    if field.overlaps(values[:0], values[:0]) is None:
        return box_geometry.overlapping(boxes, threshold)
    pairs = box_geometry.overlapping(boxes, 0)
    return pairs[np.asarray(paired_iou(field, values[pairs[:, 0]], values[pairs[:, 1]])) > threshold]


def pair(example: Arrays, prediction: Arrays, further: Sequence[FieldKind] = ()) -> Pairs:
    """The best detection takes the free true box of its class that it overlaps most, then the next does, and so on."""
    field = telling_field(further)
    needed = [] if field == BOXES else [field]
    found, truth = detections(prediction, further=needed), labelled(example, needed)
    order = np.argsort(-found["scores"], kind="stable")
    scores, classes = found["scores"][order], found["classes"][order].astype(np.int32)
    true_classes, is_crowd = truth["classes"], truth.is_crowd
    rows, columns = _overlapping(found[order], truth, field, example["image"].shape[:2])
    is_alike = classes[rows] == true_classes[columns]
    outcomes, found_at = np.full(len(order), _WRONG), np.full(len(is_crowd), -1.0)
    for row, column in zip(rows[is_alike].tolist(), columns[is_alike].tolist(), strict=True):
        if outcomes[row] == _WRONG and is_crowd[column]:
            outcomes[row] = _IGNORED
        elif outcomes[row] == _WRONG and found_at[column] < 0:
            outcomes[row], found_at[column] = _RIGHT, scores[row]
    counts = outcomes != _IGNORED
    mixed = ~is_alike & (outcomes[rows] == _WRONG) & ~is_crowd[columns]
    mix_ups = np.stack([np.cumsum(counts)[rows[mixed]], np.cumsum(~is_crowd)[columns[mixed]]], axis=1) - 1
    kept = classes[counts], scores[counts].astype(np.float64), outcomes[counts] == _RIGHT
    return Pairs(*kept, true_classes[~is_crowd], found_at[~is_crowd], mix_ups)
