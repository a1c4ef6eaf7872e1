"""Reads multispectral rasters with masks: GeoTIFF pairs cut into patches, and TFRecords of patches."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data.formats import (
    class_names,
    data_yaml,
    folders,
    geotiff,
    label_codes,
    locations,
    masks,
    pairs,
    raster_bands,
    raster_masks,
    raster_scenes,
    records,
    sidecars,
)
from official_ext.data.images import IMAGE_SUFFIXES
from official_ext.data.source import (
    UNLABELLED,
    BadFileError,
    Example,
    Request,
    Source,
    Split,
    note,
)

SENTINEL_2_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
_RASTER_SUFFIXES = {*IMAGE_SUFFIXES, *geotiff.SUFFIXES}
# The options of the first release, which its fingerprints always hold.
_FIRST_OPTIONS = ("bands", "label_key", "patch_size", "ignore_label", "scale", "offset")


@dataclasses.dataclass(frozen=True)
class RasterOptions:
    """How rasters are to be read.

    Attributes:
        bands: The features of a record, or a GeoTIFF's band descriptions or numbers, in order. Empty is all.
        label_key: The feature of a record that holds the labels.
        patch_size: The side of the patches that a GeoTIFF is cut into.
        ignore_label: The mask value of pixels that have no label.
        scale: Each value is read as `value * scale + offset`.
        offset: See `scale`.
        class_values: Each class's value in the masks. Empty leaves them to be found.
        nodata: The stored value that marks a gap in a band, besides the one that a file's tag names.
        alpha: What a band tagged as alpha holds: `band`, `transparency`, or `auto` to tell from its name and values.
        unit_tags: Whether to `apply` or `ignore` scale and offset tags. `auto` applies them, and refuses unclear cases.
    """

    bands: tuple[str, ...] = ()
    label_key: str = "landcover"
    patch_size: int = 64
    ignore_label: int | None = 255
    scale: float = 1.0
    offset: float = 0.0
    class_values: tuple[int, ...] = ()
    nodata: float | None = None
    alpha: str = raster_bands.AUTO
    unit_tags: str = raster_bands.AUTO

    def __post_init__(self) -> None:
        if self.patch_size < 1:
            raise UserError(f"patch_size must be at least 1, not {self.patch_size}.")
        for key, choices in raster_bands.CHOICES.items():
            if getattr(self, key) not in choices:
                raise UserError(f"{key} must be one of {', '.join(choices)}, not {getattr(self, key)!r}.")

    @property
    def settings(self) -> dict[str, Any]:
        defaults = dataclasses.asdict(RasterOptions())
        return {k: v for k, v in dataclasses.asdict(self).items() if k in _FIRST_OPTIONS or v != defaults[k]}


def _finish(options: RasterOptions, image: np.ndarray, labels: np.ndarray) -> Example:
    image = image * np.float32(options.scale) + np.float32(options.offset)
    gaps = ~np.isfinite(image)
    image[gaps] = np.nan
    note("pixels with a gap in a band, left unlabelled", gaps.any(axis=2).sum())
    return {"image": image, "mask": masks.compact(np.where(gaps.any(axis=2), UNLABELLED, labels))}


def _example(options: RasterOptions, image: np.ndarray, labels: np.ndarray, name: str) -> Example:
    """From a record's arrays."""
    image = raster_bands.mark_gaps(image.astype(np.float32), options.nodata)
    unlabelled = ~(labels >= 0) | ~np.isfinite(image).all(axis=2)
    values = np.where(unlabelled, UNLABELLED, masks.whole_numbers(np.where(unlabelled, 0, labels), name))
    codes = label_codes.LabelCodes(codes=options.class_values, ignore_label=options.ignore_label)
    return _finish(options, image, codes.apply(values, name))


def _tensor(record: records.Record, key: str) -> np.ndarray:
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


def _holds_tensors(record: records.Record) -> bool:
    return "inputs" in record and record.kind("inputs") == "bytes_list"


def _from_tensors(options: RasterOptions, count: int, record: records.Record) -> Example:
    image = _tensor(record, "inputs")
    labels = _tensor(record, "labels" if "labels" in record else options.label_key)
    if count and image.shape[2] != count:
        raise BadFileError(record.name, f"has {image.shape[2]} bands, not {count}. Export it again.")
    if labels.shape[:2] != image.shape[:2]:
        raise BadFileError(record.name, f"its labels are {labels.shape[:2]} and its inputs {image.shape[:2]}.")
    if labels.shape[2] == 1:
        return _example(options, image, labels[..., 0], record.name)
    if not np.isin(labels, (0, 1)).all() or labels.sum(axis=2).max() > 1:
        raise BadFileError(record.name, "its labels have several channels but are not one-hot. Store indices.")
    return _example(options, image, np.where(labels.any(axis=2), labels.argmax(axis=2), UNLABELLED), record.name)


