"""TFRecords, loose or as a TFDS data set: the features that hold classes, masks, rasters and boxes."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import text_format

from official_ext import kinds
from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers import coco, masks
from official_ext.data.readers.base import Reader, object_reader, register
from official_ext.data.readers.parsers import (
    boxes,
    class_names,
    input_paths,
    label_codes,
    mask_decoder,
    mask_rules,
    raster_bands,
    raster_patches,
    tfds,
    tfrecord_files,
)
from official_ext.data.readers.parsers.legends import Legend
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.readers.parsers.mask_rules import Reading
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.parsers.tfrecord_files import Record, RecordSet, RecordSets
from official_ext.data.source import UNLABELLED, BadFileError, Example, Request, Source, Split

_TFDS_MASKS = ("segmentation_mask", "segmentation_label", "segmentation", "mask", "label", "annotation")
MAX_LABEL_MAP_BYTES = 16 << 20
_LABEL_MAP_SCHEMA = """
    name: "label_map.proto"
    message_type { name: "Map" field { name: "item" number: 1 label: LABEL_REPEATED type_name: "Item" } }
    message_type {
        name: "Item"
        field { name: "name" number: 1 type: TYPE_STRING }
        field { name: "id" number: 2 type: TYPE_INT64 }
        field { name: "display_name" number: 3 type: TYPE_STRING }
    }
"""
_LabelMap = tfrecord_files.message_class(_LABEL_MAP_SCHEMA, "Map")
_OBJECT = "image/object/"
_LABEL, _TEXT = _OBJECT + "class/label", _OBJECT + "class/text"


def _decode_class(image_key: str, label_key: str, table: Sequence[int | str], record: Record) -> Example:
    label = record.numbers(label_key)
    if label.shape != (1,) or not 0 <= label[0] < class_names.MAX_CLASSES or label[0] % 1:
        raise BadFileError(record.name, f"'{label_key}' must be one class index, not {label[:5].tolist()}.")
    label = class_names.relabel(label.astype(np.int64), table, record.name)
    return {"image": decoding.decode_image(record.blob(image_key), record.name), "label": label.reshape(())}


def _class_source(request: Request, sets: RecordSets) -> Source:
    classes: Sequence[str] | None = request.classes
    splits = {}
    for split, found in sets.items():
        image_key, label_key, names = "image/encoded", "image/class/label", None
        if found.tfds:
            image_key = tfds.feature(found.tfds, "Image", ("image", "img"))
            label_key = tfds.feature(found.tfds, "ClassLabel", ("label", "fine_label"))
            names = tfds.class_names(found.tfds.features[label_key])
        classes = classes or names
        table = class_names.table_by_name(names, classes)
        splits[split] = found.split(
            functools.partial(_decode_class, image_key, label_key, table), {"table": list(table)}
        )
    return Source(found.layout, splits, classes)


def _decode_mask(decoder: MaskDecoder, image_key: str, mask_key: str, record: Record) -> Example:
    return decoder.example(record.blob(image_key), record.name, record.blob(mask_key), record.name)


def _mask_record(key: str, record: Record) -> Any:
    return record.blob(key), record.name


def _mask_keys(found: RecordSet) -> tuple[str, str]:
    if not found.tfds:
        return "image/encoded", "image/segmentation/class/encoded"
    image_key = tfds.feature(found.tfds, "Image", ("image", "image_left"))
    return image_key, tfds.feature(found.tfds, "Image", _TFDS_MASKS, besides=image_key)


def _reading_of_records(request: Request, options: MaskOptions, sets: RecordSets) -> Reading:
    if any(found.tfds and found.tfds.name == "oxford_iiit_pet" for found in sets.values()):
        return masks.trimap_reading(request, options)
    splits = [found.split(functools.partial(_mask_record, _mask_keys(found)[1]), {}) for found in sets.values()]

    def mask_records() -> Iterator[Any]:
        for split in splits:
            with contextlib.suppress(BadFileError):
                yield from (item.load for item in itertools.islice(split.items(), request.survey_limit))

    files = [path for split in splits for path in split.files]
    return mask_rules.choose(request, options, Legend(), files, mask_records, [split.settings for split in splits])


def _mask_source(request: Request, options: MaskOptions, sets: RecordSets) -> Source:
    reading = _reading_of_records(request, options, sets)
    splits = {
        name: found.split(
            functools.partial(_decode_mask, reading.decoder, *_mask_keys(found)), reading.decoder.settings
        )
        for name, found in sets.items()
    }
    return reading.source([*sets.values()][-1].layout, splits)


def _raster_example(options: RasterOptions, image: np.ndarray, labels: np.ndarray, name: str) -> Example:
    """From a record's arrays."""
    image = raster_bands.mark_gaps(image.astype(np.float32), options.nodata)
    unlabelled = ~(labels >= 0) | ~np.isfinite(image).all(axis=2)
    values = np.where(unlabelled, UNLABELLED, mask_decoder.whole_numbers(np.where(unlabelled, 0, labels), name))
    codes = label_codes.LabelCodes(codes=options.class_values, ignore_label=options.ignore_label)
    return raster_patches.finish_patch(options, image, codes.apply(values, name))


