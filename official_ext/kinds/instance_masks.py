"""A field of one mask for each object.

A mask is held as a small compressed bitmap and a matrix that places it in the image. So it takes room in proportion to
its outline, a transform only changes the matrix, and at the image's own size it is exactly what was labelled.
"""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from official_ext.kinds import box_geometry
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.instances import BOXES, FieldKind, Instances, register_field
from official_ext.kinds.transforms import Resize, Transform

# A model gives a mask over its box and this share of a side beyond, so that a box that is too small does not cut it.
MARGIN = 0.125

# A value is this header, then the bitmap's deflated levels: 0 outside the object and 255 inside.
# `matrix` maps (x, y, 1) in the bitmap's pixels to fractions of the image. `part` is the box of those that count.
_HEADER = np.dtype([("matrix", "<f8", (3, 3)), ("part", "<i4", (4,)), ("width", "<i4")])
_NOT_LABELLED = np.array((np.eye(3), 0, 0), _HEADER).tobytes()
_HALF = 127
_ROUNDING = 1e-6
_MOST_MERGED_SIDE = 1024
# The mean difference of levels that rounding in an export may cause.
_EXPORT_LEVELS = 4
_OPACITY = 100


class Bitmap(NamedTuple):
    """Boolean pixels, whose first is at `left`, `top` of the image."""

    pixels: np.ndarray
    left: int = 0
    top: int = 0


def _placing(height: float, width: float, top: float = 0, left: float = 0) -> np.ndarray:
    return np.array([[width, 0, left], [0, height, top], [0, 0, 1]], np.float64)


