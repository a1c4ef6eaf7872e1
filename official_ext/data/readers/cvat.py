"""Boxes, polygons, ellipses and masks in CVAT's XML."""

from official_ext import kinds
from official_ext.data.formats.detection import annotation_files, cvat
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import AnnotationFiles


@register("cvat")
class Cvat(AnnotationFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("CVAT XML: annotations.xml and images/", "a data YAML")
    layout, suffixes = cvat.LAYOUT, (".xml",)
    priority = -6

    def accepts(self, path: str) -> bool:
        return cvat.may_be_cvat(path)

    def has_regions(self) -> bool:
        return any(map(cvat.has_regions, self.files))

    def parse(self, path: str) -> annotation_files.Document:
        return cvat.parse(path)