def _tensor(record: Record, key: str) -> np.ndarray:
    # TensorBoard has the same message, and reads it without TensorFlow.
    from tensorboard.compat.proto import tensor_pb2
    from tensorboard.util import tensor_util

    try:
        values = tensor_util.make_ndarray(tensor_pb2.TensorProto.FromString(record.blob(key)))
    except BadFileError:
        raise
    except Exception:
        values = None
    if values is None or values.ndim not in (2, 3) or values.dtype.kind not in "biuf":
        raise BadFileError(record.name, f"'{key}' is not a serialised [height, width, channels] tensor.")
    return np.atleast_3d(values)


def _holds_tensors(record: Record) -> bool:
    return "inputs" in record and record.kind("inputs") == "bytes_list"


def _from_tensors(options: RasterOptions, count: int, record: Record) -> Example:
    image = _tensor(record, "inputs")
    labels = _tensor(record, "labels" if "labels" in record else options.label_key)
    if count and image.shape[2] != count:
        raise BadFileError(record.name, f"has {image.shape[2]} bands, not {count}. Export it again.")
    if labels.shape[:2] != image.shape[:2]:
        raise BadFileError(record.name, f"its labels are {labels.shape[:2]} and its inputs {image.shape[:2]}.")
    if labels.shape[2] == 1:
        return _raster_example(options, image, labels[..., 0], record.name)
    if not np.isin(labels, (0, 1)).all() or labels.sum(axis=2).max() > 1:
        raise BadFileError(record.name, "its labels have several channels but are not one-hot. Store indices.")
    return _raster_example(options, image, np.where(labels.any(axis=2), labels.argmax(axis=2), UNLABELLED), record.name)


def _raster_labels(record: Record, key: str) -> np.ndarray:
    # Earth Engine exports a band of bytes as one string.
    is_bytes = record.kind(key) == "bytes_list"
    return np.frombuffer(record.blob(key), np.uint8) if is_bytes else record.numbers(key)


def _from_lists(options: RasterOptions, record: Record) -> Example:
    labels = _raster_labels(record, options.label_key)
    side = math.isqrt(labels.size)
    if not side or side * side != labels.size:
        raise BadFileError(record.name, f"'{options.label_key}' has {labels.size} values: not a square patch.")
    bands = [record.numbers(band) for band in options.bands]
    for band, values in zip(options.bands, bands, strict=True):
        if values.size != labels.size:
            raise BadFileError(record.name, f"'{band}' has {values.size} values, but the labels {labels.size}.")
    return _raster_example(
        options, np.stack(bands, axis=1).reshape(side, side, -1), labels.reshape(side, side), record.name
    )


