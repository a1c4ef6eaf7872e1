"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.mask_decoder import MaskOptions as MaskOptions
from official_ext.data.readers.masks import PET_CLASSES as PET_CLASSES
from official_ext.data.readers.masks import _find_in_folder as from_folder
from official_ext.data.readers.masks import _find_in_places as from_places
from official_ext.data.readers.tfrecords import _mask_source as from_records
from official_ext import kinds
from official_ext.data import readers


def read(request, masks=None):  # type: ignore
    return readers.read(request, (kinds.Mask(),), masks)


from official_ext.data.readers.masks import source_from_pairs as source_of
