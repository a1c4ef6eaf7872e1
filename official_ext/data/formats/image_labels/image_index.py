"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.label_file_search import ImageIndex as ImageIndex
from official_ext.data.readers.parsers.label_file_search import has_image_suffix as has_image_suffix
from official_ext.data.folders import split_in as split_in
