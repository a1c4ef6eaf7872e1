"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.detection.yolo import LAYOUT as LAYOUT
from official_ext.data.readers.detection.yolo import MAX_BYTES as MAX_BYTES
from official_ext.data.readers.detection.yolo import Options as Options
from official_ext.data.readers.detection.yolo import SUFFIX as SUFFIX
from official_ext.data.readers.detection.yolo import has_regions as has_regions
from official_ext.data.readers.detection.yolo import label_format as label_format
from official_ext.data.readers.detection.yolo import last_class as last_class
from official_ext.data.readers.detection.yolo import may_be_yolo as may_be_yolo
