"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.mask_rules import BINARY_CLASSES as BINARY_CLASSES
from official_ext.data.readers.parsers.mask_rules import Reading as Reading
from official_ext.data.readers.parsers.mask_rules import SoftEdgesError as SoftEdgesError
from official_ext.data.readers.parsers.mask_rules import choose as choose
from official_ext.data.readers.parsers.mask_rules import refuse_own_meanings as refuse_own_meanings
from official_ext.data.readers.parsers.mask_rules import require_published_values as require_published_values