def _to_window(window: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """From fractions of the image to the pixels of an array of `shape` that covers the box `window`."""
    scale = np.asarray(shape[:2]) / (window[2:] - window[:2])
    return _placing(*scale, *(-window[:2] * scale))


def _objects(values: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(values, object)


def _headers(values: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(value[: _HEADER.itemsize] for value in values), _HEADER)


def _with_headers(values: np.ndarray, headers: np.ndarray) -> np.ndarray:
    data, size = headers.tobytes(), _HEADER.itemsize
    return _objects(data[row * size : (row + 1) * size] + value[size:] for row, value in enumerate(values))


def _pack(levels: np.ndarray, matrix: np.ndarray) -> bytes:
    levels = np.ascontiguousarray(levels if levels.size else [[0]], np.uint8)
    header = np.array((matrix, (0, 0, *levels.shape), levels.shape[1]), _HEADER)
    return header.tobytes() + zlib.compress(levels.data, 1)


def _unpack(value: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The levels that count, and the matrix that places them."""
    matrix, part, width = _headers([value])[0]
    top, left, bottom, right = part.tolist()
    if bottom <= top or right <= left:
        return np.zeros((1, 1), np.uint8), matrix
    levels = np.frombuffer(zlib.decompress(value[_HEADER.itemsize :]), np.uint8).reshape(-1, width)
    return levels[top:bottom, left:right], matrix @ _placing(1, 1, top, left)


def _bounds(headers: np.ndarray) -> np.ndarray:
    """[n, 4]: the upright box around each bitmap, in fractions of the image."""
    corners = np.ones((len(headers), 3, 4))
    corners[:, :2] = headers["part"][:, [[1, 3, 1, 3], [0, 0, 2, 2]]]
    moved = headers["matrix"] @ corners
    places = moved[:, 1::-1] / np.maximum(moved[:, 2:], box_geometry.NEAREST_DEPTH)
    return np.concatenate([places.min(axis=2), places.max(axis=2)], axis=1)


def _resampled(levels: np.ndarray, matrix: np.ndarray, shape: Sequence[int], how: int = cv2.INTER_LINEAR) -> np.ndarray:
    """`matrix` maps their pixels to those of the result, with centres at a half. OpenCV's are whole."""
    matrix = _placing(1, 1, -0.5, -0.5) @ matrix @ _placing(1, 1, 0.5, 0.5)
    return cv2.warpPerspective(levels, matrix, (int(shape[1]), int(shape[0])), flags=how)


def _patch(value: bytes, size: Sequence[int]) -> Bitmap:
    edges = _bounds(_headers([value]))[0].clip(0, 1) * [*size[:2], *size[:2]]
    top, left = np.floor(edges[:2] + _ROUNDING).astype(int).tolist()
    shape = np.ceil(edges[2:] - _ROUNDING).astype(int) - (top, left)
    if shape.min() <= 0:
        return Bitmap(np.zeros((0, 0), bool))
    levels, matrix = _unpack(value)
    return Bitmap(_resampled(levels, _placing(size[0], size[1], -top, -left) @ matrix, shape) > _HALF, left, top)


@functools.lru_cache(maxsize=4096)  # An image's masks are compared in several batches, and for several scores.
def _run_lengths(value: bytes, height: int, width: int) -> dict[str, Any]:
    """COCO's, column by column over the whole image, from the patch alone."""
    from pycocotools import mask as coco

    pixels, left, top = _patch(value, (height, width))
    changes = np.flatnonzero(np.diff(pixels.T, axis=1, prepend=False, append=False))
    columns, rows = np.divmod(changes, len(pixels) + 1)
    # A run that ends at the foot of one column may go on at the head of the next.
    places, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
    runs = np.diff(places[(counts == 1) & (places < height * width)], prepend=0, append=height * width)
    return dict(coco.frPyObjects({"counts": runs.tolist(), "size": [height, width]}, height, width))


def _joined(patches: Sequence[Any], size: Sequence[float]) -> bytes:
    """The union of patches within an image of `size`."""
    patches = [each for each in patches if each.pixels.size] or [Bitmap(np.zeros((1, 1), bool))]
    starts = np.array([(each.top, each.left) for each in patches])
    ends, first = starts + [each.pixels.shape for each in patches], starts.min(axis=0)
    whole = np.zeros(ends.max(axis=0) - first, np.uint8)
    for each, start, end in zip(patches, starts - first, ends - first, strict=True):
        whole[start[0] : end[0], start[1] : end[1]][each.pixels] = 255
    return _pack(whole, _placing(1 / size[0], 1 / size[1], *(first / size[:2])))


def _shrunk(value: bytes, size: Sequence[int]) -> bytes:
    """With no more pixels than it covers in an image of `size`, so that training need not inflate a large one."""
    levels, matrix = _unpack(value)
    width, height = np.ceil(np.linalg.norm(matrix[:2, :2].T * size[1::-1], axis=1) * levels.shape[::-1]).astype(int)
    if height * width * 2 > levels.size:
        return value
    smaller = cv2.resize(levels, (int(width), int(height)), interpolation=cv2.INTER_AREA)
    return _pack(smaller, matrix @ _placing(*np.divide(levels.shape, smaller.shape)))


def windows_of(boxes: np.ndarray) -> np.ndarray:
    """The boxes with their margin. None has a side of 0."""
    boxes = boxes.astype(np.float64)
    margins = np.maximum(MARGIN * (boxes[:, 2:] - boxes[:, :2]), _ROUNDING)
    return np.concatenate([boxes[:, :2] - margins, boxes[:, 2:] + margins], axis=1)


@register_field("instance_masks")
@dataclasses.dataclass(frozen=True)
class InstanceMasks(FieldKind):
    """Each object's pixels. A value is opaque bytes: `encode` makes them, and `pixels` and `patch` read one.

    A model gives [rows, side, side] probabilities over `windows_of` its boxes, from which `from_output` makes values.
    """

    has_similarity = reads_shapes = reads_pixels = tells_apart = True
    uses = ("outline",)

    name: str = "masks"

    @property
    def score_name(self) -> str:
        return self.name.removesuffix("s")

    def encode(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        """The values for boolean arrays of the image's size."""

        def packed(mask: np.ndarray) -> bytes:
            left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask, bool).view(np.uint8))
            return _joined([Bitmap(mask[top : top + height, left : left + width] != 0, left, top)], mask.shape)

        return _objects(map(packed, masks))

    def patch(self, value: bytes, size: Sequence[int]) -> Bitmap:
        """One object's pixels in an image of `size`, and few others."""
        return _patch(value, size)

    def pixels(self, value: bytes, size: Sequence[int]) -> np.ndarray:
        """One object's mask as bool [height, width]."""
        (pixels, left, top), whole = _patch(value, size), np.zeros(size[:2], bool)
        whole[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return whole

    def sample(self, value: bytes, windows: np.ndarray, side: int) -> np.ndarray:
        """[windows, side, side] from 0 to 1: one object's mask at the cells' centres of each of those boxes."""
        (levels, matrix), shape = _unpack(value), (side, side)
        return np.stack([_resampled(levels, _to_window(each, shape) @ matrix, shape) for each in windows]) / 255

    def read(self, shapes: Sequence[Any], size: Sequence[float]) -> np.ndarray:
        return _objects(_joined(shape.bitmaps, size) if shape.bitmaps else _NOT_LABELLED for shape in shapes)

    def from_output(self, values: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        if values.dtype == object:  # Merged from tiles.
            return values
        windows, shape = windows_of(boxes), np.array(values.shape[1:])
        starts, cells = windows[:, :2], (windows[:, 2:] - windows[:, :2]) / shape
        levels = np.rint(np.nan_to_num(values).clip(0, 1) * 255)
        packed = _objects(
            _pack(own, _placing(*cell, *start)) for own, cell, start in zip(levels, cells, starts, strict=True)
        )
        # Of the cells beyond the image, which the model never saw, only those that interpolation needs.
        headers = _headers(packed)
        parts = np.hstack([np.floor(-starts / cells - 0.5), np.ceil((1 - starts) / cells + 0.5)])
        headers["part"] = parts.clip(0, np.tile(shape, 2))
        return _with_headers(packed, headers)

    def check(self, values: np.ndarray) -> str | None:
        if len(values) and not (values.ndim == 1 and values.dtype == object and isinstance(values[0], bytes)):
            return f"'{self.name}' is {values.dtype} {list(values.shape)}. Make it with InstanceMasks().encode(masks)."
        return None

    def is_labelled(self, values: np.ndarray) -> np.ndarray:
        return np.array([len(value) > _HEADER.itemsize for value in values], bool)

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        if isinstance(transform, Resize):
            return _objects(_shrunk(value, transform.size) for value in values)
        headers = _headers(values)
        headers["matrix"] = transform.matrix @ headers["matrix"]
        return _with_headers(values, headers)

    def clip(self, values: np.ndarray) -> np.ndarray:
        headers, values = _headers(values), values.copy()
        leaves = (np.abs(_bounds(headers) - 0.5) > 0.5 + _ROUNDING).any(axis=1) & (headers["width"] > 0)
        is_upright = np.count_nonzero(headers["matrix"][:, :, :2], axis=(1, 2)) == 2
        for row in np.flatnonzero(leaves & is_upright):
            image = box_geometry.moved(np.array([[0, 0, 1, 1]]), np.linalg.inv(headers["matrix"][row]))[0]
            part = headers["part"][row]
            part[:] = np.rint(image).clip(np.tile(part[:2], 2), np.tile(part[2:], 2))
        values = _with_headers(values, headers)
        for row in np.flatnonzero(leaves & ~is_upright):
            levels, matrix = _unpack(values[row])
            in_view = _resampled(np.ones((1, 1), np.uint8), np.linalg.inv(matrix), levels.shape, cv2.INTER_NEAREST)
            values[row] = _pack(levels * in_view, matrix)
        return values

    def similarity(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        """pycocotools' IoU, at the image's size. An object with no mask is matched by its box."""
        from pycocotools import mask as coco

        own, true = found[self.name], truth[self.name]
        meet = box_geometry.iou(_bounds(_headers(own)), _bounds(_headers(true))) > 0
        rows, columns, ious = meet.any(axis=1), meet.any(axis=0), np.zeros(meet.shape)
        if rows.any():
            some, others = ([_run_lengths(value, *size[:2]) for value in each] for each in (own[rows], true[columns]))
            ious[np.ix_(rows, columns)] = coco.iou(some, others, truth.is_crowd[columns].astype(np.uint8))
        return np.where(self.is_labelled(true), ious, BOXES.similarity(found, truth, size))

    def agrees(self, expected: np.ndarray, found: np.ndarray, size: Sequence[int]) -> np.ndarray:
        windows = _bounds(_headers(expected))[:, None]
        differences = [
            np.abs(self.sample(one, window, 32) - self.sample(other, window, 32)).mean() * 255
            for one, other, window in zip(expected, found, windows, strict=True)
        ]
        return np.array(differences) <= _EXPORT_LEVELS

    def merge(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A weighted mean in which each view fades towards its edge, so that an object's parts join with no seam."""
        if np.count_nonzero(weights > 0) < 2:
            return np.array(values[np.argmax(weights)], object)
        values, weights = values[weights > 0], weights[weights > 0]
        views, bounds = list(map(_unpack, values)), _bounds(_headers(values))
        window = np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])
        cell = ((bounds[:, 2:] - bounds[:, :2]) / [levels.shape for levels, _ in views]).min(axis=0)
        shape = np.ceil((window[2:] - window[:2]) / cell).clip(1, _MOST_MERGED_SIDE).astype(int)
        placing, sums = _to_window(window, shape), np.zeros((*shape, 2), np.float32)
        for (levels, matrix), weight in zip(views, weights / weights.max(), strict=True):
            say = weight * np.outer(*(np.hanning(side + 2)[1:-1] for side in levels.shape))
            sums += _resampled(np.dstack([levels * say, say]).astype(np.float32), placing @ matrix, shape)
        mean = sums[..., 0] / np.maximum(sums[..., 1], np.finfo(np.float32).tiny)
        return np.array(_pack(np.rint(mean).clip(0, 255), np.linalg.inv(placing)), object)

    def draw(self, canvas: Canvas, objects: Instances) -> None:
        """Tinted, with a solid outline that tells touching objects apart."""
        for value, label in zip(objects[self.name][::-1], objects["classes"][::-1], strict=True):
            pixels, left, top = _patch(value, canvas.image.size[::-1])
            if pixels.any():
                inner = cv2.erode(np.pad(pixels, 1).view(np.uint8), np.ones((3, 3), np.uint8))[1:-1, 1:-1]
                opacity = np.where(inner, _OPACITY, 255 * pixels).astype(np.uint8)
                canvas.image.paste(canvas.color(int(label)), (left, top), Image.fromarray(opacity))

    def to_json(self, value: Any, size: Sequence[int]) -> dict[str, Any]:
        """COCO's compressed run lengths, and the number of pixels."""
        from pycocotools import mask as coco

        runs = _run_lengths(value, int(size[0]), int(size[1]))
        segmentation = {"size": list(runs["size"]), "counts": runs["counts"].decode()}
        return {"segmentation": segmentation, "area": int(coco.area(runs))}