def _find_bands(record: Record, label_key: str) -> tuple[str, ...]:
    """The lists as long as the labels. Natural order puts B8A between B8 and B9, as Sentinel-2 does."""
    if label_key not in record:
        raise UserError(f"{record.name}: has no feature '{label_key}'. Set label_key to one of: {', '.join(record)}.")
    size = _raster_labels(record, label_key).size
    lists = (key for key in record if key != label_key and record.kind(key) != "bytes_list")
    bands = sorted((key for key in lists if record.numbers(key).size == size), key=folders.natural_key)
    if not bands:
        raise UserError(f"{record.name}: no feature has {size} numbers, as '{label_key}' has, to be a band.")
    return tuple(bands)


def _raster_source(request: Request, options: RasterOptions, sets: RecordSets) -> Source:
    for key in options.settings.keys() & raster_bands.CHOICES.keys():
        raise UserError(f"task.{key}: only GeoTIFFs have such tags, and this data is TFRecords. Leave it out.")
    classes, class_ids = request.classes, None
    if options.class_values:
        codes = label_codes.find(request, tuple, codes=options.class_values, ignore_label=options.ignore_label)
        options = dataclasses.replace(options, class_values=codes.codes)
        classes, class_ids = codes.classes, codes.class_ids
    first = next(itertools.chain.from_iterable(found.parseable_records() for found in sets.values()), None)
    if first is None or _holds_tensors(first):
        count = len(options.bands) or (_tensor(first, "inputs").shape[2] if first is not None else 0)
        layout, decode = "serialised tensors", functools.partial(_from_tensors, options, count)
    else:
        options = dataclasses.replace(options, bands=options.bands or _find_bands(first, options.label_key))
        layout, decode = f"bands {', '.join(options.bands)}", functools.partial(_from_lists, options)
    settings = options.settings
    del settings["patch_size"]
    splits = {split: found.split(decode, settings) for split, found in sets.items()}
    return Source(f"TFRecords of {layout}", splits, classes, class_ids)


def read_label_map(path: str) -> dict[int, str]:
    """Each id's name in the Object Detection API's `label_map.pbtxt`, in the order of the ids.

    Empty for a `.pbtxt` file of another kind.
    """
    # People pad ids with zeros, which protobuf would read as octal.
    text = re.sub(r"(\bid\s*:\s*)0+(?=\d)", r"\1", files.read_text(path, MAX_LABEL_MAP_BYTES))
    if not re.search(r"\bitem\b", text):
        return {}
    try:
        items = text_format.Merge(text, _LabelMap(), allow_unknown_field=True).item
    except (text_format.ParseError, RecursionError) as error:
        raise UserError(f"{path}: not a valid label map ({str(error)[:200]}). Correct it.") from None
    names = {item.id: item.display_name or item.name for item in items if item.HasField("id")}
    if len(names) != len(items) or not all(names.values()):
        raise UserError(f"{path}: each item needs a name and an id of its own.")
    ids = sorted(names)
    return dict(zip(ids, class_names.checked(map(names.get, ids), path), strict=True))


def _numbers(record: Record, key: str) -> list[float]:
    return record.numbers(key).tolist() if key in record else []


def _texts(record: Record, key: str) -> list[str]:
    values = record.texts(key) if key in record else []
    return [class_names.clean(value.decode(errors="replace")) for value in values]


def _identity(record: Record) -> tuple[str, str]:
    """The image's file name and id; either may be empty."""

    def first(*keys: str) -> str:
        for key in filter(record.__contains__, keys):
            values = _texts(record, key) if record.kind(key) == "bytes_list" else _numbers(record, key)
            if values:
                return str(values[0])
        return ""

    return first("image/filename"), first("image/source_id", "image/id")


def _image_bytes(record: Record) -> bytes:
    return record.blob("image" if "image" in record else "image/encoded")


def _boxes_in(names: Mapping[int, str], record: Record) -> GroundTruth:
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
    found = [Box(name, (x0, y0, x1, y1), bool(crowd), area) for name, x0, y0, x1, y1, crowd, area in rows]
    width, height = _numbers(record, "image/width"), _numbers(record, "image/height")
    return GroundTruth(record.name, found, True, (width[0], height[0]) if width and height else None)


