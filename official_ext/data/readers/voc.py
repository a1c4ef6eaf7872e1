"""Boxes in Pascal VOC XML."""

from official_ext.data.formats.detection import boxes, voc
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import LabelFiles


@register("voc")
class Voc(LabelFiles):
    layouts = ("Pascal VOC: JPEGImages/ and Annotations/, or an XML file beside each image", "a data YAML")
    suffix = voc.SUFFIX
    priority = -4

    def list_boxes(self) -> boxes.Dataset:
        return voc.dataset(self.splits, self.request.classes or (self.yaml.names if self.yaml else None), self.warnings)
