"""Cuts a data set's scenes into labelled patches, with their bands read by one rule."""

import collections
import contextlib
import dataclasses
import functools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from official_ext.common.errors import UserError, import_extra
from official_ext.data import fingerprint, folders
from official_ext.data.images import rasters
from official_ext.data.images.decoding import IMAGE_SUFFIXES
from official_ext.data.readers.parsers import mask_decoder, raster_bands
from official_ext.data.readers.parsers.raster_bands import BandRule, BandSettings, Header, Reading
from official_ext.data.source import (
    UNLABELLED,
    BadFileError,
    Example,
    Item,
    Request,
    Sidecars,
    Source,
    Split,
    fail,
    grouped,
    note,
)

SENTINEL_2_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12")
_RASTER_SUFFIXES = {*IMAGE_SUFFIXES, *rasters.SUFFIXES}
# The options that the fingerprints of stored runs hold even at their defaults.
_FIRST_OPTIONS = ("bands", "label_key", "patch_size", "ignore_label", "scale", "offset")

# These can give nodata values, band names, units and a mask of valid pixels.
_METADATA, _MASK = (".aux.xml", ".aux"), ".msk"
# These place the raster, which decides whether a mask is refused as covering other ground.
_PLACING = (".tfw", ".tifw", ".tiffw", ".wld", ".pgw", ".pngw", ".j2w", ".jp2w", ".prj", ".tab")
_ENDINGS = (*_METADATA, _MASK, *_PLACING)

# Sea and snow differ by less than this; reflectance from 0 to 1 and from 0 to 10,000 by more.
_OTHER_UNITS = 100
_MOST_WARNINGS = 12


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
    def band_settings(self) -> BandSettings:
        return BandSettings(self.bands, self.alpha, self.unit_tags, self.nodata)

    @property
    def settings(self) -> dict[str, Any]:
        defaults = dataclasses.asdict(RasterOptions())
        return {k: v for k, v in dataclasses.asdict(self).items() if k in _FIRST_OPTIONS or v != defaults[k]}


def finish_patch(options: RasterOptions, image: np.ndarray, labels: np.ndarray) -> Example:
    image = image * np.float32(options.scale) + np.float32(options.offset)
    gaps = ~np.isfinite(image)
    image[gaps] = np.nan
    note("pixels with a gap in a band, left unlabelled", gaps.any(axis=2).sum())
    return {"image": image, "mask": mask_decoder.compact(np.where(gaps.any(axis=2), UNLABELLED, labels))}


def _sidecars_by_raster(rasters: Sequence[str]) -> dict[str, list[str]]:
    """The sidecars of each raster that has any. They are named after its whole name or its stem, in any case."""
    by_name = collections.defaultdict(list)
    for folder in dict.fromkeys(map(os.path.dirname, rasters)):
        for path in folders.files_in(folder, {".xml", *_ENDINGS}):
            if ending := next(filter(path.lower().endswith, _ENDINGS), None):
                by_name[path[: -len(ending)].lower()].append(path)
    found = {path: by_name[path.lower()] + by_name[os.path.splitext(path)[0].lower()] for path in rasters}
    return {path: beside for path, beside in found.items() if beside}


def _band_metadata(path: str, use_sidecars: bool) -> str:
    rasterio = import_extra("rasterio", "raster")
    with rasterio.Env(**({} if use_sidecars else {"GDAL_PAM_ENABLED": "NO"})), rasters.open_raster(path) as raster:
        # As text, because NaN equals nothing.
        flags = [[int(flag) for flag in each] for each in raster.mask_flag_enums]
        return repr([raster.nodatavals, flags, raster_bands.header_of(raster)])


def _sidecar_effects(rasters: Sequence[str], beside: Mapping[str, Sequence[str]]) -> list[Any]:
    """What alters the examples. The statistics that a viewer stores on opening a raster do not."""
    effects = []
    for position, path in enumerate(rasters):
        own = beside.get(path, ())
        effects += [[position, fingerprint.hash_file(each)] for each in own if folders.suffix(each) == _MASK]
        if any(each.lower().endswith(_METADATA) for each in own):
            with contextlib.suppress(BadFileError):  # The reader names it.
                if (metadata := _band_metadata(path, True)) != _band_metadata(path, False):
                    effects.append([position, metadata])
    return effects


def find_sidecars(rasters: Sequence[str]) -> Sidecars:
    beside = _sidecars_by_raster(rasters)
    return Sidecars(
        [path for own in beside.values() for path in own], functools.partial(_sidecar_effects, rasters, beside)
    )


class Labels(Protocol):
    def patches(self, image: Any, image_path: str, label: Any, size: int, /) -> Mapping[int, Callable[[], np.ndarray]]:
        """For each window to use, by its number, what gives its class indices. Raises BadFileError."""


def _survey_scenes(paths: Sequence[str]) -> list[Any]:
    """For each scene that opens: its position, its header, and the size of its values."""
    found = []
    for position, path in enumerate(paths):
        with contextlib.suppress(BadFileError), rasters.open_raster(path) as image:  # It is named later.
            header = raster_bands.header_of(image)
            values = np.abs(rasters.sample(image, [i for i in image.indexes if i != header.alpha], across=1))
            values = values[(values > 0) & (values < 9999)]
            found.append([position, header, float(np.median(values)) if values.size else 0.0])
    return found


def _by_message(found: Sequence[tuple[str, str]]) -> list[str]:
    paths = grouped((message, path) for path, message in found)
    return [
        f"{first}{f' and {len(more):,} more scenes' if more else ''}: {message}."
        for message, (first, *more) in list(paths.items())[:_MOST_WARNINGS]
    ]


