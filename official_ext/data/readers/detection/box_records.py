"""Boxes in TFRecords: Model Garden's, with class ids or class names, and those of TFDS."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import numpy as np

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.detection import boxes
from official_ext.data.readers.detection.label_map import read_label_map
from official_ext.data.readers.parsers import class_names, input_paths, record_files, tfds
from official_ext.data.source import BadFileError, Request

_OBJECT = "image/object/"
_LABEL, _TEXT = _OBJECT + "class/label", _OBJECT + "class/text"


def _numbers(record: record_files.Record, key: str) -> list[float]:
    return record.numbers(key).tolist() if key in record else []


def _texts(record: record_files.Record, key: str) -> list[str]:
    values = record.texts(key) if key in record else []
    return [class_names.clean(value.decode(errors="replace")) for value in values]


def identity(record: record_files.Record) -> tuple[str, str]:
    """The image's file name and id; either may be empty."""

    def first(*keys: str) -> str:
        for key in filter(record.__contains__, keys):
            values = _texts(record, key) if record.kind(key) == "bytes_list" else _numbers(record, key)
            if values:
                return str(values[0])
        return ""

    return first("image/filename"), first("image/source_id", "image/id")


def image_bytes(record: record_files.Record) -> bytes:
    return record.blob("image" if "image" in record else "image/encoded")


def truth(names: Mapping[int, str], record: record_files.Record) -> boxes.Truth:
    """A record's boxes. Their classes are the record's text where it has any, or else `names` by id."""
    if "objects/bbox" in record:
        flat = _numbers(record, "objects/bbox")
        sides = [flat[1::4], flat[0::4], flat[3::4], flat[2::4]]
        prefix, labels, texts = "objects/", _numbers(record, "objects/label"), []
    else:
        sides = [_numbers(record, f"{_OBJECT}bbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
        prefix, labels, texts = _OBJECT, _numbers(record, _LABEL), _texts(record, _TEXT)
    if not any(texts):
        if strange := [label for label in labels if label not in names]:
            raise BadFileError(record.name, f"the class id {strange[0]} has no name. Add it to the classes.")
        texts = [names[int(label)] for label in labels]
    count = len(texts)
    crowds = _numbers(record, prefix + "is_crowd") or [0] * count
    areas = _numbers(record, prefix + "area") or [0] * count
    if any(len(column) != count for column in (*sides, crowds, areas)):
        raise BadFileError(record.name, "its lists of box sides, classes, crowd flags and areas differ in length.")
    rows = zip(texts, *sides, crowds, areas, strict=True)
    found = [boxes.Box(name, (x0, y0, x1, y1), bool(crowd), area) for name, x0, y0, x1, y1, crowd, area in rows]
    width, height = _numbers(record, "image/width"), _numbers(record, "image/height")
    return boxes.Truth(record.name, found, True, (width[0], height[0]) if width and height else None)


def _label_map_beside(sets: record_files.RecordSets) -> dict[int, str]:
    for found in sets.values():
        if found.shards and not files.is_remote(path := found.shards[0].path):
            here = os.path.dirname(path)
            for folder in (here, os.path.dirname(here)) if folders.split_of(os.path.basename(here)) else (here,):
                maps = folders.files_in(folder, (".pbtxt",))
                if len(maps) == 1 and (names := read_label_map(maps[0])):
                    return names
    return {}


def _scan(sets: record_files.RecordSets) -> tuple[dict[str, int | None], list[int]]:
    """The class names in the records, each with its id; and the ids that come with no name."""
    named: dict[str, int | None] = {}
    bare: set[int] = set()
    for found in sets.values():
        for record in found.parseable_records():
            with contextlib.suppress(BadFileError):
                texts, labels = _texts(record, _TEXT), np.array(_numbers(record, _LABEL), np.int64).tolist()
                if not any(texts):
                    bare.update(labels)
                for number, text in enumerate(texts if any(texts) else ()):
                    named.setdefault(text, labels[number] if len(labels) == len(texts) else None)
    return named, sorted(bare)


def _name_ids(request: Request, ids: Sequence[int]) -> dict[int, str]:
    classes = request.classes
    if not classes or all(name.isdecimal() for name in classes):
        return {number: str(number) for number in ids}
    first = int(ids[0] > 0 and ids[-1] >= len(classes))
    if ids[0] > 0 and not first and not request.follows("class_ids_from_0"):
        raise UserError(
            f"{request.location or input_paths.first_path(request)}: the class ids are {ids[0]} to {ids[-1]}, so the"
            f" {len(classes)} classes could be counted from 0 or from 1. Put a label_map.pbtxt beside the records,"
            f' with a line for each class such as: item {{ id: 1 name: "{classes[0]}" }}'
        )
    return {first + index: class_names.clean(name) for index, name in enumerate(classes)}


def find_classes(
    request: Request, sets: record_files.RecordSets, known: Mapping[int, str]
) -> tuple[dict[int, str], dict[str, int | None]]:
    """The name of each class id, and the classes in order with their ids.

    They come from TFDS, a label map beside the files, `known`, or else from a pass over the records.
    """
    info = next((found.tfds for found in sets.values() if found.tfds), None)
    if info:
        objects = dict(info.features.items()).get("objects")
        if objects is None or not {"bbox", "label"} <= set(objects.keys()):
            raise UserError(f"tfds_name: {info.name} has no objects/bbox and objects/label. Choose another.")
        names = dict(enumerate(tfds.class_names(objects["label"])))
    else:
        names = _label_map_beside(sets)
    if names:
        return names, {name: number for number, name in names.items()}
    named, bare = _scan(sets)
    names = {number: name for name, number in named.items() if number is not None}
    if not set(bare) <= set(names):
        names = {**(known if set(bare) <= set(known) else _name_ids(request, bare)), **names}
    ids = {name: number for number, name in names.items()} | named
    return names, dict(sorted(ids.items(), key=lambda item: (item[1] or 0, folders.natural_key(item[0]))))
