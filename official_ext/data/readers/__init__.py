"""Readers by name: each finds one layout of files and lists its examples. This is the API for a reader of your own.

Importing it does not import TensorFlow.
"""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from official_ext.common.files import PathLike
from official_ext.common.settings import setting
from official_ext.data.images.decoding import read_bytes, read_image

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
    deeplabcut,
    dota,
    geotiff,
    instance_masks,
    label_studio,
    labelme,
    masks,
    tfrecords,
    vectors,
    via,
    voc,
    yolo,
)
from official_ext.data.readers.base import BoxOptions, Reader, register
from official_ext.data.readers.format_detection import read
from official_ext.data.readers.parsers import boxes as box_labels
from official_ext.data.readers.parsers import class_names
from official_ext.data.readers.parsers.class_names import ClassIndex
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture, register_writer
from official_ext.data.source import BadFileError, Example, Item, Problem, Request, Source, Split, note

__all__ = [
    "BadFileError",
    "Box",
    "BoxOptions",
    "ClassIndex",
    "Example",
    "Item",
    "LabelWriter",
    "MaskOptions",
    "Picture",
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
    "register_writer",
    "setting",
]


def class_example(image: PathLike, name: str, classes: ClassIndex) -> Example:
    """An image file with its one class, by name."""
    label = classes.of(name, image)
    return {"image": read_image(image), "label": np.array(label, np.int64)}


def box_example(
    image: PathLike, boxes: Sequence[Box], classes: ClassIndex, file: PathLike, in_fractions: bool = False
) -> Example:
    """An image file with its boxes.

    Corners are pixels of the upright image, unless `in_fractions`. Errors name `file`, where the boxes are.
    """
    cleaned = [dataclasses.replace(box, name=class_names.clean(box.name)) for box in boxes]
    truth = GroundTruth(os.fspath(file), cleaned, in_fractions)
    return box_labels.example(read_bytes(image), os.fspath(image), truth, classes.by_name)


def mask_example(
    image: PathLike, mask: PathLike, options: MaskOptions, names: Sequence[str] = (), classes: ClassIndex | None = None
) -> Example:
    """An image file with its mask file.

    `options` are the reader's `task_options`. Mask values that index `names` are mapped to `classes`.
    """
    # The config's colours are in the order of the run's classes.
    decoder = MaskDecoder.by_name(options, names, classes.names if classes and not options.colors else None)
    return decoder.load(os.fspath(image), os.fspath(mask))
