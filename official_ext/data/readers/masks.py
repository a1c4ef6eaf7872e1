"""Photographs paired with mask images."""

from official_ext import kinds
from official_ext.data.formats import locations, segmentation
from official_ext.data.readers.base import Reader, register
from official_ext.data.source import Source


@register("masks")
class MaskImages(Reader):
    label_kinds = (kinds.Mask(),)
    layouts = (
        "images/ and masks/, each with or without split folders such as train/ and val/",
        "<split>/images/ and <split>/masks/",
        "Pascal VOC: JPEGImages/ and SegmentationClass/",
        "Oxford-IIIT Pet: images/ and annotations/trimaps/",
        "a data YAML",
    )
    priority = -9
    reads_input_paths = has_own_settings = True

    def find(self) -> str | None:
        request, options = self.request, self.task_options
        if request.location:
            found = segmentation.from_folder(request, options, request.location)
        else:
            found = segmentation.from_places(request, options, places) if (places := locations.plain(request)) else None
        if found is None:
            return None
        layout, self._read = found
        return layout

    def read(self) -> Source:
        return self._read()
