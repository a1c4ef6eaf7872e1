"""Boxes in a CSV file."""

from official_ext.common.errors import UserError
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import AnnotationFiles
from official_ext.data.readers.detection import annotation_files, box_formats, box_table
from official_ext.data.readers.parsers import tables


@register("box_table", box_formats.Options)
class BoxTable(AnnotationFiles):
    layouts = ("a CSV file with a row a box: filename, class, xmin, ymin, xmax, ymax", "a data YAML")
    layout, suffixes = box_table.LAYOUT, tables.SUFFIXES
    priority = -8

    def _table(self, path: str) -> tables.Table | None:
        return box_table.find(path, self.yaml.columns if self.yaml else {})

    def accepts(self, path: str) -> bool:
        return self._table(path) is not None

    def parse(self, path: str) -> annotation_files.Document:
        if (table := self._table(path)) is None:
            raise UserError(f"{path}: no columns of boxes were found. Name them under 'columns' in a data YAML.")
        classes = (self.yaml.names if self.yaml else None) or self.request.classes
        return box_table.parse(self.request, table, self.options.box_format, classes, self.unnamed_class)
