"""What a kind keeps of each example, and what it concludes from those of a whole split."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.kinds.fields import Arrays

NOTHING = "nothing unusual"

# A disagreement that this share of the cases have counts by half.
_USUAL = 0.3
# A model knows a class if it recognises this share of it.
_KNOWN = 0.4
# A view is compared with those that are at most _SLACK weaker, or that reach _FIRM.
_FIRM, _SLACK = 0.6, 0.1
# The strength of a wrong class from which it is worth a look. A weaker one than _LEAST_STRENGTH is no view at all.
CLEAR, _LEAST_STRENGTH = 0.4, 0.2


class Review:
    """One example's labels beside its prediction. A whole split's are held in memory, so it keeps no image."""

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        """The example's results, by column of examples.csv. `threshold` is the split's best, if it has one."""
        return {}


@dataclasses.dataclass(frozen=True)
class AuditedSplit:
    """What is known of the split as a whole.

    Attributes:
        is_training: Whether the model may have learnt these labels, wrong ones included.
        embeddings: [examples, channels] from the backbone, for a kind that `wants_embeddings`; None if there are none.
    """

    classes: Sequence[str]
    is_training: bool = False
    embeddings: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Suspicion:
    """How likely one example's labels are wrong.

    Attributes:
        score: From 0 to 1. It ranks the examples, and is no probability.
        region: Where to look: top, left, bottom and right, in fractions of the image.
        outputs: What to draw beside the labels. None is the model's prediction.
    """

    score: float
    reason: str = NOTHING
    region: Sequence[float] | None = None
    outputs: Arrays | None = None


def discount(share: Any) -> Any:
    """What a disagreement counts, if that share of the cases like it have one too."""
    return 1 / (1 + (share / _USUAL) ** 2)


def reliability(labels: np.ndarray, seen: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """How far to believe the model where it takes an image or object for another class than its label, from 0 to 1.

    It is believed where what it takes for that class, as firmly, is nearly always labelled so. A few like errors
    therefore do not hide each other, and two classes that it cannot tell apart hide no error in the others.

    Args:
        labels, seen, strengths: Of every labelled thing in the split: its class, the one that it looks like, and how
            firmly, from 0 to 1.
    """
    found, count = np.zeros(len(labels)), 1 + max(labels.max(initial=0), seen.max(initial=0))
    recognised = np.bincount(labels, (labels == seen) & (strengths >= _LEAST_STRENGTH), count)
    known = ((recognised + 1) / (np.bincount(labels, minlength=count) + 1) / _KNOWN).clip(max=1)
    bars = np.minimum(strengths - _SLACK, _FIRM)

    def reaching(others: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return len(others) - np.searchsorted(np.sort(strengths[others]), bars[rows])

    for view in np.unique(seen[labels != seen]):
        alike = np.flatnonzero(seen == view)
        differing = alike[labels[alike] != view]
        for label in np.unique(labels[differing]):
            rows = differing[labels[differing] == label]
            # By the pair alone, a model that errs in every direction would be believed.
            share = (reaching(rows, rows) + reaching(differing, rows) - 1) / 2 / reaching(alike, rows)
            found[rows] = known[label] * discount(share)
    return found


def relative(classes: np.ndarray, scores: np.ndarray, right_classes: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Scores over the median of their class's right ones, up to 1, so that a timid model is read as a bold one is."""
    usual = np.full(
        1 + max(classes.max(initial=0), right_classes.max(initial=0)), np.median(right) if len(right) else 1.0
    )
    for label in np.unique(right_classes):
        own = right[right_classes == label]
        usual[label] = (len(own) * np.median(own) + 3 * usual[label]) / (len(own) + 3)
    return np.asarray((scores / np.maximum(usual[classes], 1e-9)).clip(max=1))


class Objects(NamedTuple):
    """An image's labelled objects: the model's score for each one's label, and its best other class with its score."""

    labels: np.ndarray
    scores: np.ndarray
    rivals: np.ndarray
    rival_scores: np.ndarray


def wrong_classes(images: Sequence[Objects], is_training: bool) -> list[np.ndarray]:
    """For each image's objects, how strongly they have the wrong class, from 0 to 1.

    A model that has trained on a wrong label gives it some score too, so the rival need not be ahead, and on the
    training split only a score near the usual one speaks for a label.
    """
    labels, scores, rivals, rival_scores = map(np.concatenate, zip(*images, strict=True))
    right = labels[scores > rival_scores], scores[scores > rival_scores]
    own = relative(labels, scores, *right)
    against = relative(rivals, rival_scores, *right) * (1 - own ** (4 if is_training else 2))
    differs = against >= _LEAST_STRENGTH
    strengths = against * reliability(labels, np.where(differs, rivals, labels), np.where(differs, against, own))
    return np.split(strengths, np.cumsum([len(each.labels) for each in images])[:-1])
