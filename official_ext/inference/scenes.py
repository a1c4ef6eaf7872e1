"""Predicts a raster of any size, by overlapping windows, into a GeoTIFF in the same place on Earth."""

import contextlib
import dataclasses
import importlib.util
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from official_ext.common import logs
from official_ext.common.errors import ReportedError, import_extra
from official_ext.data import folders
from official_ext.data.images import high_bit_depth, rasters
from official_ext.data.images.rasters import Window, windows
from official_ext.data.readers.parsers import raster_bands
from official_ext.data.source import UNLABELLED, BadFileError
from official_ext.inference import drawing
from official_ext.inference.output_folder import OutputFolder
from official_ext.inference.predictor import Predictor
from official_ext.kinds import Kind, Windows
from official_ext.kinds.dispatch import Overlay
from official_ext.kinds.masks.kind import class_colors, pixel_values

DEFAULT_TILE_SIZE = 512
MAX_TILE_SIZE = 8192
# For a model that does not state its reach.
DEFAULT_MARGIN = 32
_MARGIN_SHARE = 8


_BLOCK = 256
_PREVIEW_SIDE = 1600
# GDAL's own limit is a share of the machine's memory.
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 32 << 20, 640 << 20

_Read = Callable[[Window], tuple[np.ndarray, Any]]
# A finished window of a scene, with its pixels and its classes.
_Part = tuple[Window, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Yields each tile with the wider window to predict it in. The tiles cover every pixel once.

    Attributes:
        even: Whether windows at the scene's edge move inwards to keep their size. A model that resizes its
            input would otherwise see things there at another scale.
    """

    scene: tuple[int, int]
    size: int
    margin: int
    even: bool = False

    @classmethod
    def of(cls, metadata: dict[str, Any], scene: tuple[int, int], tile_size: int | None) -> "Tiling":
        if not metadata["network_input_size"]:
            margin = metadata["margin"]
            return cls(scene, tile_size or DEFAULT_TILE_SIZE, DEFAULT_MARGIN if margin is None else margin)
        train = metadata["data"]["splits"]["train"]
        side = min(tile_size or max(*train["heights"], *train["widths"]), MAX_TILE_SIZE)
        margin = 0 if max(scene) <= side else side // _MARGIN_SHARE
        return cls(scene, side - 2 * margin, margin, even=True)

    def __len__(self) -> int:
        return math.prod(math.ceil(side / self.size) for side in self.scene)

    def _widened(self, start: int, length: int, limit: int) -> tuple[int, int]:
        if self.even:
            length = min(self.size + 2 * self.margin, limit)
            return min(max(start - self.margin, 0), limit - length), length
        # Nothing is made up beyond the scene: the model pads there as it would in one piece.
        first = max(start - self.margin, 0)
        return first, min(start + length + self.margin, limit) - first

    def __iter__(self) -> Iterator[tuple[Window, Window]]:
        for tile in windows(*self.scene, self.size):
            top, height = self._widened(tile.top, tile.height, self.scene[0])
            left, width = self._widened(tile.left, tile.width, self.scene[1])
            yield tile, Window(top, left, height, width)


class Preview:
    """Every n-th pixel of a scene and of its classes, gathered as the tiles go by."""

    def __init__(self, size: tuple[int, int], dtype: type, kind: Kind) -> None:
        self._kind, self._step = kind, math.ceil(max(size) / _PREVIEW_SIDE)
        shape = [math.ceil(side / self._step) for side in size]
        self.bands: np.ndarray = np.zeros((*shape, 3), dtype)
        self.mask = np.zeros(shape, np.int32)

    def add(self, window: Window, bands: np.ndarray, mask: np.ndarray) -> None:
        step = self._step
        picked = np.s_[-window.top % step :: step, -window.left % step :: step]
        top, left, (height, width) = -(-window.top // step), -(-window.left // step), mask[picked].shape
        place = np.s_[top : top + height, left : left + width]
        self.bands[place], self.mask[place] = bands[picked][..., drawing.shown_bands(bands.shape[2])], mask[picked]

    @property
    def overlay(self) -> Overlay:
        return Overlay(self._kind.as_outputs(self.mask), [self._kind], are_outputs=True)


def _cache_bytes(dataset: Any, rows: int) -> int:
    """Room for the blocks under one row of tiles, so that none is decoded twice."""
    rows += 2 * dataset.block_shapes[0][0]
    wanted = rows * dataset.width * (sum(np.dtype(each).itemsize for each in dataset.dtypes) + 2)
    return int(min(max(1.1 * wanted, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES))


class _Writer:
    """Writes windows of classes, and can tell afterwards whether the file holds them."""

    def __init__(self, output: Any, codes: np.ndarray) -> None:
        self._output, self._codes, self._checksum = output, codes, 0
        self._spans: list[tuple[tuple[int, int], tuple[int, int]]] = []

    def write(self, window: Window, mask: np.ndarray) -> None:
        values = np.where(mask == UNLABELLED, self._output.nodata, self._codes[mask])
        values = values.astype(self._output.dtypes[0], order="C")
        self._spans.append(((window.top, window.top + window.height), (window.left, window.left + window.width)))
        self._checksum = zlib.crc32(values.data, self._checksum)
        self._output.write(values, 1, window=self._spans[-1])

    def is_stored_in(self, written: Any) -> bool:
        checksum = 0
        for span in self._spans:
            checksum = zlib.crc32(written.read(1, window=span).data, checksum)
        return checksum == self._checksum


@contextlib.contextmanager
def _output(folder: OutputFolder, name: str, dataset: Any, model: Predictor) -> Iterator[_Writer]:
    rasterio, classes, class_ids = import_extra("rasterio", "raster"), model.classes, model.metadata.get("class_ids")
    errors, codes = rasterio.errors, pixel_values(class_ids, len(classes))[: len(classes)]
    colors = dict(zip(codes.tolist(), map(tuple, class_colors(class_ids, len(classes)).tolist()), strict=True))
    dtype = "uint8" if len(classes) <= 255 and codes.max() <= 255 else "uint16"
    nodata = next(value for value in range(np.iinfo(dtype).max, -1, -1) if value not in colors)
    points, points_crs = dataset.gcps
    place = {"crs": dataset.crs, "transform": dataset.transform}
    if points:
        place = {"gcps": points, "crs": points_crs or rasterio.CRS()}
    profile = {"width": dataset.width, "height": dataset.height, "count": 1, "dtype": dtype, "rpcs": dataset.rpcs}
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    with folder.writing(name) as partial:
        try:
            with rasters.open_with(partial, "w", "GTiff", nodata=nodata, **profile, **place, **layout) as output:
                output.write_colormap(1, colors)
                output.set_band_description(1, "class")
                output.update_tags(1, **{f"class_{code}": each for code, each in zip(colors, classes, strict=True)})
                yield (writer := _Writer(output, codes))
            # GDAL writes its cached blocks, and a CRS that needs a sidecar, at close, where rasterio raises nothing.
            with rasters.open_with(partial, "r", "GTiff") as written:
                has_crs = bool(written.crs or written.gcps[1])
                if has_crs < bool(place["crs"]) or not writer.is_stored_in(written):
                    raise errors.RasterioIOError("it does not read back as written")
        except errors.RasterioError as error:
            raise ReportedError(
                f"{folder.path / name} could not be written ({error.__cause__ or error}). An earlier file of that"
                " name is unchanged. Check the free space and the permissions, and run it again."
            ) from None


def _picture_bands(model: Predictor, dataset: Any, source: str) -> list[int]:
    if model.pixel_rule.is_format_1 and dataset.count <= 4:
        return [1, 2, 3] if dataset.count >= 3 else [1]
    return high_bit_depth.color_bands(dataset, model.pixel_rule.bands, source)


def _reader(model: Predictor, dataset: Any, source: str) -> _Read:
    """What gives the model's input in a window, and its gaps: where any band has one, or all of a picture's."""
    if model.takes_rasters:
        reading = model.band_reading(dataset, source)

        def bands(window: Window) -> tuple[np.ndarray, Any]:
            values = model.scaled(reading.read(dataset, window))
            return values, np.isnan(values).any(axis=2)

        return bands
    header = raster_bands.header_of(dataset)
    alpha = 0 if header.alpha_role == raster_bands.BAND else header.alpha
    rule, structure = model.pixel_rule, {**dataset.tags(ns="IMAGE_STRUCTURE"), **dataset.tags(1, "IMAGE_STRUCTURE")}
    indexes = _picture_bands(model, dataset, source)
    # A palette, or levels with no range of the run's, become RGB as they do in training, which takes the whole picture.
    has_plain_levels = dataset.dtypes[0] == "uint8" or (rule.value_range and dataset.driver == "GTiff")
    is_plain = has_plain_levels and dataset.colorinterp[0].name != "palette"
    whole = None if is_plain and not structure.keys() & {"NBITS", "MINISWHITE"} else model.read(source)
    if whole is not None and whole.shape[:2] != dataset.shape:
        raise BadFileError(source, "has an orientation tag that turns it off its grid. Save it without the tag.")

    def pixels(window: Window) -> tuple[np.ndarray, Any]:
        stored, (top, left, height, width) = rasters.read_masked(dataset, window, indexes, alpha), window
        values = rule.to_rgb(stored) if whole is None else whole[top : top + height, left : left + width]
        return np.ascontiguousarray(values), (np.ma.getmaskarray(stored) | np.isnan(stored.data)).all(axis=2)

    return pixels


def _classify(model: Predictor, kind: Kind, bands: np.ndarray, gaps: np.ndarray, inner: Any) -> np.ndarray:
    if gaps.all():
        return np.full(gaps[inner].shape, UNLABELLED, np.int32)
    return kind.from_tile({name: value[0] for name, value in model.run_batch(bands[None]).items()}, gaps, inner)


def is_scene(model: Predictor, path: str) -> bool:
    """Whether a file is to become a GeoTIFF."""
    has_masks = model.mask_kind is not None
    if model.takes_rasters:
        return has_masks
    if folders.suffix(path) not in rasters.SUFFIXES or not importlib.util.find_spec("rasterio"):
        return False
    try:
        with rasters.open_raster(path) as dataset:
            return has_masks and rasters.is_placed(dataset)
    except BadFileError:
        return False  # It may be a picture with the wrong extension.


def _tile_by_tile(model: Predictor, kind: Kind, read: _Read, tiling: Tiling, source: str) -> Iterator[_Part | None]:
    range_is_checked = False
    for window, wider in tiling:
        bands, gaps = read(wider)
        if model.takes_rasters and not range_is_checked and np.nan_to_num(bands).any():
            model.check_range(source, bands)
            range_is_checked = True
        top, left = window.top - wider.top, window.left - wider.left
        inner = np.s_[top : top + window.height, left : left + window.width]
        yield window, bands[inner], _classify(model, kind, bands, gaps, inner)


def _blended(model: Predictor, kind: Kind, read: _Read, windows: Windows) -> Iterator[_Part | None]:
    """As a photograph is predicted in tiles, but a row of them at a time. It yields once for each tile."""
    merge = kind.row_merger(windows)
    for number in range(len(windows)):
        tile = windows[number]
        pixels, _ = read(Window(tile.top, tile.left, *tile.size))
        if done := merge(number, {name: value[0] for name, value in model.run_batch(pixels[None]).items()}):
            pixels, gaps = read(window := Window(tile.top, 0, *done["mask"].shape))
            yield window, pixels, kind.from_tile(done, gaps, np.s_[:, :])
        else:
            yield None


def predict_scene(model: Predictor, source: str, folder: OutputFolder, name: str, tile_size: int | None) -> Preview:
    """The scene is never held whole. Raises BadFileError about `source`."""
    rasterio, kind = import_extra("rasterio", "raster"), model.mask_kind
    assert kind is not None
    with rasters.open_raster(source) as dataset:
        with rasters.reporting(source):
            read = _reader(model, dataset, source)
        if model.tiler and model.metadata["network_input_size"]:
            windows = model.tiler.windows(dataset.shape)
            parts, count, rows = _blended(model, kind, read, windows), len(windows), windows.size[0]
        else:
            tiling = Tiling.of(model.metadata, dataset.shape, tile_size)
            parts, count = _tile_by_tile(model, kind, read, tiling, source), len(tiling)
            rows = tiling.size + 2 * tiling.margin
        preview = Preview(dataset.shape, np.float32 if model.takes_rasters else np.uint8, kind)
        with (
            rasterio.Env(GDAL_CACHEMAX=_cache_bytes(dataset, rows)),
            _output(folder, name, dataset, model) as output,
            logs.progress_bar(name, "tile", count) as bar,
        ):
            for part in parts:
                if part:
                    window, bands, mask = part
                    output.write(window, mask)
                    preview.add(window, bands, mask)
                bar.update()
    return preview
