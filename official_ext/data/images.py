"""The one decoder of users' images, for training, evaluation and prediction alike."""

import contextlib
import contextvars
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from official_ext.common.files import PathLike
from official_ext.data.source import BadFileError, note

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 1 << 30

# Only these decoders see a user's bytes: some of Pillow's others start programs.
_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "GIF": (".gif",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
}
# HEIC is listed so that a phone's photographs are named as unreadable, not passed over.
IMAGE_SUFFIXES = frozenset(suffix for group in _SUFFIXES.values() for suffix in group) | {".heic", ".heif"}

_ORIENTATION_TAG = 0x0112
# By EXIF orientation: whether to swap the axes, then to flip the rows, then to flip the columns.
TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


# By the checksum of its pixels, the file's bytes of each large image decoded in `remembering_files`.
_files: contextvars.ContextVar[tuple[int, dict[int, bytes]] | None] = contextvars.ContextVar("files", default=None)


@contextlib.contextmanager
def remembering_files(min_bytes: int) -> Iterator[dict[int, bytes]]:
    """Collects the encoded form of each image whose pixels take `min_bytes` or more, by their `checksum`."""
    found: dict[int, bytes] = {}
    token = _files.set((min_bytes, found))
    try:
        yield found
    finally:
        _files.reset(token)


def checksum(pixels: np.ndarray) -> int:
    return hash((pixels.shape, pixels.dtype, zlib.crc32(np.ascontiguousarray(pixels).data)))


def read_bytes(path: PathLike) -> bytes:
    try:
        size = os.stat(path).st_size
        if size > MAX_FILE_BYTES:
            raise BadFileError(path, f"larger than the limit of {MAX_FILE_BYTES:,} bytes. Make it smaller.")
        if not size:
            return b""  # Opening a named pipe would block.
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise BadFileError(path, f"cannot be read ({error.strerror}). Check the path.") from None


def _too_large(name: str, size: str) -> BadFileError:
    return BadFileError(name, f"{size}over the limit of {MAX_PIXELS:,} pixels. Shrink it or cut it up.")


def _load(stream: IO[bytes], name: str) -> Image.Image:
    Image.init()
    picture = Image.open(stream, formats=[kind for kind in _SUFFIXES if kind in Image.OPEN])
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large(name, f"{picture.width} x {picture.height} is ")
    picture.load()
    return picture


def open_picture(data: bytes, name: str) -> Image.Image:
    """Decodes a file's bytes, in the mode and the orientation that they are stored in."""
    if not data:
        raise BadFileError(name, "the file is empty. Replace it or remove it.")
    try:
        return _load(io.BytesIO(data), name)
    except (BadFileError, MemoryError):  # A lack of memory is not the file's fault.
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "") from None
    except UnidentifiedImageError:
        if data.startswith(b"version https://git-lfs"):
            raise BadFileError(name, "a Git LFS pointer, not an image. Run: git lfs pull") from None
        if data[4:8] == b"ftyp":
            raise BadFileError(name, "HEIC images cannot be read. Save it as JPEG or PNG.") from None
        raise BadFileError(name, "not an image in a known format. Replace it or remove it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged bytes.
        raise BadFileError(name, f"a broken image ({error}). Replace it or remove it.") from None


def orientation_of(picture: Image.Image) -> int:
    """The EXIF orientation, 1 to 8; 1 where the tag is missing or damaged."""
    try:
        value = picture.getexif().get(_ORIENTATION_TAG, 1)
        return int(value) if value in TURNS else 1
    except Exception:
        return 1


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, flip_rows, flip_columns = TURNS[orientation]
    if swap:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1])


def _to_rgb(picture: Image.Image, name: str) -> np.ndarray:
    if picture.mode == "F" or picture.mode.startswith("I"):
        grey = np.asarray(picture).astype(np.float32)
        top = 1.0 if picture.mode == "F" else 65535.0
        if not (grey.min() >= 0 and grey.max() <= top):
            raise BadFileError(
                name, f"has values outside 0 to {top:g}. Save it with 8 or 16 bits, or read it as a raster."
            )
        return np.repeat(np.rint(grey * (255 / top)).astype(np.uint8)[..., None], 3, axis=2)
    if picture.mode == "P" and "transparency" in picture.info:
        picture = picture.convert("RGBA")
    try:
        return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
    except ValueError:
        raise BadFileError(name, f"its colour mode, {picture.mode}, cannot be read. Save it as RGB.") from None


def decode_oriented(data: bytes, name: str) -> tuple[np.ndarray, int]:
    """As `decode_image`, with the EXIF orientation that was applied."""
    picture = open_picture(data, name)
    suffix = os.path.splitext(name)[1]
    expected = _SUFFIXES.get("JPEG" if picture.format == "MPO" else picture.format or "", ())
    if suffix.lower() in IMAGE_SUFFIXES:
        note("images whose extension names another format", suffix.lower() not in expected)
        note("images with an upper-case extension", suffix != suffix.lower())
    note("images converted to RGB", picture.mode != "RGB")
    orientation = orientation_of(picture)
    note("images turned upright by their EXIF orientation", orientation != 1)
    pixels = turn_upright(_to_rgb(picture, name), orientation)
    if (remembered := _files.get()) and pixels.nbytes >= remembered[0]:
        remembered[1][checksum(pixels)] = data
    return pixels, orientation


def decode_image(data: bytes, name: str) -> np.ndarray:
    """An encoded image as upright uint8 [height, width, 3]. The content decides the format.

    Alpha is dropped, and an animation gives its first frame. Raises a BadFileError about `name`.
    """
    return decode_oriented(data, name)[0]


def from_picture(picture: Image.Image, name: str) -> np.ndarray:
    """As `decode_image`, for an image that Pillow has opened."""
    picture.load()  # Pillow turns a TIFF upright as it loads it.
    return turn_upright(_to_rgb(picture, name), orientation_of(picture))


def read_image(path: PathLike) -> np.ndarray:
    """As `decode_image`, for a file."""
    return decode_image(read_bytes(path), os.fspath(path))
