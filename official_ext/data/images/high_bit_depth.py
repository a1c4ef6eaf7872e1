"""The values of images that Pillow would cut to 8 bits or to one band."""

import io
import re
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin

from official_ext.common.errors import UserError, import_extra
from official_ext.data.images import rasters
from official_ext.data.images.pixel_rule import BANDS_KEY
from official_ext.data.source import BadFileError, note

Tags = Mapping[int, Any]

BANDS_LEFT_OUT = f"images with more bands than red, green and blue ({BANDS_KEY} picks others)"

WIDTH, HEIGHT, _ORIENTATION, SAMPLES = 256, 257, 274, 277
_BITS, _PHOTOMETRIC, _EXTRA_SAMPLES, _SAMPLE_FORMAT, _NODATA = 258, 262, 338, 339, 42113
_PLANAR, TILE_WIDTH, TILE_HEIGHT = 284, 322, 323
_GREY, _RGB = (0, 1), 2
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
# The bits and formats of one band that Pillow reads whole.
_PILLOW_TYPES = {(12, _UNSIGNED), (16, _UNSIGNED), (16, _SIGNED), (32, _SIGNED), (32, _FLOAT)}
_PPM_MAXIMUM = re.compile(rb"P6(?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}\s")
_HEADER_BYTES, _BIGTIFF = 1024, 43
_OF_ANY_DEPTH = (b"P2", b"P5", b"P6", b"Pf", b"\0\0\0\x0cjP", b"\xff\x4f")


def tiff_tags(file: IO[bytes]) -> Tags:
    """The tags of a TIFF's first page that say how to read it. Empty for any other file, or a damaged one."""
    file.seek(0)
    if not (start := file.read(16)).startswith(tuple(TiffImagePlugin.PREFIXES)):
        return {}
    sizes = (WIDTH, HEIGHT, TILE_WIDTH, TILE_HEIGHT)
    wanted = (*sizes, _ORIENTATION, SAMPLES, _BITS, _PHOTOMETRIC, _EXTRA_SAMPLES, _SAMPLE_FORMAT)
    try:
        directory = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if start[2] == _BIGTIFF else 8])
        file.seek(directory.next)
        directory.load(file)
        return {tag: int(np.ravel(directory[tag])[0]) for tag in wanted if tag in directory}
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error):
        return {}


def may_be_deep(file: IO[bytes]) -> bool:
    """From the header alone. It is sure for all but JPEG 2000 and PPM."""
    start = file.read(25)
    if start.startswith(b"\x89PNG"):
        return start[24:] == b"\x10"
    return start.startswith(_OF_ANY_DEPTH) or tiff_tags(file).get(_BITS, 1) > 8


def needs_gdal(tags: Tags, bands: tuple[int, ...]) -> bool:
    """Whether Pillow would refuse this TIFF, or lose bits or bands of it."""
    samples, bits, photometric = tags.get(SAMPLES, 1), tags.get(_BITS, 1), tags.get(_PHOTOMETRIC)
    if samples == 1:
        return bits > 8 and (bits, tags.get(_SAMPLE_FORMAT, _UNSIGNED)) not in _PILLOW_TYPES
    if bands:
        return True
    if photometric in _GREY:
        return bits > 8 or samples > 2 or not tags.get(_EXTRA_SAMPLES)
    return photometric == _RGB and (bits > 8 or samples > 4)


