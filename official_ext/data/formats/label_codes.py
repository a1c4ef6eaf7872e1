"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.label_codes import DEEP_WHITE as DEEP_WHITE
from official_ext.data.readers.parsers.label_codes import KEY as KEY
from official_ext.data.readers.parsers.label_codes import LabelCodes as LabelCodes
from official_ext.data.readers.parsers.label_codes import MAX_CODE as MAX_CODE
from official_ext.data.readers.parsers.label_codes import RULE as RULE
from official_ext.data.readers.parsers.label_codes import find as find
from official_ext.data.readers.parsers.label_codes import is_void as is_void
