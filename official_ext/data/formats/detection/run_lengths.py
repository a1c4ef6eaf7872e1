"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.detection.run_lengths import by_rows as by_rows
from official_ext.data.readers.detection.run_lengths import coco as coco
from official_ext.data.readers.detection.run_lengths import label_studio as label_studio
from official_ext.data.readers.detection.run_lengths import png as png
