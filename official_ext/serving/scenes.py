"""Predicts a raster of any size, by overlapping windows, into a GeoTIFF in the same place on Earth."""

import contextlib
import importlib.util
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.common import files, logs
from official_ext.common.errors import import_extra
from official_ext.data.formats import folders, geotiff
from official_ext.data.formats.geotiff import Window
from official_ext.data.source import UNLABELLED, BadFileError
from official_ext.serving import drawing
from official_ext.serving.predictor import Predictor
from official_ext.serving.tiling import Tiling

_BLOCK = 256
_PREVIEW_SIDE = 1600
# GDAL's own limit is a share of the machine's memory.
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 32 << 20, 640 << 20


class Preview:
    """Every n-th pixel of a scene and of its classes, gathered as the tiles go by."""

    def __init__(self, size: tuple[int, int], dtype: type) -> None:
        self._step = math.ceil(max(size) / _PREVIEW_SIDE)
        shape = [math.ceil(side / self._step) for side in size]
        self.bands: np.ndarray = np.zeros((*shape, 3), dtype)
        self.mask = np.zeros(shape, np.int32)

    def add(self, window: Window, bands: np.ndarray, mask: np.ndarray) -> None:
        step = self._step
        picked = np.s_[-window.top % step :: step, -window.left % step :: step]
        top, left, (height, width) = -(-window.top // step), -(-window.left // step), mask[picked].shape
        place = np.s_[top : top + height, left : left + width]
        self.bands[place], self.mask[place] = bands[picked][..., drawing.shown_bands(bands.shape[2])], mask[picked]


def _cache_bytes(dataset: Any, rows: int) -> int:
    """Room for the blocks under one row of tiles, so that none is decoded twice."""
    rows += 2 * dataset.block_shapes[0][0]
    wanted = rows * dataset.width * (sum(np.dtype(each).itemsize for each in dataset.dtypes) + 2)
    return int(min(max(1.1 * wanted, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES))


@contextlib.contextmanager
def _output(path: Path, dataset: Any, classes: list[str]) -> Iterator[Any]:
    rasterio = import_extra("rasterio", "raster")
    dtype = "uint8" if len(classes) <= 255 else "uint16"
    points, points_crs = dataset.gcps
    place = {"gcps": points, "crs": points_crs} if points else {"crs": dataset.crs, "transform": dataset.transform}
    profile = {"width": dataset.width, "height": dataset.height, "count": 1, "dtype": dtype, "rpcs": dataset.rpcs}
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    with files.atomic_path(path) as partial:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            output = rasterio.open(
                partial.absolute(), "w", "GTiff", nodata=np.iinfo(dtype).max, **profile, **place, **layout
            )
        with output:
            output.write_colormap(1, dict(enumerate(map(tuple, drawing.palette(len(classes)).tolist()))))
            output.set_band_description(1, "class")
            output.update_tags(1, **{f"class_{index}": name for index, name in enumerate(classes)})
            yield output


def _read(model: Predictor, dataset: Any, window: Window, indexes: list[int]) -> tuple[np.ndarray, Any]:
    """The model's input, and its gaps: where any band has one, or all three of a picture's."""
    if model.takes_rasters:
        bands = model.scaled(geotiff.read_window(dataset, window, indexes))
        return bands, np.isnan(bands).any(axis=2)
    pixels = geotiff.read_masked(dataset, window, indexes)
    return np.ascontiguousarray(pixels.data), np.ma.getmaskarray(pixels).all(axis=2)


def _classify(model: Predictor, bands: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    if gaps.all():
        return np.full(gaps.shape, UNLABELLED, np.int32)
    return np.where(gaps, UNLABELLED, model.run_batch(bands[None])["mask"][0])


def is_scene(model: Predictor, path: str) -> bool:
    """Whether a file is to become a GeoTIFF. Raises BadFileError for a raster that the model cannot take."""
    has_masks = "mask" in model.metadata["outputs"]
    if model.takes_rasters:
        return has_masks
    if folders.suffix(path) not in geotiff.SUFFIXES or not importlib.util.find_spec("rasterio"):
        return False
    try:
        with geotiff.open_raster(path) as dataset:
            count, dtype, is_placed = dataset.count, dataset.dtypes[0], bool(dataset.crs or dataset.gcps[0])
    except BadFileError:
        return False  # It may be a picture with the wrong extension.
    # Pillow would read one band of these as grey, or cut off their values.
    if count > 4 or (is_placed and count > 1 and dtype != "uint8"):
        raise BadFileError(
            path,
            f"has {count} bands of {dtype}, but this model takes 8-bit RGB pictures. Convert it, or train"
            " fcn_land_cover on such rasters.",
        )
    return has_masks and is_placed and count >= 3


def predict_scene(model: Predictor, source: str, target: Path, tile_size: int | None) -> Preview:
    """Memory depends on the tile size and the bands, not on the scene. Raises BadFileError about `source`."""
    rasterio = import_extra("rasterio", "raster")
    with geotiff.open_raster(source) as dataset:
        indexes = model.band_indexes(dataset) if model.takes_rasters else [1, 2, 3]
        tiling = Tiling.of(model.metadata, dataset.shape, tile_size)
        preview, range_is_checked = Preview(dataset.shape, np.float32 if model.takes_rasters else np.uint8), False
        with (
            rasterio.Env(GDAL_CACHEMAX=_cache_bytes(dataset, tiling.size + 2 * tiling.margin)),
            _output(target, dataset, model.classes) as output,
            logs.progress_bar(Path(source).name, "tile", len(tiling)) as bar,
        ):
            for window, wider in tiling:
                bands, gaps = _read(model, dataset, wider, indexes)
                if model.takes_rasters and not range_is_checked and np.nan_to_num(bands).any():
                    model.warn_of_range(source, bands)
                    range_is_checked = True
                top, left = window.top - wider.top, window.left - wider.left
                inner = np.s_[top : top + window.height, left : left + window.width]
                mask = _classify(model, bands, gaps)[inner]
                span = rasterio.windows.Window(window.left, window.top, window.width, window.height)
                output.write(np.where(mask == UNLABELLED, output.nodata, mask).astype(output.dtypes[0]), 1, window=span)
                preview.add(window, bands[inner], mask)
                bar.update()
    return preview
