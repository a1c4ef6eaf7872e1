"""Windowed reads of rasters, through rasterio. Memory does not grow with the scene."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.common.errors import import_extra
from official_ext.common.files import PathLike
from official_ext.data.source import BadFileError

SUFFIXES = (".tif", ".tiff", ".jp2")
MAX_PIXELS = 4_000_000_000
MAX_BANDS = 1024
# Formats such as VRT can point at other files and hosts, so the driver is never left to GDAL to choose.
_DRIVERS = {b"\x89PNG": "PNG", b"\x00\x00\x00\x0c": "JP2OpenJPEG"}
_OPEN_AT_ONCE = 4
_opening = threading.Lock()


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def windows(height: int, width: int, size: int) -> Iterator[Window]:
    """Squares that cover every pixel once, row by row. Those at the edges are smaller."""
    for top in range(0, height, size):
        for left in range(0, width, size):
            yield Window(top, left, min(size, height - top), min(size, width - left))


@contextlib.contextmanager
def _reporting(path: PathLike) -> Iterator[None]:
    errors = import_extra("rasterio.errors", "raster")
    try:
        yield
    except (errors.RasterioError, OSError) as error:
        raise BadFileError(path, f"not a readable GeoTIFF ({error.__cause__ or error}). Replace it.") from None


def open_raster(path: PathLike) -> Any:
    """A rasterio dataset of a local file, to be closed by the caller and used by one thread."""
    rasterio = import_extra("rasterio", "raster")
    with _reporting(path):
        with open(path, "rb") as file:
            driver = _DRIVERS.get(file.read(4), "GTiff")
        # The warning filters are global, so threads take turns with them.
        with _opening, warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            dataset = rasterio.open(os.path.abspath(path), driver=driver)
    if dataset.width * dataset.height > MAX_PIXELS or dataset.count > MAX_BANDS:
        dataset.close()
        raise BadFileError(path, f"over the limit of {MAX_PIXELS:,} pixels or {MAX_BANDS} bands. Cut it up.")
    return dataset


def band_indexes(dataset: Any, bands: Sequence[str] = ()) -> list[int]:
    """Which bands to read, counted from 1: `bands` by their descriptions or numbers, or else all."""
    described = list(dataset.descriptions)
    if bands and all(band in described for band in bands):
        return [described.index(band) + 1 for band in bands]
    if bands and all(band.isdecimal() and 1 <= int(band) <= dataset.count for band in bands):
        return [int(band) for band in bands]
    if bands and (len(bands) != dataset.count or set(bands) & set(described)):
        named = f" ({', '.join(map(str, described))})" if any(described) else ""
        raise BadFileError(
            dataset.name,
            f"has {dataset.count} bands{named}, but {len(bands)} are wanted: {', '.join(bands)}. "
            "Correct `bands`, or export the raster again.",
        )
    return list(range(1, dataset.count + 1))


def read_masked(dataset: Any, window: Window | None, indexes: Sequence[int] | None) -> np.ma.MaskedArray:
    """A window as [height, width, bands] in the file's own type, masked at nodata."""
    span = window and ((window.top, window.top + window.height), (window.left, window.left + window.width))
    with _reporting(dataset.name):
        return dataset.read(indexes, window=span, masked=True).transpose(1, 2, 0)


def read_window(dataset: Any, window: Window | None = None, indexes: Sequence[int] | None = None) -> np.ndarray:
    """A window, or the whole raster, as float32 [height, width, bands], with NaN at nodata and infinities."""
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(np.ma.filled(read_masked(dataset, window, indexes).astype(np.float32), np.nan))
    values[np.isinf(values)] = np.nan
    return values


class OpenRasters(threading.local):
    """Keeps each thread's last few rasters open, so that neighbouring patches share decoded blocks."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __getitem__(self, path: str) -> Any:
        if path not in self._open:
            if len(self._open) >= _OPEN_AT_ONCE:
                self._open.pop(next(iter(self._open))).close()
            self._open[path] = open_raster(path)
        self._open[path] = self._open.pop(path)
        return self._open[path]
