"""Warns where the model's input is too small for a split's images or objects."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from official_ext.kinds import tiler

if TYPE_CHECKING:
    from official_ext.tasks.base import Task

# Pairs of a factor of shrinking, and the input pixels that a quarter of the objects must then span.
_LIMITS = ((2, 8), (4, 16))
_MOST_FOR_UNKNOWN_OBJECTS = 4
_MOST_FOR_TILES = 1.25


def _factor(image_size: tuple[int, ...], input_size: tuple[int, int]) -> float:
    return math.sqrt(math.prod(image_size[:2]) / math.prod(input_size))


def warnings(task: Task) -> list[str]:
    """For the training split, which this decodes."""
    size, tiles = task.input_size, task.tiler
    if not size or "train" not in task.dataset.splits:
        return []
    model = f"the model's input of {size[0]} x {size[1]}"
    if tiles:
        factor = _factor(tiles.shape, size)
        advice = f"Tiles are shrunk {factor:.1f} times to {model}. For full resolution, leave the input size out."
        return [advice] if factor > _MOST_FOR_TILES else []
    summary = task.dataset["train"].summary
    factors = [_factor(each, size) for each in zip(summary.heights, summary.widths, strict=True)]
    # Large images may be the fewer.
    if not factors or (factor := float(np.quantile(factors, 0.75, method="lower"))) < _LIMITS[0][0]:
        return []
    if tiler.why_not(task.output_kinds or ()):
        return []
    shrunk = f"A quarter of the images or more are shrunk at least {factor:.1f} times to {model}"
    fix = "Pass --tile_size=512, or another size, to train and predict on tiles at full resolution."
    spans = [
        span / _factor(each["image"].shape, size) for each in task.survey.examples for span in task.object_sizes(each)
    ]
    if not spans:
        return [f"{shrunk}, so small objects are lost. {fix}"] if factor >= _MOST_FOR_UNKNOWN_OBJECTS else []
    small = float(np.quantile(spans, 0.25))
    if any(factor >= least_factor and small < least_span for least_factor, least_span in _LIMITS):
        return [f"{shrunk}, where a quarter of the objects span {small:.1f} pixels or fewer. {fix}"]
    return []
