"""From an image and its boxes to a YOLO's training example."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from official_ext.data.augment import feature_mosaic, mosaic
from official_ext.data.images import resizing
from official_ext.tasks import Draw, Example, Pipeline
from official_ext.tasks.detection import assign, points


@dataclasses.dataclass(frozen=True)
class YoloPipeline(Pipeline):
    """`augmentation` has the attributes of `task.augmentation`, and `assigner` is the head's."""

    size: tuple[int, ...]
    augmentation: Any
    assigner: Callable[[np.ndarray, np.ndarray, np.ndarray], Example]
    augments_to_one_size = swaps_labels = True
    sparse_labels: ClassVar[Mapping[str, float]] = {
        "slot_classes": assign.BACKGROUND,
        "slot_boxes": 1,
        "slot_rows": 0,
        "box_slots": points.NO_SLOT,
    }

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.view == 0:
            return mosaic.plain(example, self.size)
        return mosaic.augment(example, self.size, self.augmentation, draw, self.swaps)

    def augment_cached(self, example: Example, draw: Draw) -> Example:
        return feature_mosaic.augment(example, self.augmentation, draw)

    def targets(self, example: Example) -> Example:
        boxes = resizing.boxes_in(example["boxes"], example["image"].shape, self.size)
        return self.assigner(boxes, example["classes"], example["is_crowd"])
