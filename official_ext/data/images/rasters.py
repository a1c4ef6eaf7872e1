"""Windowed reads of rasters through rasterio, in constant memory, and the check of their units."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.common.errors import import_extra
from official_ext.common.files import PathLike
from official_ext.data.source import BadFileError, TooLargeError

SUFFIXES = (".tif", ".tiff", ".jp2")
MAX_PIXELS = 4_000_000_000
MAX_BANDS = 1024
# Formats such as VRT can point at other files and hosts, so the driver is never left to GDAL to choose.
_DRIVERS = {b"\x89PNG": "PNG", b"\x00\x00\x00\x0c": "JP2OpenJPEG"}
_OPEN_AT_ONCE = 4
_SAMPLE_SIDE = 64
_opening = threading.Lock()
# Optical scenes differ in brightness a few times over, and radar over calm water up to about 150 times.
# Units differ 255 or 10,000 times.
_SUSPECT_RATIO, _OTHER_UNITS_RATIO = 30, 200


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
def reporting(path: PathLike) -> Iterator[None]:
    errors = import_extra("rasterio.errors", "raster")
    from rasterio._err import CPLE_BaseError  # Some attributes pass GDAL's errors on unwrapped.

    try:
        yield
    except (errors.RasterioError, errors.CRSError, CPLE_BaseError, OSError, UnicodeError) as error:
        raise BadFileError(path, f"not a readable GeoTIFF ({error.__cause__ or error}). Replace it.") from None


@contextlib.contextmanager
def without_place_warnings() -> Iterator[None]:
    errors = import_extra("rasterio.errors", "raster")
    # The warning filters are global, so threads take turns with them.
    with _opening, warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.NotGeoreferencedWarning)
        yield


def _open_by_bytes(name: str, mode: str = "rb") -> Any:
    return open(name.encode("latin-1"), mode)


def open_with(path: PathLike, mode: str, driver: str, **profile: Any) -> Any:
    """`rasterio.open`, for a local file of any name."""
    name = os.path.abspath(path)
    if any("\ud800" <= letter <= "\udfff" for letter in name):  # GDAL takes only names in UTF-8.
        name, profile["opener"] = os.fsencode(name).decode("latin-1"), _open_by_bytes
    with without_place_warnings():
        return import_extra("rasterio", "raster").open(name, mode, driver, **profile)


def open_raster(path: PathLike) -> Any:
    """A rasterio dataset of a local file, to be closed by the caller and used by one thread."""
    with reporting(path):
        with open(path, "rb") as file:
            driver = _DRIVERS.get(file.read(4), "GTiff")
        dataset = open_with(path, "r", driver)
    if dataset.width * dataset.height > MAX_PIXELS or dataset.count > MAX_BANDS:
        dataset.close()
        raise TooLargeError(path, f"over the limit of {MAX_PIXELS:,} pixels or {MAX_BANDS} bands. Cut it up.")
    if dtype := next((each for each in dataset.dtypes if each.startswith("complex")), None):
        dataset.close()
        raise BadFileError(path, f"holds complex numbers ({dtype}). Save their amplitude as a band of real numbers.")
    return dataset


def is_placed(dataset: Any) -> bool:
    return bool(dataset.crs or dataset.gcps[0] or dataset.rpcs or not dataset.transform.is_identity)


def apply_transform(transform: Any, points: np.ndarray) -> np.ndarray:
    """An affine transform of [n, 2] points."""
    matrix = np.reshape(transform, (3, 3))
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def reproject(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """[n, 2] points in another CRS, or infinities if they have no place in it. With no CRS they stay as they are."""
    if not (source and target and len(points)) or source == target:
        return points
    warp = import_extra("rasterio.warp", "raster")
    try:
        return np.stack(warp.transform(source, target, *points.T), axis=1)
    except Exception:  # PROJ's errors have no public class.
        return np.full(points.shape, np.inf)


def read_masked(
    dataset: Any, window: Window | None, indexes: Sequence[int] | None, alpha: int | None = None
) -> np.ma.MaskedArray:
    """A window as [height, width, bands] in the file's own type, masked at nodata.

    `alpha` is the band whose zeros are masked too, or 0 for none. None leaves it to GDAL, which honours alpha only
    beside one or three bands of 8 or 16 bits.
    """
    span = window and ((window.top, window.top + window.height), (window.left, window.left + window.width))
    with reporting(dataset.name):
        by_gdal = alpha is None or not any(flag.name == "alpha" for flag in dataset.mask_flag_enums[0])
        values = np.ma.asarray(dataset.read(indexes and list(indexes), window=span, masked=by_gdal))
        if alpha:
            values[:, ~(dataset.read(alpha, window=span) > 0)] = np.ma.masked
    return values.transpose(1, 2, 0)


def read_window(
    dataset: Any, window: Window | None = None, indexes: Sequence[int] | None = None, alpha: int | None = None
) -> np.ndarray:
    """A window, or the whole raster, as float32 [height, width, bands], with NaN at nodata and infinities."""
    with np.errstate(over="ignore"):
        masked = read_masked(dataset, window, indexes, alpha).astype(np.float32)
        values = np.ascontiguousarray(np.ma.filled(masked, np.nan))
    values[np.isinf(values)] = np.nan
    return values


def sample(dataset: Any, indexes: Sequence[int], across: int) -> np.ndarray:
    """The values in `across` by `across` small windows, spread evenly over the raster."""
    height, width = (min(side, _SAMPLE_SIDE) for side in dataset.shape)
    shares = (np.arange(across) + 0.5) / across
    corners = {(int(y * (dataset.height - height)), int(x * (dataset.width - width))) for y in shares for x in shares}
    parts = (read_window(dataset, Window(*corner, height, width), indexes, alpha=0) for corner in sorted(corners))
    return np.concatenate([part.ravel() for part in parts])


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


def _mismatch(image: np.ndarray, statistics: dict[str, Any], least_ratio: float) -> str | None:
    # Zeros often stand for no data, at the rim of a scene.
    values = image[np.isfinite(image) & (image != 0)].astype(np.float64)
    if "band_mean" not in statistics or not values.size:
        return None
    found = float(np.sqrt(np.mean(np.square(values))))
    trained = float(np.sqrt(np.mean(np.square(statistics["band_mean"]) + np.square(statistics["band_deviation"]))))
    if 1 / least_ratio < found / trained < least_ratio:
        return None
    return (
        f"its values are about {found:.3g}, but the model was trained on values of about {trained:.3g}."
        " If the units differ, set task.scale and task.offset to convert them."
    )


def range_warnings(image: np.ndarray, statistics: dict[str, Any]) -> list[str]:
    """`statistics` are a run's, with `band_mean` and `band_deviation`."""
    return list(filter(None, [_mismatch(image, statistics, _SUSPECT_RATIO)]))


def require_same_units(name: str, image: np.ndarray, statistics: dict[str, Any]) -> None:
    if problem := _mismatch(image, statistics, _OTHER_UNITS_RATIO):
        raise BadFileError(name, problem)
