"""What happened to an image's geometry, so that its labels can follow."""

import abc
import dataclasses
from collections.abc import Sequence

import cv2
import numpy as np

from official_ext.kinds import box_geometry


def resize_mask(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes to (height, width) by nearest neighbour, so that no new label appears."""
    for axis in (0, 1):
        if mask.shape[axis] != size[axis]:
            centres = (2 * np.arange(size[axis]) + 1) * mask.shape[axis] // (2 * size[axis])
            mask = mask.take(centres, axis=axis)
    return mask


def swap_classes(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Turns each class c into `table[c]`. Labels outside the table stay."""
    labels = np.asarray(labels)
    return np.where((labels >= 0) & (labels < len(table)), table.take(labels, mode="clip"), labels).astype(labels.dtype)


class Transform(abc.ABC):
    """A change of geometry. A kind moves its labels with `points`, `boxes`, `pixels` or `matrix`."""

    @property
    @abc.abstractmethod
    def matrix(self) -> np.ndarray:
        """[3, 3], from (x, y, 1) in fractions of the old image to fractions of the new one."""

    @abc.abstractmethod
    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Moves an array [height, width, ...] by nearest neighbour. New pixels get `fill`."""

    def points(self, points: np.ndarray) -> np.ndarray:
        """Moves points [..., 2], as (y, x) in fractions of the image. Those that leave it are outside 0 to 1."""
        matrix = self.matrix
        moved = points[..., ::-1] @ matrix[:, :2].T + matrix[:, 2]
        return (moved[..., 1::-1] / np.maximum(moved[..., 2:], box_geometry.NEAREST_DEPTH)).astype(points.dtype)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """The upright boxes around the moved corners of boxes [n, 4], in fractions of the image. None is clipped."""
        return box_geometry.moved(boxes, self.matrix)

    @property
    def moves(self) -> bool:
        """False if every point keeps its place in fractions of the image, as in a resize."""
        return not np.array_equal(self.matrix, np.eye(3))

    @property
    def mirrors(self) -> bool:
        """Whether left and right change places."""
        return bool(np.linalg.det(self.matrix) < 0)


@dataclasses.dataclass
class Resize(Transform):
    """A stretch of the whole image to `size` (height, width)."""

    size: Sequence[int]

    @property
    def matrix(self) -> np.ndarray:
        return np.eye(3)

    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        return resize_mask(values, self.size)


@dataclasses.dataclass
class Flip(Transform):
    """Mirrors left to right, then top to bottom, then swaps the axes. Together they make every quarter turn."""

    horizontal: bool = False
    vertical: bool = False
    transpose: bool = False

    @property
    def matrix(self) -> np.ndarray:
        x, y = float(self.horizontal), float(self.vertical)
        matrix = np.array([[1 - 2 * x, 0, x], [0, 1 - 2 * y, y], [0, 0, 1]])
        return matrix[[1, 0, 2]] if self.transpose else matrix

    def pixels(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        if self.horizontal:
            # NumPy copies a mirrored photograph three bytes at a time, which is 40 times slower.
            is_rgb = values.dtype == np.uint8 and values.shape[2:] == (3,)
            values = np.asarray(cv2.flip(values, 1)) if is_rgb else values[:, ::-1]
        values = values[::-1] if self.vertical else values
        return values.swapaxes(0, 1) if self.transpose else values


@dataclasses.dataclass
class Crop(Transform):
    """The window of `size` at (`top`, `left`) in an image of `source_size`. It may reach past the far edges."""

    source_size: Sequence[int]
    top: int
    left: int
    size: Sequence[int]

    @property
    def matrix(self) -> np.ndarray:
        (source_height, source_width), (height, width) = self.source_size[:2], self.size
        return np.array(
            [[source_width / width, 0, -self.left / width], [0, source_height / height, -self.top / height], [0, 0, 1]]
        )

    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        inside = values[self.top : self.top + self.size[0], self.left : self.left + self.size[1]]
        window = np.full((*self.size, *values.shape[2:]), fill, values.dtype)
        window[: inside.shape[0], : inside.shape[1]] = inside
        return window


@dataclasses.dataclass
class Tile(Crop):
    """A window that lies wholly inside a photograph, one of those that it is trained on or predicted in."""

    def pixels(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        return values[self.top : self.top + self.size[0], self.left : self.left + self.size[1]].copy()


@dataclasses.dataclass
class Affine(Transform):
    """A stretch to `size` (height, width), then `view`: a [2, 3] map of (x, y) in pixels, their centres whole."""

    view: np.ndarray
    size: Sequence[int]

    def from_pixels(self, source_size: Sequence[int]) -> np.ndarray:
        """The whole map for an array of `source_size`, as OpenCV takes it."""
        x, y = self.size[1] / source_size[1], self.size[0] / source_size[0]
        return self.view @ np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])

    @property
    def matrix(self) -> np.ndarray:
        linear, sides = self.view[:, :2], np.array([self.size[1], self.size[0]])
        matrix = np.eye(3)
        matrix[:2, :2] = linear * sides / sides[:, None]
        matrix[:2, 2] = (self.view[:, 2] + (1 - linear.sum(axis=1)) / 2) / sides
        return matrix

    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        # OpenCV does not warp int32; float32 holds every 16-bit label exactly.
        source = values if values.dtype == np.int16 else values.astype(np.float32)
        matrix, (height, width) = self.from_pixels(values.shape), self.size[:2]
        warped = cv2.warpAffine(source, matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=[fill] * 4)
        return warped.astype(values.dtype, copy=False).reshape(height, width, *values.shape[2:])


@dataclasses.dataclass
class Projective(Transform):
    """Any placing of an image in another of `size` (height, width), as in a mosaic or a letterbox.

    `to_pixels` [3, 3] maps (x, y, 1) in fractions of the old image to the new one's pixels, their centres at a half.
    """

    to_pixels: np.ndarray
    size: Sequence[int]

    @classmethod
    def into(cls, size: Sequence[int], top: float, left: float, height: float, width: float) -> "Projective":
        """The old image fills that rectangle of the new one."""
        return cls(np.array([[width, 0, left], [0, height, top], [0, 0, 1]], np.float64), size)

    @property
    def matrix(self) -> np.ndarray:
        return self.to_pixels / [[self.size[1]], [self.size[0]], [1]]

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        return box_geometry.moved(boxes, self.to_pixels) / (*self.size[:2], *self.size[:2])

    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        (height, width), (rows, columns) = self.size[:2], values.shape[:2]
        centres = np.indices((height, width))[::-1] + 0.5
        x, y, depth = np.tensordot(np.linalg.inv(self.to_pixels), [*centres, np.ones((height, width))], 1)
        row, column = np.floor(y / depth * rows), np.floor(x / depth * columns)
        inside = (depth > 0) & (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        moved = np.full((height, width, *values.shape[2:]), fill, values.dtype)
        moved[inside] = values[row[inside].astype(int), column[inside].astype(int)]
        return moved
