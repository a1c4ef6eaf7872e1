"""The data set's copy of an image: one that every tool shows as the model saw it."""

import io
import os
from typing import NamedTuple

import numpy as np
from PIL import Image

from official_ext.data import folders, images

_PLAIN = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
_PLAIN_MODES = ("RGB", "L", "P", "1")
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".avif")
_PNG_DEPTH_BYTE = 24


class Encoded(NamedTuple):
    suffix: str
    content: bytes


def encoded(pixels: np.ndarray, is_lossy: bool = False) -> Encoded:
    options = (
        {"format": "JPEG", "quality": 95, "subsampling": 0} if is_lossy else {"format": "PNG", "compress_level": 3}
    )
    Image.fromarray(pixels).save(content := io.BytesIO(), **options)  # type: ignore[arg-type]
    return Encoded(".jpg" if is_lossy else ".png", content.getvalue())


def _plain_suffixes(data: bytes) -> tuple[str, ...]:
    """Those of its format, if it is upright and opaque, with 8 bits. Tools differ on any other image."""
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as picture:
            is_deep = picture.format == "PNG" and data[_PNG_DEPTH_BYTE] > 8
            is_plain = picture.mode in _PLAIN_MODES and not (is_deep or picture.has_transparency_data)
            return _PLAIN[str(picture.format)] if is_plain and images.orientation_of(picture) == 1 else ()
    except OSError:
        return ()


def copy_of(path: str, pixels: np.ndarray) -> Encoded:
    """The file's own bytes where that is safe, or else the `pixels` that it was read as."""
    data, suffix = images.read_bytes(path), folders.suffix(path)
    if usual := _plain_suffixes(data):
        return Encoded(os.path.splitext(path)[1] if suffix in usual else usual[0], data)
    return encoded(pixels, suffix in _LOSSY_SUFFIXES)