def _labels(record: records.Record, key: str) -> np.ndarray:
    # Earth Engine exports a band of bytes as one string.
    is_bytes = record.kind(key) == "bytes_list"
    return np.frombuffer(record.blob(key), np.uint8) if is_bytes else record.numbers(key)


def _from_lists(options: RasterOptions, record: records.Record) -> Example:
    labels = _labels(record, options.label_key)
    side = math.isqrt(labels.size)
    if not side or side * side != labels.size:
        raise BadFileError(record.name, f"'{options.label_key}' has {labels.size} values: not a square patch.")
    bands = [record.numbers(band) for band in options.bands]
    for band, values in zip(options.bands, bands, strict=True):
        if values.size != labels.size:
            raise BadFileError(record.name, f"'{band}' has {values.size} values, but the labels {labels.size}.")
    return _example(options, np.stack(bands, axis=1).reshape(side, side, -1), labels.reshape(side, side), record.name)


def _find_bands(record: records.Record, label_key: str) -> tuple[str, ...]:
    """The lists as long as the labels. Natural order puts B8A between B8 and B9, as Sentinel-2 does."""
    if label_key not in record:
        raise UserError(f"{record.name}: has no feature '{label_key}'. Set label_key to one of: {', '.join(record)}.")
    size = _labels(record, label_key).size
    lists = (key for key in record if key != label_key and record.kind(key) != "bytes_list")
    bands = sorted((key for key in lists if record.numbers(key).size == size), key=folders.natural_key)
    if not bands:
        raise UserError(f"{record.name}: no feature has {size} numbers, as '{label_key}' has, to be a band.")
    return tuple(bands)


def from_records(request: Request, options: RasterOptions, sets: locations.RecordSets) -> Source:
    for key in options.settings.keys() & raster_bands.CHOICES.keys():
        raise UserError(f"task.{key}: only GeoTIFFs have such tags, and this data is TFRecords. Leave it out.")
    classes, class_ids = request.classes, None
    if options.class_values:
        codes = label_codes.find(request, tuple, codes=options.class_values, ignore_label=options.ignore_label)
        options, classes, class_ids = (
            dataclasses.replace(options, class_values=codes.codes),
            codes.classes,
            codes.class_ids,
        )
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


def from_scenes(
    request: Request,
    options: RasterOptions,
    labels: raster_scenes.Labels,
    labelled: Mapping[str, Sequence[tuple[str, Any]]],
    described: Source,
) -> Source:
    """Completes a source whose splits have only their labels' files and settings, with the patches of its scenes."""
    settings = raster_bands.BandSettings(options.bands, options.alpha, options.unit_tags, options.nodata)
    scenes = raster_scenes.Scenes.of(request, settings, [image for split in labelled.values() for image, _ in split])
    finish = functools.partial(_finish, options)
    splits = {
        name: Split(
            functools.partial(scenes.items, labelled[name], labels, options.patch_size, finish),
            split.files,
            {**options.settings, **split.settings},
            sidecars=sidecars.of([path for path in split.files if folders.suffix(path) in _RASTER_SUFFIXES]),
        )
        for name, split in described.splits.items()
    }
    return dataclasses.replace(
        described,
        splits=splits,
        warnings=[*described.warnings, *scenes.warnings],
        rules={**scenes.rules, **described.rules},
    )


def from_pairs(
    request: Request,
    options: RasterOptions,
    found: pairs.Paired,
    names: Sequence[str] | None,
    codes: Sequence[int] = (),
) -> Source:
    found.settle_missing_masks(request)
    paths = [mask for split in found.splits.values() for _, mask in split.pairs]
    labels = raster_masks.MaskFiles.of(request, paths, names, options.class_values or codes, options.ignore_label)
    settings = {"table": list(labels.codes.table), **({"codes": list(codes)} if codes else {})}
    described = Source(
        f"GeoTIFF {found.layout}",
        {name: Split(tuple, split.files, settings) for name, split in found.splits.items()},
        labels.codes.classes,
        labels.codes.class_ids,
        found.problems,
        [*found.warnings, *labels.warnings],
        left_out=found.left_out,
        rules=labels.rules,
    )
    labelled = {name: [*own.pairs, *((image, None) for image in own.blank)] for name, own in found.splits.items()}
    return from_scenes(request, options, labels, labelled, described)


def find_pairs(request: Request, root: str) -> tuple[pairs.Paired, Sequence[str] | None, Sequence[int]] | None:
    """The pairs that a folder or data YAML has, with their classes' names and values."""
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        paired = pairs.from_yaml(data)
        return (paired, data.class_names, data.codes) if paired.has_masks else None
    found = pairs.find(root) if os.path.isdir(root) else None
    return (found, class_names.find_names(request, root), ()) if found else None


def read(request: Request, options: RasterOptions = RasterOptions()) -> Source:
    """`readers.read` for patches of rasters with masks."""
    from official_ext.data import readers  # They are built on this module.

    return readers.read(request, (kinds.Mask(),), options)
