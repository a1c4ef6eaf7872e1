"""From an image's oriented boxes to the labels of its slots. It needs no TensorFlow."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from official_ext import kinds
from official_ext.data.images import resizing
from official_ext.data.source import Example
from official_ext.kinds import box_geometry, oriented_boxes
from official_ext.tasks.detection import assigners
from official_ext.tasks.detection.pipeline import YoloPipeline

FIELD = kinds.OrientedBoxes()


def _rectangles(corners: np.ndarray) -> np.ndarray:
    boxes = oriented_boxes.rectangles(corners)
    boxes[:, 2:4] = boxes[:, 2:4].clip(min=1)
    return boxes


def field_targets(name: str, size: Sequence[int], objects: kinds.Instances, slot_objects: np.ndarray) -> Example:
    """Each slot's box in input pixels: its centre's y and x, the logs of its sides, and its angle's cosine and sine."""
    boxes = _rectangles(objects[name] * size)
    rows = np.column_stack([boxes[:, :2], np.log(boxes[:, 2:4]), np.cos(boxes[:, 4]), np.sin(boxes[:, 4])])
    return assigners.field_targets(name, kinds.Instances({name: rows}, [kinds.Attribute(name)]), slot_objects)


@dataclasses.dataclass(frozen=True)
class OrientedPipeline(YoloPipeline):
    """`assigns_by_rectangles` is whether the assigner takes them, as the anchor-free one does."""

    assigns_by_rectangles: bool = False

    def targets(self, example: Example) -> Example:
        corners, boxes = example[FIELD.name], example["boxes"]
        # A turn or a cut leaves the upright box loose, and may leave none of the object in it.
        around = oriented_boxes.bounds(corners)
        starts, ends = np.maximum(boxes[:, :2], around[:, :2]), np.minimum(boxes[:, 2:], around[:, 2:])
        boxes = np.hstack([starts, np.maximum(starts, ends)]).astype(boxes.dtype)
        is_gone = ~FIELD.is_labelled(corners) | (box_geometry.areas(boxes) == 0)
        example = {**example, "boxes": boxes, "is_crowd": example["is_crowd"] | is_gone}
        assigner = self.assigner
        if self.assigns_by_rectangles:
            top, left, height, width = resizing.place(example["image"].shape, self.size)
            assigner = functools.partial(assigner, rectangles=_rectangles(corners * (height, width) + (top, left)))  # type: ignore[call-arg]
        return YoloPipeline.targets(dataclasses.replace(self, assigner=assigner), example)
