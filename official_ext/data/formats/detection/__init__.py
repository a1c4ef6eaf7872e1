"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext import kinds
from official_ext.data import readers


def read(request, annotation_file=""):  # type: ignore
    return readers.read(request, (kinds.Boxes(),), readers.BoxOptions(annotation_file))
