"""Reads multispectral rasters with masks: GeoTIFF pairs cut into patches, and TFRecords of patches."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data.formats import (
    class_names,
    data_yaml,
    folders,
    geotiff,
    locations,
    masks,
    pairs,
    records,
    sidecars,
)
from official_ext.data.source import (
    UNLABELLED,
    BadFileError,
    Example,
    Item,
    Request,
    Source,
    Split,
    note,
)

SENTINEL_2_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
_SCENES_ASKED_FOR_BAND_COUNT = 9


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
    """

    bands: tuple[str, ...] = ()
    label_key: str = "landcover"
    patch_size: int = 64
    ignore_label: int | None = 255
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.patch_size < 1:
            raise UserError(f"patch_size must be at least 1, not {self.patch_size}.")


def _example(options: RasterOptions, image: np.ndarray, labels: np.ndarray, name: str) -> Example:
    """`labels` may be a masked array."""
    image = image.astype(np.float32) * np.float32(options.scale) + np.float32(options.offset)
    gaps = ~np.isfinite(image)
    image[gaps] = np.nan
    values = np.ma.getdata(labels)
    unlabelled = np.ma.getmaskarray(labels) | ~(values >= 0) | gaps.any(axis=2)
    if options.ignore_label is not None:
        unlabelled |= values == options.ignore_label
    note("pixels with a gap in a band, left unlabelled", gaps.any(axis=2).sum())
    mask = masks.whole_numbers(np.where(unlabelled, 0, values), name)
    return {"image": image, "mask": masks.compact(np.where(unlabelled, UNLABELLED, mask))}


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
    first = next(itertools.chain.from_iterable(found.parseable_records() for found in sets.values()), None)
    if first is None or _holds_tensors(first):
        count = len(options.bands) or (_tensor(first, "inputs").shape[2] if first is not None else 0)
        layout, decode = "serialised tensors", functools.partial(_from_tensors, options, count)
    else:
        options = dataclasses.replace(options, bands=options.bands or _find_bands(first, options.label_key))
        layout, decode = f"bands {', '.join(options.bands)}", functools.partial(_from_lists, options)
    settings = dataclasses.asdict(options)
    del settings["patch_size"]
    splits = {split: found.split(decode, settings) for split, found in sets.items()}
    return Source(f"TFRecords of {layout}", splits, request.classes)


def _on_one_grid(image: Any, mask: Any) -> bool:
    if not (image.crs and mask.crs) or image.transform.is_degenerate:
        return True
    to_image = np.linalg.solve(np.reshape(image.transform, (3, 3)), np.reshape(mask.transform, (3, 3)))
    corners = np.array([[0, image.width], [0, image.height], [1, 1]])
    return image.crs == mask.crs and np.abs(to_image @ corners - corners).max() < 1


@dataclasses.dataclass
class _Scenes:
    """Cuts the GeoTIFF pairs of one data set into patches."""

    options: RasterOptions
    table: Sequence[int | str]
    sample: Sequence[str]
    opened: geotiff.OpenRasters = dataclasses.field(default_factory=geotiff.OpenRasters)

    @functools.cached_property
    def band_count(self) -> int:
        """What most of the first scenes have, so that the odd one is blamed even when it comes first."""
        counts: collections.Counter[int] = collections.Counter()
        for path in self.sample:
            with contextlib.suppress(BadFileError), geotiff.open_raster(path) as image:
                counts[len(geotiff.band_indexes(image, self.options.bands))] += 1
        return counts.most_common(1)[0][0] if counts else 0

    def _check(self, image_path: str, mask_path: str) -> tuple[tuple[int, int], list[int]]:
        with geotiff.open_raster(image_path) as image, geotiff.open_raster(mask_path) as mask:
            indexes = geotiff.band_indexes(image, self.options.bands)
            if self.band_count and len(indexes) != self.band_count:
                message = f"has {len(indexes)} bands, but other scenes have {self.band_count}. Export it again."
                raise BadFileError(image_path, message)
            if mask.count != 1:
                raise BadFileError(mask_path, f"has {mask.count} bands. A mask has one, of class indices.")
            if mask.shape != image.shape:
                sizes = f"{mask.width} x {mask.height}, but {image_path} is {image.width} x {image.height}"
                raise BadFileError(mask_path, f"the mask is {sizes}. Give them one size.")
            if not _on_one_grid(image, mask):
                raise BadFileError(mask_path, f"covers other ground than {image_path}. Warp it onto that grid.")
            return image.shape, indexes

    def _load(self, image_path: str, mask_path: str, indexes: list[int], window: geotiff.Window) -> Example:
        image = geotiff.read_window(self.opened[image_path], window, indexes)
        labels = geotiff.read_masked(self.opened[mask_path], window, [1])[..., 0]
        example = _example(self.options, image, labels, mask_path)
        return {**example, "mask": masks.compact(masks.relabel(example["mask"], self.table, mask_path))}

    def _classes_in(self, mask_path: str, window: geotiff.Window) -> list[int]:
        labels = geotiff.read_masked(self.opened[mask_path], window, [1])[..., 0]
        mask = _example(self.options, np.zeros((*labels.shape, 0)), labels, mask_path)["mask"]
        return masks.classes_in(masks.relabel(mask, self.table, mask_path))

    def items(self, scenes: Sequence[tuple[str, str]]) -> Iterator[Item]:
        for image, mask in scenes:
            try:
                shape, indexes = self._check(image, mask)
            except BadFileError as error:
                yield Item(image, functools.partial(records.fail, error), image)
                continue
            for number, window in enumerate(geotiff.windows(*shape, self.options.patch_size)):
                load = functools.partial(self._load, image, mask, indexes, window)
                yield Item(f"{image}#{number}", load, image, functools.partial(self._classes_in, mask, window))


def from_pairs(request: Request, options: RasterOptions, found: pairs.Paired, names: Sequence[str] | None) -> Source:
    paths = (image for split in found.splits.values() for image, _ in split.pairs)
    table = masks.table_by_name(names, request.classes)
    scenes = _Scenes(options, table, list(itertools.islice(paths, _SCENES_ASKED_FOR_BAND_COUNT)))
    settings = {**dataclasses.asdict(options), "table": list(table)}
    splits = {
        name: Split(
            functools.partial(scenes.items, split.pairs), split.files, settings, sidecars=sidecars.of(split.files)
        )
        for name, split in found.splits.items()
    }
    layout = f"GeoTIFF {found.layout}"
    return Source(layout, splits, request.classes or names, problems=found.problems, warnings=found.warnings)


def find_pairs(root: str) -> tuple[pairs.Paired, Sequence[str] | None] | None:
    """The pairs that a folder or data YAML has, and their classes' names."""
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        return pairs.from_yaml(data), data.names
    found = pairs.find(root) if os.path.isdir(root) else None
    return (found, class_names.find_names(root)) if found else None


def read(request: Request, options: RasterOptions = RasterOptions()) -> Source:
    """`readers.read` for patches of rasters with masks."""
    from official_ext.data import readers  # They are built on this module.

    return readers.read(request, (kinds.Mask(),), options)
