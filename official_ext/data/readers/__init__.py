"""Readers by name: each finds one layout of files and lists its examples. This is the API for a reader of your own.

Importing it does not import TensorFlow.
"""

from official_ext.common.settings import setting
from official_ext.data.formats.detection.boxes import Box
from official_ext.data.formats.masks import MaskOptions
from official_ext.data.formats.rasters import RasterOptions
from official_ext.data.images import read_image

# Importing a shipped reader registers it.
from official_ext.data.readers import (  # noqa: F401
    box_table,
    camvid,
    cityscapes,
    class_csv,
    class_folders,
    class_lists,
    coco,
    cvat,
    geotiff,
    label_studio,
    label_studio_choices,
    labelme,
    masks,
    tfrecords,
    vectors,
    via,
    voc,
    yolo,
)
from official_ext.data.readers.base import BoxOptions, Reader, register
from official_ext.data.readers.choosing import read
from official_ext.data.readers.loading import ClassIndex, box_example, class_example, mask_example
from official_ext.data.source import BadFileError, Example, Item, Problem, Request, Source, Split, note

__all__ = [
    "BadFileError",
    "Box",
    "BoxOptions",
    "ClassIndex",
    "Example",
    "Item",
    "MaskOptions",
    "Problem",
    "RasterOptions",
    "Reader",
    "Request",
    "Source",
    "Split",
    "box_example",
    "class_example",
    "mask_example",
    "note",
    "read",
    "read_image",
    "register",
    "setting",
]
