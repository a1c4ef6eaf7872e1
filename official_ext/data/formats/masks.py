"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder as MaskDecoder
from official_ext.data.readers.parsers.mask_decoder import MaskOptions as MaskOptions
