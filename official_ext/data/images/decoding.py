"""The one decoder of users' images, for training, evaluation and prediction alike."""

import contextlib
import contextvars
import io
import os
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, UnidentifiedImageError

from official_ext.common import environment
from official_ext.common.errors import UserError, import_extra
from official_ext.common.files import PathLike
from official_ext.data.images import high_bit_depth, pixel_rule, transparency
from official_ext.data.source import BadFileError, TooLargeError, note

# What `_read_as_format_1` notes where it loses a picture's content.
FORMAT_1_NOTES = (pixel_rule.LOST_CONTRAST, pixel_rule.LOST_BANDS, transparency.ERASED)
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
    "HEIF": (".heic", ".heif", ".hif"),
}
IMAGE_SUFFIXES = frozenset(suffix for group in _SUFFIXES.values() for suffix in group)
_CONVERTED = "images converted to RGB"

_ORIENTATION_TAG, _SUBFILE_TAG = 0x0112, 254
_OVERVIEW_OR_MASK = 0b101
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
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_AVIF_BRANDS = (b"avif", b"avis")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MOST_BOXES = 10_000

# By the checksum of its pixels, the file's bytes of each large image decoded in `remembering_files`.
_files: contextvars.ContextVar[tuple[int, dict[int, bytes]] | None] = contextvars.ContextVar("files", default=None)


def _brands(data: bytes) -> list[bytes]:
    """An ISO media file's main brand, its version, and the other brands that it meets."""
    end = min(int.from_bytes(data[:4], "big"), 256) if data[4:8] == b"ftyp" else 0
    return [data[at : at + 4] for at in range(8, end, 4)]


def is_heic(data: bytes) -> bool:
    return data[8:12] in _HEIC_BRANDS and data[4:8] == b"ftyp" and not set(_brands(data)) & set(_AVIF_BRANDS)


def _is_whole_movie(data: bytes) -> bool:
    """Whether an MP4 or QuickTime file has its index, and ends where its last box does."""
    at, has_index = 0, False
    for _ in range(_MOST_BOXES):
        if at + 8 > len(data):
            break
        size = int.from_bytes(data[at : at + 4], "big")
        has_index |= data[at + 4 : at + 8] == b"moov"
        at += max(8, int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size or len(data) - at)
    return has_index and at <= len(data)


def why_unreadable(data: bytes) -> str:
    """The cause and the fix, for a file that no decoder knows."""
    brands = _brands(data)
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image. Run: git lfs pull"
    if is_heic(data) or set(brands) & set(_AVIF_BRANDS):
        return f"a broken {'HEIC' if is_heic(data) else 'AVIF'} image. Replace it or remove it."
    if brands[:1] == [b"crx "]:
        return "a camera's raw file. Save it as JPEG, PNG or TIFF."
    if brands and not _is_whole_movie(data):
        return "a broken video: it is cut short or has no index. Replace it or remove it."
    if brands or data.startswith(_MATROSKA) or data[8:12] == b"AVI ":
        return "a video, not an image. Save its frames as images: ffmpeg -i VIDEO frames/%06d.jpg"
    return "not an image in a known format. Replace it or remove it."


@contextlib.contextmanager
def remembering_files(min_bytes: int) -> Iterator[dict[int, bytes]]:
    """Collects the encoded form of each image whose pixels take `min_bytes` or more, by their `checksum`."""
    with environment.holding(_files, (min_bytes, found := dict[int, bytes]())):
        yield found


class _FirstFile(BaseException):
    """Ends `first_file_of`. A reader's `except Exception` lets it pass."""


_wants_file = contextvars.ContextVar("wants_file", default=False)


def first_file_of(load: Callable[[], object]) -> tuple[bytes, str] | None:
    """Runs `load` until it asks to decode an image, for that image's bytes and name. None if it never does."""
    try:
        with environment.holding(_wants_file, True):
            load()
    except _FirstFile as found:
        return found.args[0], found.args[1]
    return None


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


_lower_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("lower_limit", default=None)


def at_most(pixels: int) -> contextlib.AbstractContextManager[int]:
    """In this block a larger image is refused by its header, with TooLargeError."""
    return environment.holding(_lower_limit, pixels)


