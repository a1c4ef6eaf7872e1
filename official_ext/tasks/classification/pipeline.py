"""From a labelled image to a classifier's training example."""

import dataclasses
from typing import Any

import cv2
import numpy as np

from official_ext import kinds
from official_ext.data import augment
from official_ext.data.images.resizing import enlarge_bicubic
from official_ext.kinds import placements
from official_ext.tasks import Draw, Example, Pipeline


@dataclasses.dataclass(frozen=True)
class ClassificationPipeline(Pipeline):
    """`augmentation` has the attributes of `task.augmentation`."""

    size: tuple[int, int]
    augmentation: Any
    num_classes: int
    label_kinds: kinds.Declared = (kinds.Class(),)
    bicubic: bool = False
    augments_to_one_size = swaps_labels = True
    label_key = "label"

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.view == 0:
            return augment.stretch(self._enlarged(example), self.size, self.label_kinds)
        alpha = self.augmentation.mixup_alpha
        example = self._view(example, draw)
        if not alpha:
            return example
        other = self._view(draw.partner(), draw)
        share = float(draw.rng.beta(alpha, alpha))
        share = max(share, 1 - share)  # The example's own label stays the likelier one.
        return {
            "image": cv2.addWeighted(example["image"], share, other["image"], 1 - share, 0),
            self.label_key: example[self.label_key],
            "shares": share * self._one_hot(example) + (1 - share) * self._one_hot(other),
            **placements.joined([example, other], [share, 1 - share]),
        }

    def targets(self, example: Example) -> Example:
        shares = example["shares"] if "shares" in example else self._one_hot(example)
        return {self.label_key: example[self.label_key], "shares": shares}

    def _enlarged(self, example: Example) -> Example:
        return {**example, "image": enlarge_bicubic(example["image"], self.size)} if self.bicubic else example

    def _view(self, example: Example, draw: Draw) -> Example:
        example = self._enlarged(example)
        return augment.augment(example, self.size, self.augmentation, draw.rng, self.label_kinds, self.swaps)

    def _one_hot(self, example: Example) -> np.ndarray:
        shares = np.zeros(self.num_classes, np.float32)
        shares[example[self.label_key]] = 1
        return shares


@dataclasses.dataclass(frozen=True)
class MultiLabelPipeline(ClassificationPipeline):
    """Its `shares` is 1 for each class that the image has."""

    label_key = "labels"
