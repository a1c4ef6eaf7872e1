"""From an image and its objects to a detector's training example."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data.augment import feature_mosaic, mosaic
from official_ext.data.images import resizing
from official_ext.kinds.dispatch import boxes_kind
from official_ext.tasks import Draw, Example, Pipeline
from official_ext.tasks.detection import assigners


@dataclasses.dataclass(frozen=True)
class YoloPipeline(Pipeline):
    """`augmentation` has the attributes of `task.augmentation`. The `assigner` is the head's, and each of
    `field_targets` a branch's.
    """

    size: tuple[int, ...]
    augmentation: Any
    assigner: Callable[[np.ndarray, np.ndarray, np.ndarray], Example]
    label_kinds: kinds.Declared = None
    field_targets: Sequence[Callable[[kinds.Instances, np.ndarray], Example]] = ()
    augments_to_one_size = swaps_labels = True

    @property
    def sparse_labels(self) -> Mapping[str, float]:  # type: ignore[override]
        fields = [f"slot_{kind.name}{end}" for kind in boxes_kind(self.label_kinds).fields for end in ("", "_known")]
        usual = {"slot_classes": assigners.BACKGROUND, "slot_boxes": 1, "slot_rows": 0, "box_slots": assigners.NO_SLOT}
        return usual | dict.fromkeys(fields, 0)

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.view == 0:
            return mosaic.plain(example, self.size, self.label_kinds)
        return mosaic.augment(example, self.size, self.augmentation, draw, self.swaps, self.label_kinds)

    def augment_cached(self, example: Example, draw: Draw) -> Example:
        return feature_mosaic.augment(example, self.augmentation, draw, self.label_kinds)

    def targets(self, example: Example) -> Example:
        shape = example["image"].shape
        labels = self.assigner(
            resizing.boxes_in(example["boxes"], shape, self.size), example["classes"], example["is_crowd"]
        )
        slot_objects = labels.pop("slot_objects", None)
        if self.field_targets:
            if slot_objects is None:
                raise UserError("task.model.head: its assigner must give `slot_objects`, for the branches.")
            letterbox = kinds.Projective.into(self.size, *resizing.place(shape, self.size))
            objects = boxes_kind(self.label_kinds).instances(example).warp(letterbox)
            for targets in self.field_targets:
                labels |= targets(objects, slot_objects)
        return labels
