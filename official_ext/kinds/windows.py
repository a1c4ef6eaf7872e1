"""Where the tiles of one image lie, and the interface of what merges their outputs."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from official_ext.kinds.fields import Arrays
from official_ext.kinds.transforms import Tile


def _starts(length: int, side: int, overlap: float) -> tuple[int, ...]:
    """The fewest evenly spread windows that cover `length`, of which neighbours share `overlap` of a side or more."""
    steps = math.ceil((length - side) / max(1, side - math.ceil(overlap * side)))
    return tuple((length - side) * step // max(steps, 1) for step in range(steps + 1))


@dataclasses.dataclass(frozen=True)
class Windows:
    """A grid of windows of one `size` that cover an image and stay inside it. They are numbered row by row."""

    image_size: tuple[int, int]
    size: tuple[int, int]
    tops: tuple[int, ...]
    lefts: tuple[int, ...]

    @classmethod
    def over(cls, image_size: Sequence[int], size: Sequence[int], overlap: float) -> "Windows":
        """Where the image is smaller than `size`, so are the windows."""
        height, width = int(image_size[0]), int(image_size[1])
        own = min(size[0], height), min(size[1], width)
        return cls((height, width), own, _starts(height, own[0], overlap), _starts(width, own[1], overlap))

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    def __getitem__(self, number: int) -> Tile:
        row, column = divmod(number, len(self.lefts))
        return Tile(self.image_size, self.tops[row], self.lefts[column], self.size)

    def starts(self, axis: int) -> np.ndarray:
        """`tops` for axis 0, and `lefts` for axis 1."""
        return np.array((self.tops, self.lefts)[axis])

    def weights(self, number: int) -> np.ndarray:
        """float32 [height, width]: a window's share in each of its pixels, fading towards an edge inside the image.

        Over the windows, each pixel's shares add up to 1.
        """
        row, column = divmod(number, len(self.lefts))
        return np.outer(self._shares[0][row], self._shares[1][column])

    def owns(self, points: np.ndarray, number: int) -> np.ndarray:
        """Whether points [..., 2], as (y, x) in the image's pixels, are nearest to this window's centre.

        Each point belongs to one window.
        """
        places = divmod(number, len(self.lefts))
        rows, columns = (self.nearest(points[..., axis], axis) == places[axis] for axis in (0, 1))
        return np.asarray(rows & columns)

    def nearest(self, positions: np.ndarray, axis: int) -> np.ndarray:
        """The row (axis 0) or column (axis 1) of windows whose centre is nearest to each position."""
        centres = self.starts(axis) + self.size[axis] / 2
        return np.searchsorted((centres[1:] + centres[:-1]) / 2, positions)

    @functools.cached_property
    def _shares(self) -> list[np.ndarray]:
        shares = []
        for axis, (length, side) in enumerate(zip(self.image_size, self.size, strict=True)):
            starts, depth = self.starts(axis)[:, None], np.arange(side) + 0.5
            before, after = np.where(starts > 0, depth, side), np.where(starts + side < length, side - depth, side)
            raw, pixels = np.minimum(before, after) ** 2, starts + np.arange(side)
            shares.append((raw / np.bincount(pixels.ravel(), raw.ravel())[pixels]).astype(np.float32))
        return shares


class TileMerger(abc.ABC):
    """Makes one image's outputs from those of its windows."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    @abc.abstractmethod
    def add(self, number: int, outputs: Arrays) -> None:
        """Takes what the model gave for `windows[number]`, as for an image of its own. All come, and in order."""

    @abc.abstractmethod
    def result(self) -> Arrays:
        """The outputs for the whole image."""
