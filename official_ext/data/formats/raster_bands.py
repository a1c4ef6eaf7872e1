"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.raster_bands import APPLY as APPLY
from official_ext.data.readers.parsers.raster_bands import AUTO as AUTO
from official_ext.data.readers.parsers.raster_bands import BAND as BAND
from official_ext.data.readers.parsers.raster_bands import BY_POSITION as BY_POSITION
from official_ext.data.readers.parsers.raster_bands import Band as Band
from official_ext.data.readers.parsers.raster_bands import BandRule as BandRule
from official_ext.data.readers.parsers.raster_bands import BandSettings as BandSettings
from official_ext.data.readers.parsers.raster_bands import CHOICES as CHOICES
from official_ext.data.readers.parsers.raster_bands import Header as Header
from official_ext.data.readers.parsers.raster_bands import IGNORE as IGNORE
from official_ext.data.readers.parsers.raster_bands import OTHER_SCENES as OTHER_SCENES
from official_ext.data.readers.parsers.raster_bands import RULE as RULE
from official_ext.data.readers.parsers.raster_bands import Reading as Reading
from official_ext.data.readers.parsers.raster_bands import TRAINING as TRAINING
from official_ext.data.readers.parsers.raster_bands import TRANSPARENCY as TRANSPARENCY
from official_ext.data.readers.parsers.raster_bands import as_released as as_released
from official_ext.data.readers.parsers.raster_bands import header_of as header_of
from official_ext.data.readers.parsers.raster_bands import is_by_position as is_by_position
from official_ext.data.readers.parsers.raster_bands import mark_gaps as mark_gaps