def _in_other_units(plain: Sequence[tuple[str, str, float]]) -> Iterator[tuple[str, str]]:
    """Of (path, type, size of values), for scenes that no tags convert."""
    usual = statistics.median_low([size for _, _, size in plain if size] or [0])
    usual_type = statistics.mode([dtype for _, dtype, _ in plain] or [""])
    for path, dtype, size in plain:
        if size and max(size / usual, usual / size) > _OTHER_UNITS:
            how = "larger" if size > usual else "smaller"
            yield path, f"the values are over {_OTHER_UNITS} times {how} than other scenes'. Give all the same units"
        elif (dtype == "uint8") != (usual_type == "uint8"):
            yield path, f"the values are {dtype}, but other scenes' are {usual_type}. Give all the same units"


@dataclasses.dataclass
class Scenes:
    """`rule` is None for a run of format 1, which goes on reading bands as it did."""

    options: RasterOptions
    rule: BandRule | None
    band_count: int
    warnings: Sequence[str] = ()
    others: str = raster_bands.OTHER_SCENES
    opened: rasters.OpenRasters = dataclasses.field(default_factory=rasters.OpenRasters)

    @classmethod
    def of(cls, request: Request, options: RasterOptions, paths: Sequence[str]) -> "Scenes":
        paths, settings = paths[: request.survey_limit], options.band_settings
        files = [*paths, *find_sidecars(paths).files]
        seen = request.remember(files, raster_bands.RULE, functools.partial(_survey_scenes, paths))
        scenes = [(paths[position], Header.from_json(header), size) for position, header, size in seen]
        stored = BandRule.stored_in(request.rules)
        rule = stored or BandRule.choose([header for _, header, _ in scenes], settings)
        others = raster_bands.TRAINING if stored else raster_bands.OTHER_SCENES
        is_by_position = request.has_rule(raster_bands.BY_POSITION)
        changes, doubts, plain, counts = [], [], [], collections.Counter[int]()
        for path, header, size in scenes:
            with contextlib.suppress(BadFileError):
                counts[len(raster_bands.by_position(header, settings, path).indexes)] += 1
            with contextlib.suppress(BadFileError):
                reading = rule.reading(header, settings, path, others)
                changes += [(path, message) for message in reading.changes]
                doubts += [(path, message) for message in reading.doubts]
                plain += [] if reading.conversions else [(path, header.bands[0].dtype, size)]
                if is_by_position and header.alpha and bool(reading.alpha) != _gdal_applies_alpha(header):
                    changes.append((path, "alpha marks gaps" if reading.alpha else "the alpha band holds data"))
        if request.follows(raster_bands.BY_POSITION, "; ".join(each.rstrip(".") for each in _by_message(changes))):
            return cls(options, None, max(counts, key=counts.__getitem__, default=0))
        warnings = _by_message([*changes, *doubts, *_in_other_units(plain)])
        return cls(options, rule, len(rule.bands), warnings, others=others)

    @property
    def rules(self) -> dict[str, Any]:
        return {raster_bands.RULE: self.rule.as_json} if self.rule and self.rule.bands else {}

    def _reading(self, image: Any, path: str) -> Reading:
        header = raster_bands.header_of(image)
        if self.rule:
            return self.rule.reading(header, self.options.band_settings, path, self.others)
        reading = raster_bands.by_position(header, self.options.band_settings, path)
        if self.band_count and (count := len(reading.indexes)) != self.band_count:
            raise BadFileError(path, f"has {count} bands, but other scenes have {self.band_count}. Export it again.")
        return reading

    def _load(self, path: str, reading: Reading, window: rasters.Window, labels: Callable[[], np.ndarray]) -> Example:
        return finish_patch(self.options, reading.read(self.opened[path], window), labels())

    def items(self, scenes: Sequence[tuple[str, Any]], labels: Labels) -> Iterator[Item]:
        size = self.options.patch_size
        for path, label in scenes:
            try:
                with rasters.open_raster(path) as image:
                    reading, (height, width) = self._reading(image, path), image.shape
                    patches = labels.patches(image, path, label, size)
            except BadFileError as error:
                yield Item(path, functools.partial(fail, error), path)
                continue
            for number, window in enumerate(rasters.windows(height, width, size)):
                if patch := patches.get(number):
                    load = functools.partial(self._load, path, reading, window, patch)
                    yield Item(f"{path}#{number}", load, path, functools.partial(_classes_in, patch))


def _gdal_applies_alpha(header: Header) -> bool:
    return header.alpha == len(header.bands) in (2, 4) and header.bands[-1].dtype in ("uint8", "uint16")


def _classes_in(labels: Callable[[], np.ndarray]) -> list[int]:
    return mask_decoder.unique_values(labels())


def from_scenes(
    request: Request,
    options: RasterOptions,
    labels: Labels,
    labelled: Mapping[str, Sequence[tuple[str, Any]]],
    described: Source,
) -> Source:
    """Completes a source whose splits have only their labels' files and settings, with the patches of its scenes."""
    scenes = Scenes.of(request, options, [image for split in labelled.values() for image, _ in split])
    splits = {
        name: Split(
            functools.partial(scenes.items, labelled[name], labels),
            split.files,
            {**options.settings, **split.settings},
            sidecars=find_sidecars([path for path in split.files if folders.suffix(path) in _RASTER_SUFFIXES]),
        )
        for name, split in described.splits.items()
    }
    return dataclasses.replace(
        described,
        splits=splits,
        warnings=[*described.warnings, *scenes.warnings],
        rules={**scenes.rules, **described.rules},
    )