def color_bands(dataset: Any, bands: tuple[int, ...], name: str) -> list[int]:
    """The one or three bands of a rasterio dataset that make its picture, counted from 1."""
    if dataset.dtypes[0].startswith("complex"):
        raise BadFileError(name, "holds complex numbers. Save their magnitude instead.")
    if bands and dataset.count > 1:
        if max(bands) > dataset.count:
            raise BadFileError(name, f"has {dataset.count} bands, but {BANDS_KEY} asks for band {max(bands)}.")
        return list(bands)
    roles = [role.name for role in dataset.colorinterp]
    visible = [index for index, role in enumerate(roles, 1) if role != "alpha"]
    # Pillow reads RGB and RGBA bytes, and knows no band's name.
    is_plain = dataset.dtypes[0] == "uint8" and dataset.count <= 4 and roles[0] == "red"
    for names in ([] if is_plain else [str(each).lower() for each in dataset.descriptions], roles):
        if {"red", "green", "blue"} <= set(names):
            note(BANDS_LEFT_OUT, len(visible) > 3)
            return [names.index(color) + 1 for color in ("red", "green", "blue")]
    if len(visible) in (1, 3):
        return visible
    described = f" ({', '.join(map(str, dataset.descriptions))})" if all(dataset.descriptions) else ""
    raise BadFileError(
        name,
        f"has {dataset.count} bands{described}, but this model takes red, green and blue. Pick three, or one for"
        f" grey: {BANDS_KEY}={'[4,3,2]' if dataset.count > 3 else '[1]'}. For masks, fcn_land_cover takes them all.",
    )


def read_tiff(data: bytes, name: str, bands: tuple[int, ...]) -> np.ndarray:
    """The picture's bands as stored, [height, width, 1 or 3], masked at nodata."""
    try:
        rasterio = import_extra("rasterio", "raster")
    except UserError as error:
        raise BadFileError(name, f"a TIFF of several bands or of more than 8 bits. {error}") from None
    try:
        with rasterio.MemoryFile(data) as file:
            with rasters.without_place_warnings():
                dataset = file.open(driver="GTiff")
            with dataset:
                values = dataset.read(color_bands(dataset, bands, name)).transpose(1, 2, 0)
                return without_nodata(values, dataset.nodata)
    except rasterio.errors.RasterioError as error:
        raise BadFileError(name, f"a broken image ({error.__cause__ or error}). Replace it or remove it.") from None


def without_nodata(values: np.ndarray, nodata: float | str | None) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return values if nodata is None else np.ma.array(values, mask=values == float(nodata))
    except (TypeError, ValueError):  # A tag that is no number.
        return values


def has_deep_color(data: bytes) -> bool:
    """Whether the header of a PNG, a JPEG 2000 or a PPM gives several channels of more than 8 bits."""
    if data.startswith(b"\x89PNG"):
        return data[24:25] == b"\x10" and data[25:26] != b"\0"
    if data[4:8] == b"jP  ":
        header = data[:_HEADER_BYTES].partition(b"ihdr")[2]
        return len(header) > 10 and header[9] > 1 and 8 <= header[10] < 16
    return bool((match := _PPM_MAXIMUM.match(data, 0, _HEADER_BYTES)) and int(match[1]) > 255)


def is_cut_by_pillow(data: bytes) -> bool:
    return has_deep_color(data) or needs_gdal(tiff_tags(io.BytesIO(data)), ())


def has_deep_mode(picture: Image.Image) -> bool:
    return picture.mode == "F" or picture.mode.startswith("I")


def has_lost_bands(picture: Image.Image) -> bool:
    """Of a deep TIFF, Pillow may read only the first band, and it scrambles bands that lie in planes."""
    tags = getattr(picture, "tag_v2", {})
    samples = tags.get(SAMPLES, 1)
    return bool(samples > len(picture.getbands()) or (samples > 1 and tags.get(_PLANAR) == 2))


def values_of(picture: Image.Image, data: bytes, name: str) -> np.ndarray | None:
    """[height, width, 1 or 3] for an image of more than 8 bits. `data` is the file that `picture` was read from."""
    if has_deep_mode(picture):
        return without_nodata(np.asarray(picture)[..., None], getattr(picture, "tag_v2", {}).get(_NODATA))
    if not has_deep_color(data):
        return None
    import cv2

    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise BadFileError(name, "its 16-bit colours cannot be read. Save it again as PNG or TIFF.")
    return np.atleast_3d(values)[..., 2::-1]
