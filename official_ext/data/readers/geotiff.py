"""GeoTIFF scenes paired with masks, cut into patches."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import import_extra
from official_ext.data.images import rasters
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import (
    class_names,
    data_yaml,
    input_paths,
    label_codes,
    mask_decoder,
    mask_pairs,
    raster_patches,
)
from official_ext.data.source import UNLABELLED, BadFileError, Request, Source, Split

RULE = "mask_nodata"
_SURVEY_WINDOW = 2048
# A grid that is half a pixel off is common: tools disagree on whether a pixel is placed by its corner.
_MOST_PIXELS_OFF = 0.99
_NODATA_NAMES = {"nodata", "no data", "no_data", "void", "ignore", "unlabeled", "unlabelled"}


def _is_placed_beside(raster: Any, other: Any) -> bool:
    grid = raster.transform
    counts_pixels = not raster.crs and other.crs and (grid.a, abs(grid.e), grid.c) == (1, 1, 0)
    return not (grid.is_identity or grid.is_degenerate or counts_pixels)


def on_one_grid(image: Any, mask: Any) -> bool:
    """Compares where the corners are, since one CRS has many spellings."""
    if not (_is_placed_beside(image, mask) and _is_placed_beside(mask, image)):
        return True
    corners = np.array([[0, 0], [image.width, 0], [0, image.height], [image.width, image.height]], float)
    points = rasters.reproject(rasters.apply_transform(mask.transform, corners), mask.crs, image.crs)
    return bool(np.abs(rasters.apply_transform(~image.transform, points) - corners).max() < _MOST_PIXELS_OFF)


def _read_mask(mask: Any, window: rasters.Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, where they equal the nodata tag, and where else they are no label."""
    labels = rasters.read_masked(mask, window, [1])[..., 0]
    values = labels.data
    tagged = values == mask.nodata if mask.nodata is not None else np.zeros(values.shape, bool)
    return values, tagged, (np.ma.getmaskarray(labels) & ~tagged) | ~(values >= 0)


def _survey_masks(paths: Sequence[str]) -> dict[str, Any]:
    """The values of all masks, and for each that some mask tags as nodata, its pixels and the first such file."""
    found: set[int] = set()
    nodata: dict[int, list[Any]] = {}
    for path in paths:
        with contextlib.suppress(BadFileError), rasters.open_raster(path) as mask:  # It is named with its scene.
            for window in rasters.windows(mask.height, mask.width, _SURVEY_WINDOW) if mask.count == 1 else ():
                values, tagged, void = _read_mask(mask, window)
                if len(found) <= label_codes.MAX_CODE:
                    found.update(mask_decoder.unique_values(mask_decoder.whole_numbers(values[~(tagged | void)], path)))
                if (count := np.count_nonzero(tagged & ~void)) and mask.nodata <= label_codes.MAX_CODE + 1:
                    nodata.setdefault(int(mask.nodata), [0, path])[0] += int(count)
    return {"values": sorted(found), "nodata": [[value, *facts] for value, facts in nodata.items()]}


def _is_a_class(value: int, plain: Collection[int], names: Sequence[str] | None, codes: Sequence[int]) -> bool:
    """A mask often inherits nodata=0 from its image. `plain` are the values that occur with no such tag."""
    if not codes and names and max(plain, default=0) < len(names):
        codes = range(len(names))
    if codes:
        named = dict(zip(codes, names or (), strict=False))
        return value in codes and named.get(value, "").lower() not in _NODATA_NAMES
    others = set(plain) - {value}
    if names:
        return value == 0 and len(others) == len(names) - 1
    return (value == 0 and len(others) <= 1) or (value in plain and value <= max(others, default=0) + 1)


