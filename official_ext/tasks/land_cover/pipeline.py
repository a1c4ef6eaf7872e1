"""From a raster patch and its mask to a training example."""

import dataclasses
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.data import augment
from official_ext.data.augment.pipeline import MaskPipeline
from official_ext.tasks import Draw, Example


@dataclasses.dataclass(frozen=True)
class RasterPipeline(MaskPipeline):
    """`augmentation` has the attributes of `task.augmentation`."""

    patch_size: int
    augmentation: Any
    label_kinds: kinds.Declared = (kinds.Mask(),)
    swaps_labels = True

    def augment(self, example: Example, draw: Draw) -> Example:
        settings, rng = self.augmentation, draw.rng
        example = augment.random_crop(example, (self.patch_size, self.patch_size), np.nan, rng, self.label_kinds)
        example = augment.flip_and_turn(example, settings, rng, self.label_kinds, self.swaps)
        if settings.gain or settings.band_gain:
            picks = 2 * rng.random(1 + example["image"].shape[2], np.float32) - 1
            example["image"] = example["image"] * (
                (1 + settings.gain * picks[0]) * (1 + settings.band_gain * picks[1:])
            )
        return example
