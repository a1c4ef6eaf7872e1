"""TFRecords, loose or as a TFDS data set, for every shipped kind."""

from official_ext import kinds
from official_ext.data.formats import classification, locations, rasters, records, segmentation, tfds
from official_ext.data.formats.detection import sources
from official_ext.data.readers.base import Reader, register
from official_ext.data.source import Source


class _Records(Reader):
    label_kinds = (kinds.Class(), kinds.Mask(), kinds.Boxes())
    image_types = ("photograph", "raster")
    reads_input_paths = applies_annotation_file = has_own_settings = True

    _sets: locations.RecordSets | None = None

    def _found(self, sets: locations.RecordSets | None) -> str | None:
        self._sets = sets
        return f"the splits {', '.join(sets)}" if sets else None

    def read(self) -> Source:
        request, options = self.request, self.task_options
        sets = self._sets or locations.record_sets(request)
        if isinstance(options, rasters.RasterOptions):
            return rasters.from_records(request, options, sets)
        if isinstance(self.wanted[0], kinds.Class):
            return classification.from_records(request, sets)
        if isinstance(self.wanted[0], kinds.Mask):
            return segmentation.from_records(request, options, sets)
        return sources.from_records(request, sources.annotations(request, options.annotation_file), sets)


@register("tfrecords")
class RecordFiles(_Records):
    layouts = ("TFRecord files",)
    is_fallback = True

    def find(self) -> str | None:
        if self.request.location:
            return self._found(records.find(self.request.location))
        path = locations.first_path(self.request)
        return path if path and not locations.plain(self.request) else None


@register("tfds")
class TfdsDataSet(_Records):
    layouts = ("a folder that TFDS prepared",)
    priority = -1

    def find(self) -> str | None:
        if self.request.location:
            return self._found(tfds.find(self.request.location))
        names = [where.tfds_name for where in locations.given(self.request).values()]
        return None if locations.first_path(self.request) else names[0]