def _max_pixels() -> int:
    return _lower_limit.get() or MAX_PIXELS


def _too_large(name: str, size: str) -> TooLargeError:
    return TooLargeError(name, f"{size}over the limit of {_max_pixels():,} pixels. Shrink it or cut it up.")


def _require_size(width: int, height: int, name: str) -> None:
    if width * height > _max_pixels():
        raise _too_large(name, f"{width} x {height} is ")


def _load_heic(data: bytes, name: str) -> Image.Image:
    """The primary image, which libheif turns upright."""
    try:
        heif = import_extra("pi_heif", "heic").open_heif(io.BytesIO(data))
    except UserError as error:
        raise BadFileError(name, f"a HEIC photograph. {error}") from None
    _require_size(heif.size[0], heif.size[1], name)
    picture: Image.Image = heif.to_pillow()
    picture.format = "HEIF"
    return picture


def _load(data: bytes, name: str) -> Image.Image:
    if is_heic(data):
        return _load_heic(data, name)
    Image.init()
    picture = Image.open(io.BytesIO(data), formats=[kind for kind in _SUFFIXES if kind in Image.OPEN])
    _require_size(picture.width, picture.height, name)
    picture.load()
    return picture


def open_picture(data: bytes, name: str) -> Image.Image:
    """Decodes a file's bytes, in the mode and the orientation that they are stored in."""
    if not data:
        raise BadFileError(name, "the file is empty. Replace it or remove it.")
    try:
        return _load(data, name)
    except (BadFileError, MemoryError):  # A lack of memory is not the file's fault.
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "") from None
    except UnidentifiedImageError:
        if (bands := high_bit_depth.tiff_tags(io.BytesIO(data)).get(high_bit_depth.SAMPLES, 1)) > 4:
            raise BadFileError(name, f"has {bands} bands. Save one or three, or train fcn_land_cover on it.") from None
        raise BadFileError(name, why_unreadable(data)) from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged bytes.
        what = "HEIC image" if is_heic(data) else "image"
        raise BadFileError(name, f"a broken {what} ({str(error).strip()}). Replace it or remove it.") from None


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


def _read_with_gdal(data: bytes, name: str, bands: tuple[int, ...]) -> np.ndarray | None:
    """The values of a TIFF that Pillow cannot read whole."""
    tags = high_bit_depth.tiff_tags(io.BytesIO(data))
    if not high_bit_depth.needs_gdal(tags, bands):
        return None
    _require_size(tags.get(high_bit_depth.WIDTH, 0), tags.get(high_bit_depth.HEIGHT, 0), name)
    return high_bit_depth.read_tiff(data, name, bands)


def deep_values(data: bytes, name: str, bands: tuple[int, ...]) -> np.ndarray | None:
    """The values that a pixel rule would be applied to. None for an image of 8 bits."""
    if not high_bit_depth.may_be_deep(io.BytesIO(data)):
        return None
    values = _read_with_gdal(data, name, bands)
    return high_bit_depth.values_of(open_picture(data, name), data, name) if values is None else values


def _colors(picture: Image.Image, name: str) -> np.ndarray:
    if picture.mode == "P" and "transparency" in picture.info:
        picture = picture.convert("RGBA")
    try:
        return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
    except ValueError:
        raise BadFileError(name, f"its colour mode, {picture.mode}, cannot be read. Save it as RGB.") from None


def _read_as_format_1(picture: Image.Image, data: bytes, name: str) -> np.ndarray:
    """As runs of format 1 read it. What that destroys is noted."""
    if high_bit_depth.has_deep_mode(picture):
        values = np.asarray(picture)[..., None]
        top = pixel_rule.full_scale(values)
        if not (values.min() >= 0 and values.max() <= top):
            raise BadFileError(name, f"has values outside 0 to {top:g}. Set {pixel_rule.RANGE_KEY}, in a new run.")
        pixels = pixel_rule.PixelRule().to_rgb(values)
    else:
        pixels = _colors(picture, name)
    if high_bit_depth.has_deep_mode(picture) or (data and high_bit_depth.is_cut_by_pillow(data)):
        note(pixel_rule.LOST_CONTRAST, int(np.ptp(pixels) < 255 * pixel_rule.LEAST_SPAN))
        note(pixel_rule.LOST_BANDS, high_bit_depth.has_lost_bands(picture))
    if (alpha := transparency.alpha_of(picture)) is not None:
        note(transparency.ERASED, transparency.flatten_drawing(pixels, alpha) is not None)
    return pixels


