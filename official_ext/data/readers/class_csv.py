"""A CSV file with a header, and a row for each image or label."""

from official_ext.common.reader_registry import AUTO
from official_ext.data.formats import tables
from official_ext.data.formats.image_labels import columns
from official_ext.data.formats.image_labels.label_files import LabelFile
from official_ext.data.formats.image_labels.listings import Listing
from official_ext.data.readers.base import register
from official_ext.data.readers.listed_classes import ListedClasses


@register("class_csv")
class ClassCsv(ListedClasses):
    layouts = ("a CSV file of image names and labels, such as train.csv",)
    priority = -6
    suffixes = (*tables.SUFFIXES, ".txt")
    layout = "a table"

    def _header(self, file: LabelFile) -> columns.Header | None:
        return columns.find(file, is_chosen=self.request.format != AUTO)

    def accepts(self, file: LabelFile) -> bool:
        if not (header := self._header(file)) or not (header.is_named or header.others):
            return False
        # A competition's test.csv has all the columns but the labels', and class folders may come with other facts.
        return header.is_named or not ((file.split == "test" and len(header.others) > 1) or self.class_folders)

    def parse(self, file: LabelFile) -> Listing:
        header = self._header(file)
        assert header is not None
        return columns.read(header, file, self.request)
