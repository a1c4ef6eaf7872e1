"""The encodings in which labelling tools store an object's pixels. Each function raises ValueError for a bad one."""

import base64
from collections.abc import Sequence

import numpy as np

from official_ext.data import images

_LONGEST_COUNT_BITS = 35


def _check_size(height: int, width: int) -> None:
    if min(height, width) < 0 or height * width > images.MAX_PIXELS:
        raise ValueError(f"its mask is {width} x {height}, outside the limit of {images.MAX_PIXELS:,} pixels")


def by_rows(counts: Sequence[int], height: int, width: int) -> np.ndarray:
    """Runs that take turns, starting with one outside the object, row by row. CVAT writes these."""
    _check_size(height, width)
    if sum(counts) != height * width or min(counts, default=0) < 0 or any(count % 1 for count in counts):
        raise ValueError(f"its run lengths add up to {sum(counts)} pixels, but its mask has {height * width}")
    return np.repeat(np.arange(len(counts)) % 2 == 1, np.array(counts, np.int64)).reshape(height, width)


def _unpack_coco(text: str) -> list[int]:
    """Each character has five bits of a signed number. From the fourth on, a number adds to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > _LONGEST_COUNT_BITS:
            raise ValueError("its 'counts' are not COCO's run-length text")
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def coco(counts: str | Sequence[int], height: int, width: int) -> np.ndarray:
    """COCO's runs, column by column. pycocotools' own decoder does not check that they fill the mask."""
    return by_rows(_unpack_coco(counts) if isinstance(counts, str) else counts, width, height).T


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def take(self, count: int) -> int:
        start, end = self._position, self._position + count
        if end > 8 * len(self._data):
            raise ValueError("its brush mask is cut short")
        self._position = end
        return int.from_bytes(self._data[start // 8 : (end + 7) // 8], "big") >> (-end % 8) & ((1 << count) - 1)


def label_studio(packed: Sequence[int], height: int, width: int) -> np.ndarray:
    """A brush mask: the RGBA bytes of a canvas, in blocks that either repeat one value or list several."""
    _check_size(height, width)
    bits = _Bits(bytes(list(packed)))
    total, value_bits = bits.take(32), bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise ValueError(f"its brush mask has {total // 4} pixels, but its image is {width} x {height}")
    alpha, done = np.zeros(height * width, np.uint8), 0
    while done < total:
        repeats = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        for run in [length] if repeats else [1] * length:
            # The pixels whose fourth byte lies in the run.
            alpha[done // 4 : (done + run) // 4] = min(bits.take(value_bits), 255)
            done += run
    return _solid(alpha.reshape(height, width))


def png(text: str) -> np.ndarray:
    """A picture in base64, perhaps as a data URL. Its alpha is the mask, or else its brightness."""
    picture = images.open_picture(base64.b64decode(text.rpartition(",")[2]), "its mask")
    rgba = np.asarray(picture.convert("RGBA"))
    return _solid(rgba[..., 3] if rgba[..., 3].min() < 255 else rgba[..., :3].max(axis=2))


def _solid(levels: np.ndarray) -> np.ndarray:
    """A stroke's soft edge is cut at half of its strength."""
    return levels > levels.max(initial=0) // 2
