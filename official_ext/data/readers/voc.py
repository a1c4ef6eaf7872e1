"""Boxes in Pascal VOC XML."""

from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import LabelFiles
from official_ext.data.readers.detection import label_files, voc


@register("voc")
class Voc(LabelFiles):
    layouts = ("Pascal VOC: JPEGImages/ and Annotations/, or an XML file beside each image", "a data YAML")
    suffix = voc.SUFFIX
    priority = -4

    def accepts(self, path: str) -> bool:
        return voc.may_be_voc(path)

    def label_format(self) -> label_files.Format:
        return voc.label_format(self.splits, self.request.classes or (self.yaml.names if self.yaml else None))
