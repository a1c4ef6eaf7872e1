"""Boxes in YOLO text files."""

import os

from official_ext.data.formats import class_names
from official_ext.data.formats.detection import boxes, yolo
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import LabelFiles


@register("yolo")
class Yolo(LabelFiles):
    layouts = ("YOLO text: images/ and labels/, or a text file beside each image", "a data YAML")
    suffix = yolo.SUFFIX

    def rank(self) -> float:
        """First among the formats of boxes where a data YAML suggests YOLO's tools, and otherwise last."""
        return -3 if self.is_placed else -5

    def _names_nearby(self) -> tuple[str, ...] | None:
        homes = [os.path.dirname(listing.labels[0]) for listing in self.splits.values() if listing.labels]
        return class_names.find_names(
            self.root, *homes, *(os.path.dirname(home) for home in homes if home != self.root)
        )

    def list_boxes(self) -> boxes.Dataset:
        data = self.yaml
        numbered = tuple(map(str, range(data.count or 0))) if data else None
        names = (data.names if data else None) or self._names_nearby() or self.request.classes or numbered
        return yolo.dataset(self.splits, names, self.warnings, bool(data and data.has_keypoints))
