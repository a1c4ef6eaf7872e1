"""Boxes, polygons, ellipses and brush masks in Label Studio's JSON."""

from official_ext import kinds
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import AnnotationFiles
from official_ext.data.readers.detection import annotation_files, label_studio


@register("label_studio")
class LabelStudio(AnnotationFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("Label Studio JSON: the exported file and images/", "a data YAML")
    layout, suffixes = label_studio.LAYOUT, (".json",)
    priority = -6.5

    def accepts(self, path: str) -> bool:
        return label_studio.may_be_label_studio(path)

    def has_regions(self) -> bool:
        return any(map(label_studio.has_regions, self.files))

    def parse(self, path: str) -> annotation_files.Document:
        return label_studio.parse(path, self.unnamed_class)
