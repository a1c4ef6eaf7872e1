"""Boxes, polygons, circles and masks in LabelMe's JSON."""

import functools
import os

from official_ext import kinds
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import LabelFiles
from official_ext.data.readers.detection import label_files, labelme


@register("labelme")
class LabelMe(LabelFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("LabelMe: a JSON file beside each image, or in annotations/", "a data YAML")
    suffix = labelme.SUFFIX
    priority = -7

    def accepts(self, path: str) -> bool:
        return labelme.may_be_labelme(path)

    def find_in_folder(self, root: str) -> str | None:
        if not super().find_in_folder(root) and os.path.isdir(root) and label_files.may_have_labels(root, self.suffix):
            self.splits, self.warnings = labelme.list_by_content(root), []
        return next(iter(self.labels), None)

    def find_files(self) -> str | None:
        # Cameras and photo services leave JSON files beside images too.
        return super().find_files() and next(filter(self.accepts, self.labels), None)

    def has_regions(self) -> bool:
        return any(map(labelme.has_regions, self.labels))

    def label_format(self) -> label_files.Format:
        # Which names are a mask's foreground depends on all that the files use.
        given = (None if self.for_masks else self.request.classes) or (self.yaml.names if self.yaml else None)
        scan = functools.partial(labelme.names_in, self.labels, self.for_masks)
        names = given or self.request.remember(self.labels, ["labelme classes", self.for_masks], scan)
        with_images = {image for listing in self.splits.values() for image, label in listing.pairs if image == label}
        parse = functools.partial(labelme.parse, self.for_masks, with_images)
        return label_files.Format(labelme.LAYOUT, parse, dict.fromkeys(names))
