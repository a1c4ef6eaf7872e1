"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.class_folders import find_class_folders as from_folder
from official_ext.data.readers.class_folders import _source as from_places
from official_ext.data.readers.tfrecords import _class_source as from_records
from official_ext.data.readers.class_folders import _source_if_classes as if_classes
from official_ext import kinds
from official_ext.data import readers


def read(
    request,
):  # type: ignore
    return readers.read(request, (kinds.Class(),), None)
