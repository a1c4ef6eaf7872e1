"""From an image and its mask to a training example, for any task that labels pixels."""

import dataclasses
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.data import augment
from official_ext.data.order import Draw
from official_ext.data.pipeline import Pipeline
from official_ext.data.resizing import resize_mask
from official_ext.data.source import Example

# By the number of quarter turns.
_TURNS = {1: kinds.Flip(True, False, True), 2: kinds.Flip(True, True, False), 3: kinds.Flip(False, True, True)}


@dataclasses.dataclass(frozen=True)
class MaskPipeline(Pipeline):
    """The target is the mask at the model's input size, if it has one. There is no augmentation."""

    size: tuple[int, int] | None

    def targets(self, example: Example) -> Example:
        mask = resize_mask(example["mask"], self.size) if self.size else example["mask"]
        return {"mask": mask.astype(np.int32)}


@dataclasses.dataclass(frozen=True)
class PhotographPipeline(MaskPipeline):
    """`augmentation` has the attributes of an AugmentationConfig.

    Cached views from number `upright_views` on are also turned at random.
    """

    size: tuple[int, int]
    augmentation: Any
    label_kinds: kinds.Declared = (kinds.Mask(),)
    upright_views: int | None = None
    augments_to_one_size = swaps_labels = True

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.view == 0:
            return augment.stretch(example, self.size, self.label_kinds)
        if draw.view is not None and self.upright_views is not None and draw.view >= self.upright_views:
            turns = int(draw.rng.integers(1, 4))
            # A view that is not square would be squeezed by a quarter turn.
            flip = _TURNS[turns if self.size[0] == self.size[1] else 2]
            example = augment.flipped(example, flip, self.label_kinds, self.swaps)
        return augment.augment(example, self.size, self.augmentation, draw.rng, self.label_kinds, self.swaps)
