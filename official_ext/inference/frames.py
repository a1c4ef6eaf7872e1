"""Clips of frames, and those of an animated GIF, PNG, WebP or AVIF, or a TIFF of several pages."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.source import BadFileError

# A phone's JPEG may hold further pictures, such as a depth map. They are not frames.
_FORMATS = ("GIF", "PNG", "WEBP", "TIFF", "AVIF")
_SUFFIXES = (".gif", ".png", ".apng", ".webp", ".tif", ".tiff", ".avif")
_PAGE_MS, _UNTIMED_FRAME_MS = 1000, 100


class Frame(NamedTuple):
    """A frame's place in its clip. `number` counts from 0; `time` and `duration` are in seconds."""

    number: int
    time: Fraction
    duration: Fraction


@dataclasses.dataclass(frozen=True)
class Clip:
    """An open file.

    Attributes:
        frames: Every frame that the stride picks, decoded in its turn. It ends in BadFileError if any was lost.
        rate: How many of those make a second.
        count: How many there are, if the file says.
    """

    frames: Iterator[tuple[Frame, np.ndarray | Image.Image]]
    rate: Fraction
    count: int | None


def frame_name(number: int) -> str:
    return f"{number:06d}"


def picked(count: int, stride: int) -> int:
    return -(-count // stride)


def broken_at(what: str, number: int, cause: object) -> str:
    """The message for a clip whose frame `number` cannot be had."""
    if not number:
        return f"a broken {what} ({cause}). Replace it or remove it."
    return f"a broken {what}: it stops at frame {number} ({cause}). The frames before were predicted. Replace it."


def _open(file: str | IO[bytes]) -> Image.Image:
    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _visit(picture: Image.Image) -> Iterator[None]:
    """Moves to each frame in turn. A TIFF's thumbnails, overviews and masks are passed over."""
    for place in itertools.count():
        try:
            picture.seek(place)
        except EOFError:
            return
        if not (place and decoding.is_overview_or_mask(picture)):
            yield


def has_frames(path: str) -> bool:
    """Whether an image has several. One that cannot be read is reported in its turn, as a still."""
    return folders.suffix(path) in _SUFFIXES and os.path.isfile(path) and is_clip(path)


def is_clip(file: str | IO[bytes]) -> bool:
    """As `has_frames`, by the content alone."""
    try:
        with _open(file) as picture:
            if picture.format == "TIFF":
                return len(list(itertools.islice(_visit(picture), 2))) == 2
            return bool(getattr(picture, "is_animated", False))
    except Exception:  # Pillow's decoders raise many kinds of error on damaged bytes.
        return False


def _frames(picture: Image.Image, path: str, stride: int) -> Iterator[tuple[Frame, Image.Image]]:
    number, time, is_paged = 0, Fraction(0), picture.format == "TIFF"
    try:
        for _ in _visit(picture):
            if picture.width * picture.height > decoding.MAX_PIXELS:
                raise ValueError(f"it is over the limit of {decoding.MAX_PIXELS:,} pixels")
            if not is_paged or number % stride == 0:
                picture.load()
            milliseconds = _PAGE_MS if is_paged else round(picture.info.get("duration") or 0) or _UNTIMED_FRAME_MS
            duration = Fraction(milliseconds, 1000)
            if number % stride == 0:
                yield Frame(number, time, duration * stride), picture
            number, time = number + 1, time + duration
    except MemoryError:
        raise
    except Exception as error:
        raise BadFileError(path, broken_at("image", number, error)) from None


@contextlib.contextmanager
def open_clip(path: str, stride: int) -> Iterator[Clip]:
    """Each picture is valid until the next is asked for."""
    try:
        picture = _open(path)
    except OSError as error:
        raise BadFileError(path, broken_at("image", 0, error)) from None
    with picture:
        # Counting a GIF's frames or a TIFF's pages takes a pass over the file.
        count = None if picture.format in ("GIF", "TIFF") else picked(getattr(picture, "n_frames", 1), stride)
        frames = _frames(picture, path, stride)
        first = next(frames)
        yield Clip(itertools.chain([first], frames), 1 / first[0].duration, count)