def _label_map_beside(sets: RecordSets) -> dict[int, str]:
    for found in sets.values():
        if found.shards and not files.is_remote(path := found.shards[0].path):
            here = os.path.dirname(path)
            for folder in (here, os.path.dirname(here)) if folders.split_of(os.path.basename(here)) else (here,):
                maps = folders.files_in(folder, (".pbtxt",))
                if len(maps) == 1 and (names := read_label_map(maps[0])):
                    return names
    return {}


def _scan(sets: RecordSets) -> tuple[dict[str, int | None], list[int]]:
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


def _box_classes(
    request: Request, sets: RecordSets, known: Mapping[int, str]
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


def _decode_boxes(
    names: Mapping[int, str], index: Mapping[str, int], given: coco.CocoFile | None, record: Record
) -> Example:
    truth = given.truth_of(record.name, *_identity(record)) if given else _boxes_in(names, record)
    return boxes.example(_image_bytes(record), record.name, truth, index)


def _box_source(request: Request, annotations: coco.CocoFile | None, sets: RecordSets) -> Source:
    known = {int(key): name for key, name in annotations.names.items() if key.isdecimal()} if annotations else {}
    names, ids = _box_classes(request, sets, known)
    classes, class_ids = object_reader.classes_and_ids(request, ids, annotations)
    index = class_names.indices(classes)
    scored = object_reader.scored_split(sets) if annotations else None
    settings = {"classes": list(classes), "names": sorted(map(list, names.items()))}
    splits = {}
    for split, found in sets.items():
        given = annotations if split == scored else None
        made = found.split(functools.partial(_decode_boxes, names, index, given), settings)
        splits[split] = Split(made.items, [*made.files, given.path], made.settings, made.seekable) if given else made
    return Source(found.layout, splits, classes, class_ids)


def _configured_records(request: Request) -> RecordSets:
    """Each split's records. A TFDS data set is downloaded first if it has to be."""
    sets = {}
    for split, where in input_paths.given(request).items():
        if where.input_path:
            sets[split] = RecordSet.of(tfrecord_files.expand(where.input_path, f"task.{split}_data.input_path"))
        else:
            sets[split] = tfds.prepare(where, split)
    return sets


class _Records(Reader):
    label_kinds = (kinds.Class(), kinds.Mask(), kinds.Boxes())
    image_types = ("photograph", "raster")
    reads_input_paths = applies_annotation_file = has_own_settings = True

    _sets: RecordSets | None = None

    def _found(self, sets: RecordSets | None) -> str | None:
        self._sets = sets
        return f"the splits {', '.join(sets)}" if sets else None

    def read(self) -> Source:
        request, options = self.request, self.task_options
        sets = self._sets or _configured_records(request)
        if isinstance(options, RasterOptions):
            return _raster_source(request, options, sets)
        if isinstance(self.wanted[0], kinds.Class):
            return _class_source(request, sets)
        if isinstance(self.wanted[0], kinds.Mask):
            return _mask_source(request, options, sets)
        return _box_source(request, coco.Coco.replacement(request, options.annotation_file), sets)


@register("tfrecords")
class RecordFiles(_Records):
    layouts = ("TFRecord files",)
    is_fallback = True

    def find(self) -> str | None:
        if self.request.location:
            return self._found(tfrecord_files.find(self.request.location))
        path = input_paths.first_path(self.request)
        return path if path and not input_paths.plain(self.request) else None


@register("tfds")
class TfdsDataSet(_Records):
    layouts = ("a folder that TFDS prepared",)
    priority = -1

    def find(self) -> str | None:
        if self.request.location:
            return self._found(tfds.find(self.request.location))
        names = [where.tfds_name for where in input_paths.given(self.request).values()]
        return None if input_paths.first_path(self.request) else names[0]