def _to_rgb(picture: Image.Image, data: bytes, name: str) -> np.ndarray:
    rule = pixel_rule.current()
    if rule.is_format_1:
        return _read_as_format_1(picture, data, name)
    values = high_bit_depth.values_of(picture, data, name)
    pixels = _colors(picture, name) if values is None else rule.apply(values, name)
    return transparency.flatten(pixels, transparency.alpha_of(picture))


def is_overview_or_mask(picture: Image.Image) -> bool:
    """Whether a TIFF's current page is a thumbnail, an overview or a mask, and so no frame."""
    return bool(getattr(picture, "tag_v2", {}).get(_SUBFILE_TAG, 0) & _OVERVIEW_OR_MASK)


def _has_further_frames(picture: Image.Image) -> bool:
    """It may move `picture` on. A TIFF's overviews and masks are not frames, nor is a phone's depth map."""
    if picture.format == "MPO" or not getattr(picture, "is_animated", False):
        return False
    with contextlib.suppress(Exception):  # A damaged second page does not spoil the first.
        if picture.format == "TIFF":
            picture.seek(1)
        return not is_overview_or_mask(picture)
    return False


def decode_oriented(data: bytes, name: str) -> tuple[np.ndarray, int]:
    """As `decode_image`, with the EXIF orientation that was applied."""
    if _wants_file.get():
        raise _FirstFile(data, name)
    rule = pixel_rule.current()
    if not rule.is_format_1 and (values := _read_with_gdal(data, name, rule.bands)) is not None:
        note(_CONVERTED)
        turn = high_bit_depth.tiff_tags(io.BytesIO(data)).get(_ORIENTATION_TAG, 1)
        # As with Pillow, a TIFF counts as stored upright.
        return turn_upright(rule.apply(values, name), turn if turn in TURNS else 1), 1
    picture = open_picture(data, name)
    suffix = os.path.splitext(name)[1]
    expected = _SUFFIXES.get("JPEG" if picture.format == "MPO" else picture.format or "", ())
    if suffix.lower() in IMAGE_SUFFIXES:
        note("images whose extension names another format", suffix.lower() not in expected)
        note("images with an upper-case extension", suffix != suffix.lower())
    note(_CONVERTED, picture.mode != "RGB")
    orientation = orientation_of(picture)
    note("images turned upright by their EXIF orientation", orientation != 1)
    pixels = turn_upright(_to_rgb(picture, data, name), orientation)
    if (remembered := _files.get()) and pixels.nbytes >= remembered[0]:
        # The cache decodes these again with no rule at hand.
        depends_on_rule = picture.has_transparency_data or high_bit_depth.may_be_deep(io.BytesIO(data))
        if not (depends_on_rule or high_bit_depth.is_cut_by_pillow(data)):
            remembered[1][checksum(pixels)] = data
    note("images of several frames or pages, read as their first", _has_further_frames(picture))
    return pixels, orientation


def decode_image(data: bytes, name: str) -> np.ndarray:
    """An encoded image as upright uint8 [height, width, 3]. The content decides the format.

    The data set's pixel rule applies, and an animation gives its first frame. Raises a BadFileError about `name`.
    """
    return decode_oriented(data, name)[0]


def from_picture(picture: Image.Image, name: str) -> np.ndarray:
    """As `decode_image`, for an image that Pillow has opened."""
    picture.load()  # Pillow turns a TIFF upright as it loads it.
    return turn_upright(_to_rgb(picture, b"", name), orientation_of(picture))


def read_image(path: PathLike) -> np.ndarray:
    """As `decode_image`, for a file."""
    return decode_image(read_bytes(path), os.fspath(path))
