"""TFRecords, loose or as a TFDS data set: the features that hold classes, masks and rasters."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import folders, images
from official_ext.data.readers import masks
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.detection import sources
from official_ext.data.readers.parsers import (
    class_names,
    input_paths,
    label_codes,
    mask_decoder,
    mask_rules,
    raster_bands,
    raster_patches,
    record_files,
    tfds,
)
from official_ext.data.readers.parsers.legends import Legend
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.readers.parsers.mask_rules import Reading
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.readers.parsers.record_files import Record, RecordSet, RecordSets
from official_ext.data.source import UNLABELLED, BadFileError, Example, Request, Source

_TFDS_MASKS = ("segmentation_mask", "segmentation_label", "segmentation", "mask", "label", "annotation")


def _decode_class(image_key: str, label_key: str, table: Sequence[int | str], record: Record) -> Example:
    label = record.numbers(label_key)
    if label.shape != (1,) or not 0 <= label[0] < class_names.MAX_CLASSES or label[0] % 1:
        raise BadFileError(record.name, f"'{label_key}' must be one class index, not {label[:5].tolist()}.")
    label = class_names.relabel(label.astype(np.int64), table, record.name)
    return {"image": images.decode_image(record.blob(image_key), record.name), "label": label.reshape(())}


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


def _configured_records(request: Request) -> RecordSets:
    """Each split's records. A TFDS data set is downloaded first if it has to be."""
    sets = {}
    for split, where in input_paths.given(request).items():
        if where.input_path:
            sets[split] = RecordSet.of(record_files.expand(where.input_path, f"task.{split}_data.input_path"))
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
        return sources.from_records(request, sources.annotations(request, options.annotation_file), sets)


@register("tfrecords")
class RecordFiles(_Records):
    layouts = ("TFRecord files",)
    is_fallback = True

    def find(self) -> str | None:
        if self.request.location:
            return self._found(record_files.find(self.request.location))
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
