"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.raster_patches import RasterOptions as RasterOptions
from official_ext.data.readers.parsers.raster_patches import SENTINEL_2_BANDS as SENTINEL_2_BANDS
from official_ext.data.readers.geotiff import find_pairs as find_pairs
from official_ext.data.readers.geotiff import _source as from_pairs
from official_ext.data.readers.tfrecords import _raster_source as from_records
from official_ext.data.readers.parsers.raster_patches import from_scenes as from_scenes
from official_ext import kinds
from official_ext.data import readers


def read(request, options=None):  # type: ignore
    return readers.read(request, (kinds.Mask(),), options or RasterOptions())
