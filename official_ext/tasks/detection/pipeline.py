"""From an image and its boxes to a YOLO's training example."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from official_ext.data import box_augment, letterbox
from official_ext.tasks import Draw, Example, Pipeline
from official_ext.tasks.detection import assign
from official_ext.tasks.detection.grid import Grid


@dataclasses.dataclass(frozen=True)
class YoloPipeline(Pipeline):
    """`augmentation` has the attributes of `task.augmentation`."""

    grid: Grid
    augmentation: Any
    anchor_threshold: float
    augments_to_one_size = True
    sparse_labels: ClassVar[Mapping[str, float]] = {"slot_classes": assign.BACKGROUND, "slot_boxes": 1}

    def augment(self, example: Example, draw: Draw) -> Example:
        return box_augment.augment(example, self.grid.size, self.augmentation, draw)

    def targets(self, example: Example) -> Example:
        boxes = letterbox.boxes_in(example["boxes"], example["image"].shape, self.grid.size)
        return assign.targets(self.grid, boxes, example["classes"], example["is_crowd"], self.anchor_threshold)
