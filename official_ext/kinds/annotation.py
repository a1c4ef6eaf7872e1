"""What a kind gives `predict --labels`."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Annotation:
    """One image's prediction, in the terms that labelling tools share. A kind fills in the field of its form.

    Attributes:
        uncertainty: From 0 to 1. The images with the most are the ones to label next.
        boxes: Each one's edges (top, left, bottom and right, in fractions of the image), class and score.
        mask: Class indices of the image's size.
        classes: Those of the whole image.
    """

    uncertainty: float
    boxes: Sequence[tuple[Sequence[float], int, float]] = ()
    mask: np.ndarray | None = None
    classes: Sequence[int] = ()


def doubt(probability: np.ndarray) -> np.ndarray:
    """Of a yes or no: 1 at even odds, and 0 where it is sure."""
    return 1 - np.abs(2 * probability - 1)


def doubt_among(probs: np.ndarray) -> np.ndarray:
    """Of a choice along the last axis: 1 less the lead of the likeliest over the next."""
    if probs.shape[-1] < 2:
        return np.zeros(probs.shape[:-1])
    second, best = np.moveaxis(np.sort(probs, axis=-1)[..., -2:], -1, 0)
    return np.asarray(1 - (best - second))