@dataclasses.dataclass
class MaskFiles:
    """Reads one data set's masks.

    Attributes:
        nodata_classes: The values that are classes even where a mask tags them as nodata.
        nodata_values: The values that are no label even where a mask lacks the tag.
    """

    codes: label_codes.LabelCodes
    nodata_classes: Sequence[int] = ()
    nodata_values: Sequence[int] = ()
    warnings: Sequence[str] = ()
    opened: rasters.OpenRasters = dataclasses.field(default_factory=rasters.OpenRasters)

    @classmethod
    def of(
        cls,
        request: Request,
        paths: Sequence[str],
        names: Sequence[str] | None,
        codes: Sequence[int],
        ignore_label: int | None,
    ) -> "MaskFiles":
        import_extra("rasterio", "raster")
        names = names if codes else class_names.without_ignore(names, request.classes)
        paths, known = paths[: request.survey_limit], names or request.classes
        seen = request.remember(
            [*paths, *raster_patches.find_sidecars(paths).files], RULE, functools.partial(_survey_masks, paths)
        )
        tagged = {value: facts for value, *facts in seen["nodata"] if value != ignore_label}
        plain = [value for value in seen["values"] if value != ignore_label]
        stored = (request.rules or {}).get(RULE)
        if stored and not codes:
            classes = [value for value in tagged if value in stored["classes"]]
        else:
            classes = [value for value in tagged if _is_a_class(value, plain, known, codes)]
        void = [value for value in tagged if value not in classes]
        values = {*seen["values"], *classes} - set(void)
        # 0 and 255, or 0, 128 and 255, are grey levels. Among more values, 255 is the usual fill.
        found = label_codes.find(request, lambda: values, names, codes, ignore_label, 0 in values and len(values) <= 3)
        if request.follows("nodata_unlabelled", ", ".join(map(str, classes))):
            return cls(found)
        warnings = [
            f"{path}: the masks' nodata tag is {value}, but that is read as a class ({count:,} pixels)."
            f" If those have no label, set task.ignore_label={value}."
            if value in classes
            else f"{path}: {count:,} pixels have the masks' nodata value {value}, and so no label."
            f" If it is a class, list it in {label_codes.KEY}."
            for value, (count, path) in tagged.items()
        ]
        return cls(found, classes, void, warnings)

    @property
    def rules(self) -> dict[str, Any]:
        classes = sorted(self.nodata_classes)
        return {
            label_codes.RULE: self.codes.rule,
            **({RULE: {"classes": classes}} if classes or self.nodata_values else {}),
        }

    def patches(self, image: Any, image_path: str, path: str | None, size: int) -> dict[int, Callable[[], np.ndarray]]:
        windows = enumerate(rasters.windows(image.height, image.width, size))
        if path is None:
            return {number: functools.partial(self._blank, image_path, window) for number, window in windows}
        with rasters.open_raster(path) as mask:
            if mask.count != 1:
                raise BadFileError(path, f"has {mask.count} bands. A mask has one, of class indices.")
            if mask.shape != image.shape:
                sizes = f"{mask.width} x {mask.height}, but {image_path} is {image.width} x {image.height}"
                raise BadFileError(path, f"the mask is {sizes}. Give them one size.")
            if not on_one_grid(image, mask):
                raise BadFileError(path, f"covers other ground than {image_path}. Warp it onto that grid.")
        return {number: functools.partial(self._labels, path, window) for number, window in windows}

    def _blank(self, image_path: str, window: rasters.Window) -> np.ndarray:
        return self.codes.apply(np.zeros((window.height, window.width), np.int32), image_path)

    def _labels(self, path: str, window: rasters.Window) -> np.ndarray:
        mask = self.opened[path]
        values, tagged, void = _read_mask(mask, window)
        void |= np.isin(values, self.nodata_values)
        if mask.nodata not in self.nodata_classes:
            void |= tagged
        whole = mask_decoder.whole_numbers(np.where(void, 0, values), path)
        return self.codes.apply(np.where(void, UNLABELLED, whole), path)


def find_pairs(request: Request, root: str) -> tuple[mask_pairs.Paired, Sequence[str] | None, Sequence[int]] | None:
    """The pairs that a folder or data YAML has, with their classes' names and values."""
    if data := data_yaml.load(root):
        paired = mask_pairs.from_yaml(data)
        return (paired, data.class_names, data.codes) if paired.has_masks else None
    found = mask_pairs.find(root) if os.path.isdir(root) else None
    return (found, class_names.find_names(request, root), ()) if found else None


@register("geotiff")
class GeoTiffPairs(Reader):
    label_kinds = (kinds.Mask(),)
    image_types = ("raster",)
    layouts = ("GeoTIFFs in images/ and masks/, with or without split folders", "a data YAML")
    priority = -9
    reads_input_paths = has_own_settings = True

    def find(self) -> str | None:
        if self.request.location:
            found = find_pairs(self.request, self.request.location)
        else:
            found = (mask_pairs.from_places(places), None, ()) if (places := input_paths.plain(self.request)) else None
        if found is None:
            return None
        self._found = found
        return found[0].layout

    def read(self) -> Source:
        request, options, (found, names, codes) = self.request, self.task_options, self._found
        found.apply_missing_labels(request)
        labels = MaskFiles.of(request, found.masks, names, options.class_values or codes, options.ignore_label)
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
        return raster_patches.from_scenes(request, options, labels, labelled, described)
