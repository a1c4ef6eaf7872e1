"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.raster_io import MAX_BANDS as MAX_BANDS
from official_ext.data.raster_io import MAX_PIXELS as MAX_PIXELS
from official_ext.data.raster_io import OpenRasters as OpenRasters
from official_ext.data.raster_io import SUFFIXES as SUFFIXES
from official_ext.data.raster_io import Window as Window
from official_ext.data.raster_io import apply_transform as apply_transform
from official_ext.data.raster_io import is_placed as is_placed
from official_ext.data.raster_io import open_raster as open_raster
from official_ext.data.raster_io import open_with as open_with
from official_ext.data.raster_io import read_masked as read_masked
from official_ext.data.raster_io import read_window as read_window
from official_ext.data.raster_io import reporting as reporting
from official_ext.data.raster_io import reproject as reproject
from official_ext.data.raster_io import sample as sample
from official_ext.data.raster_io import windows as windows
from official_ext.data.raster_io import without_place_warnings as without_place_warnings
