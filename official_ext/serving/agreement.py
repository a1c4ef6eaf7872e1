"""How far an export's outputs are from the evaluated model's, judged by their keys."""

import collections
from collections.abc import Mapping

import numpy as np

Outputs = Mapping[str, np.ndarray]

# Runtimes add in different orders. This is a share of an output's largest value, or of 1 if that is less.
TOLERANCE = 1e-3
LEAST_EQUAL_SHARE = 0.999
# A box whose overlap is just at the limit may be suppressed in one runtime only.
LEAST_MATCHED_SHARE = 0.98
_BOX_PIXELS = 1.0
_QUANTIZED_BOX_SHARE = 0.1
_CONFIDENT = 0.25
_TIED_SCORES = 1e-5
_DETECTION_KEYS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")


def _near_ties(expected: Outputs, shape: tuple[int, ...]) -> np.ndarray:
    """Where the two best classes are so close that rounding may pick either."""
    logits = expected.get("logits")
    if logits is None or logits.shape[:-1] != shape or logits.shape[-1] < 2:
        return np.zeros(shape, bool)
    second, best = np.moveaxis(np.sort(logits, axis=-1)[..., -2:], -1, 0)
    return np.asarray(best - second <= TOLERANCE / 10 * max(1, np.abs(logits).max()))


def _detections(outputs: Outputs, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    boxes, scores, classes = (outputs[key][: int(outputs["num_detections"])] for key in _DETECTION_KEYS[:3])
    return boxes * [*size, *size], scores, classes


class Agreement:
    """Gathers the differences, one image at a time."""

    def __init__(self, quantized: bool = False) -> None:
        self._quantized = quantized
        self.faults: list[str] = []
        self._largest: dict[str, float] = collections.defaultdict(float)
        self._scale: dict[str, float] = collections.defaultdict(lambda: 1.0)
        # By output: how many were compared, how many differ, and how many of those are no near tie.
        self._counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3, np.int64))

    def add(self, expected: Outputs, found: Outputs, size: tuple[int, ...]) -> None:
        """Compares the outputs for one image of `size` (height, width)."""
        shapes = [{name: np.shape(value) for name, value in each.items()} for each in (expected, found)]
        if shapes[0] != shapes[1]:
            self.faults.append(f"its outputs are {shapes[1]}, not {shapes[0]}")
            return
        has_boxes = all(key in expected for key in _DETECTION_KEYS)
        for name, value in expected.items():
            if value.dtype.kind == "f" and (np.isfinite(value) != np.isfinite(found[name])).any():
                self.faults.append(f"{name} is not finite where the model's is, or the reverse")
            elif has_boxes and name in _DETECTION_KEYS:
                continue
            elif value.dtype.kind == "f":
                self._add_numbers(name, np.asarray(value), np.asarray(found[name]))
            else:
                differs = np.asarray(value != found[name])
                clearly = differs & ~_near_ties(expected, differs.shape) if differs.any() else differs
                self._counts[name] += [differs.size, differs.sum(), clearly.sum()]
        if has_boxes:
            self._add_detections(_detections(expected, size), _detections(found, size))

    def _add_numbers(self, name: str, expected: np.ndarray, found: np.ndarray) -> None:
        finite = np.isfinite(expected)
        self._largest[name] = max(self._largest[name], float(np.abs(expected - found).max(initial=0, where=finite)))
        self._scale[name] = max(self._scale[name], float(np.abs(expected).max(initial=0, where=finite)))

    def _add_detections(self, expected: tuple[np.ndarray, ...], found: tuple[np.ndarray, ...]) -> None:
        """Pairs boxes by class and place, both ways, since equal scores may come in any order."""
        for (boxes, scores, classes), (others, other_scores, other_classes) in ((expected, found), (found, expected)):
            distances = np.abs(boxes[:, None] - others).max(axis=2)
            score_gaps = np.abs(scores[:, None] - other_scores)
            fits = (classes[:, None] == other_classes) & (self._quantized | (score_gaps <= TOLERANCE))
            nearest = np.where(fits, distances, np.inf).min(axis=1, initial=np.inf)
            reach, counted = np.full(len(boxes), _BOX_PIXELS), np.ones(len(boxes), bool)
            if self._quantized:
                reach, counted = _QUANTIZED_BOX_SHARE * (boxes[:, 2:] - boxes[:, :2]).max(axis=1), scores >= _CONFIDENT
            matched = counted & (nearest <= reach)
            lost = counted & ~matched
            # Among rivals of one score, which survives suppression is a matter of rounding.
            tied = ((np.abs(scores[:, None] - scores) <= _TIED_SCORES * scores).sum(axis=1) > 1) & (
                score_gaps <= _TIED_SCORES * scores[:, None]
            ).any(axis=1)
            self._counts["detections"] += [counted.sum(), lost.sum(), (lost & ~tied).sum()]
            if matched.any():
                self._largest["box_pixels"] = max(self._largest["box_pixels"], float(nearest[matched].max()))

    @property
    def max_difference(self) -> dict[str, float]:
        """By float output; `box_pixels` is that of the matched boxes' edges."""
        return dict(self._largest)

    @property
    def equal_share(self) -> dict[str, float]:
        """By integer output. `detections` is the share with a twin of the same class and score within a pixel.

        For a quantised model it is the share of the confident ones with a twin within a tenth of their size.
        """
        return {name: float(1 - differing / total) for name, (total, differing, _) in self._counts.items() if total}

    def excesses(self) -> list[str]:
        """The differences that are more than rounding."""
        found = [
            f"{name} differs by {self._largest[name]:.3g}"
            for name, scale in self._scale.items()
            if self._largest[name] > TOLERANCE * scale
        ]
        for name, (total, _, clear) in self._counts.items():
            if clear > total * (1 - (LEAST_MATCHED_SHARE if name == "detections" else LEAST_EQUAL_SHARE)):
                found.append(f"{name} differs in {clear / total:.2%} of its values")
        return found
