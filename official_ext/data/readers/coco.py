"""Boxes, polygons and run-length masks in COCO JSON."""

import functools

from official_ext import kinds
from official_ext.data.readers import via
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import AnnotationFiles, Entries
from official_ext.data.readers.detection import annotation_files, box_formats, boxes, coco, label_studio, labelme


@register("coco", box_formats.Options)
class Coco(AnnotationFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("COCO JSON: annotations/instances_<split>.json, or one JSON file with the images", "a data YAML")
    layout, suffixes = coco.LAYOUT, (".json",)

    def rank_among_formats(self) -> float:
        return -5 if self.is_placed else -3

    def accepts(self, path: str) -> bool:
        return coco.may_be_coco(path) and not via.may_be_via(path)

    def accepts_given(self, path: str) -> bool:
        return super().accepts_given(path) or not (
            label_studio.may_be_label_studio(path) or labelme.may_be_labelme(path) or via.may_be_via(path)
        )

    def find_in_entries(self, entries: Entries) -> str | None:
        return super().find_in_entries(entries) or (None if entries else self.annotation_file)

    def has_regions(self) -> bool:
        return any(map(coco.has_regions, self.files))

    @functools.cached_property
    def _parsed(self) -> dict[str, coco.CocoFile]:
        return {}

    def parse(self, path: str) -> annotation_files.Document:
        if path not in self._parsed:
            self._parsed[path] = coco.CocoFile(
                path, self.request, self.options.box_format, self.for_masks, self.unnamed_class
            )
        return self._parsed[path].document()

    def list_boxes(self) -> boxes.Dataset:
        found = super().list_boxes()
        box_format = coco.share_box_format(list(self._parsed.values()))
        if box_format != box_formats.SIZES:
            found.settings["box_format"] = box_format
            found.corrections.append(f"it took for sizes boxes that are {box_formats.WORDS[box_format]}")
        return found
