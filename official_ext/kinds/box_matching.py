"""Pairs an export's detections with the model's by class and place, since equal scores may come in any order."""

from typing import NamedTuple

import numpy as np

from official_ext.kinds.comparison import TOLERANCE, Comparison
from official_ext.kinds.fields import Arrays

# For a detector that has no stored threshold.
DEFAULT_MIN_SCORE = 0.25
# A box whose overlap is just at the limit may be suppressed in one runtime only.
LEAST_MATCHED_SHARE = 0.98
_BOX_PIXELS = 1.0
_QUANTIZED_BOX_SHARE = 0.1
_CONFIDENT = 0.25
_TIED_SCORES = 1e-5


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def in_pixels(self, size: tuple[int, ...]) -> "Detections":
        return self._replace(boxes=self.boxes * [*size, *size])


def detections(outputs: Arrays, min_score: float | None = None) -> Detections:
    """Those that are not padding, and score enough."""
    scores = outputs["detection_scores"]
    rows = np.arange(len(scores))[: int(outputs.get("num_detections", len(scores)))]
    rows = rows if min_score is None else rows[scores[rows] >= min_score]
    return Detections(outputs["detection_boxes"][rows], scores[rows], outputs["detection_classes"][rows])


def confident(outputs: Arrays, min_score: float, pads: bool) -> Arrays:
    """The outputs that change when the detections under `min_score` are left out. `pads` keeps their shapes."""
    scores = outputs["detection_scores"]
    rows = np.flatnonzero(scores[: int(outputs.get("num_detections", len(scores)))] >= min_score)
    # Further outputs, such as a plug-in's, may have a row for each detection too.
    names = [name for name, value in outputs.items() if name.startswith("detection_") and len(value) == len(scores)]
    kept = {name: outputs[name][rows] for name in names}
    if "num_detections" not in outputs:
        return kept
    if pads:
        kept = {name: np.concatenate([own, np.zeros_like(outputs[name][len(rows) :])]) for name, own in kept.items()}
    return {**kept, "num_detections": np.array(len(rows), outputs["num_detections"].dtype)[()]}


def find_twins(comparison: Comparison, own: Detections, others: Detections) -> None:
    """Reports `detections`, the share with a twin of the same class and score within a pixel, and `box_pixels`.

    For a quantised model it is the share of the confident ones with a twin within a tenth of their size.
    """
    boxes, scores, classes = own
    distances = np.abs(boxes[:, None] - others.boxes).max(axis=2)
    score_gaps = np.abs(scores[:, None] - others.scores)
    fits = (classes[:, None] == others.classes) & (comparison.quantized | (score_gaps <= TOLERANCE))
    nearest = np.where(fits, distances, np.inf).min(axis=1, initial=np.inf)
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
