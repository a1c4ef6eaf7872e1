"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.tables import Chosen as Chosen
from official_ext.data.readers.parsers.tables import IMAGE_NAMES as IMAGE_NAMES
from official_ext.data.readers.parsers.tables import MAX_BYTES as MAX_BYTES
from official_ext.data.readers.parsers.tables import MAX_COLUMNS as MAX_COLUMNS
from official_ext.data.readers.parsers.tables import MAX_HEADER_ROW as MAX_HEADER_ROW
from official_ext.data.readers.parsers.tables import Row as Row
from official_ext.data.readers.parsers.tables import SPLIT_NAMES as SPLIT_NAMES
from official_ext.data.readers.parsers.tables import SUFFIXES as SUFFIXES
from official_ext.data.readers.parsers.tables import Table as Table
from official_ext.data.readers.parsers.tables import UsualNames as UsualNames
from official_ext.data.readers.parsers.tables import find as find
from official_ext.data.readers.parsers.tables import find_headerless as find_headerless
from official_ext.data.readers.parsers.tables import first_rows as first_rows
from official_ext.data.readers.parsers.tables import key as key
