"""Rasters paired with masks, cut into patches."""

from official_ext import kinds
from official_ext.data.formats import locations, pairs, rasters
from official_ext.data.readers.base import Reader, register
from official_ext.data.source import Source


@register("geotiff")
class GeoTiffPairs(Reader):
    label_kinds = (kinds.Mask(),)
    image_types = ("raster",)
    layouts = ("GeoTIFFs in images/ and masks/, with or without split folders", "a data YAML")
    priority = -9
    reads_input_paths = has_own_settings = True

    def find(self) -> str | None:
        if self.request.location:
            found = rasters.find_pairs(self.request, self.request.location)
        else:
            found = (pairs.from_places(places), None, ()) if (places := locations.plain(self.request)) else None
        if found is None:
            return None
        self._found = found
        return found[0].layout

    def read(self) -> Source:
        return rasters.from_pairs(self.request, self.task_options, *self._found)
