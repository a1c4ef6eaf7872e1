"""The objects that labelling tools draw, as every format's reader gives them, and the encodings of their pixels."""

import base64
import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_masks

from official_ext.data.images import decoding
from official_ext.data.source import BadFileError, note
from official_ext.kinds.instance_masks import Bitmap as Bitmap

Corners = tuple[float, float, float, float]
Point = tuple[float, float]

MAX_POINTS = 100_000
# In sides of the image. The rasteriser takes memory in proportion to an outline's length.
_FURTHEST = 10
MAX_OUTLINE_PIXELS = 5_000_000
# A multiple of 4, so that an upright ellipse touches its box.
_ELLIPSE_POINTS = 360
_LONGEST_COUNT_BITS = 35
# The one class of data whose objects were given none.
UNNAMED_CLASS = "object"
# The form of an object that has keypoints and no box.
SKELETONS = "skeletons"
NO_REGION = "shapes with no area ({}), left out"


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    """One object, with all that its file says of it. The task takes from it the fields that it needs.

    Attributes:
        name: Its class.
        corners: Left, top, right and bottom of the upright box around it.
        polygons: Outlines of [points, 2] x and y. It covers the union of these and of `bitmaps`.
        rotation: In degrees, clockwise. A rotated box has its four corners as its one polygon.
        keypoints: [points, 3] x, y and COCO's visibility: 0 for not marked, 1 for hidden and 2 for visible.
        form: What was drawn, in the plural, for `check` to count. It is empty for an upright rectangle.
        group: Shapes of one class and one group are parts of one object.
        keypoint_names: One for each of `keypoints`. Without them, those are in the task's order.
    """

    name: str
    corners: Corners
    is_crowd: bool = False
    area: float | None = None
    polygons: tuple[np.ndarray, ...] = dataclasses.field(default=(), compare=False)
    bitmaps: tuple[Bitmap, ...] = dataclasses.field(default=(), compare=False)
    rotation: float = 0
    keypoints: np.ndarray | None = dataclasses.field(default=None, compare=False)
    form: str = ""
    group: str = ""
    keypoint_names: Sequence[str] = ()

    @property
    def has_region(self) -> bool:
        return bool(self.polygons or self.bitmaps)


@dataclasses.dataclass(frozen=True, slots=True)
class GroundTruth:
    """The objects of one image.

    Attributes:
        file: Where they were written, for messages.
        in_fractions: Whether coordinates are fractions of the image, not pixels.
        size: The width and height that the file says the image has.
        may_be_resized: Whether the labels scale with the image, so that only the proportions of `size` must hold.
        image: The encoded image, where the label file holds it.
    """

    file: str
    boxes: Sequence[Box] = ()
    in_fractions: bool = False
    size: tuple[float, float] | None = None
    may_be_resized: bool = False
    image: bytes = b""


def points_of(values: ArrayLike) -> np.ndarray:
    """[points, 2] from pairs or from x, y, x, y, ... Raises ValueError or TypeError for anything else."""
    points = np.asarray(values, np.float64)
    if points.ndim not in (1, 2) or points.shape[1:] not in ((), (2,)) or points.size % 2:
        raise ValueError("its points are not pairs of x and y")
    if not np.isfinite(points).all():
        raise ValueError("a point is not a finite number")
    if points.size > 2 * MAX_POINTS:
        raise ValueError(f"it has more than the limit of {MAX_POINTS:,} points")
    return points.reshape(-1, 2)


def bounds(points: np.ndarray) -> Corners:
    left, top, right, bottom = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()] if len(points) else [0] * 4
    return left, top, right, bottom


def _rotated(points: np.ndarray, degrees: float, pivot: Point) -> np.ndarray:
    """Clockwise on the screen, where y points down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


def polygons(name: str, rings: Iterable[ArrayLike], form: str = "polygons") -> Box:
    region = tuple(map(points_of, rings))
    return Box(name, bounds(np.concatenate([np.empty((0, 2)), *region])), polygons=region, form=form)


def rectangle(name: str, corners: Corners, degrees: float = 0, pivot: Point | None = None) -> Box:
    """`corners` are those before it is rotated clockwise about `pivot`, which is by default its centre."""
    left, top, right, bottom = corners
    ring = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)
    # A negative size is kept, to be refused with those of every other format.
    if not degrees % 360 or right < left or bottom < top:
        return Box(name, corners, polygons=(ring,))
    return rotated_box(name, _rotated(ring, degrees, pivot or ((left + right) / 2, (top + bottom) / 2)))


def rotated_box(name: str, ring: np.ndarray) -> Box:
    """From its four corners, of which the first two were the top edge's."""
    across, down = ring[1] - ring[0]
    return dataclasses.replace(polygons(name, [ring], "rotated boxes"), rotation=math.degrees(math.atan2(down, across)))


def ellipse(name: str, centre: Point, radii: Point, degrees: float = 0) -> Box:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre
    return dataclasses.replace(polygons(name, [_rotated(ring, degrees, centre)], "ellipses"), rotation=degrees)


def bitmap(name: str, pixels: np.ndarray, left: int = 0, top: int = 0) -> Box:
    """Only the part within its box is kept, since an image may have hundreds of masks of its own size."""
    rows, columns = np.flatnonzero(pixels.any(axis=1)).tolist(), np.flatnonzero(pixels.any(axis=0)).tolist()
    x0, y0, x1, y1 = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if rows else (0, 0, 0, 0)
    region = Bitmap(pixels[y0:y1, x0:x1].astype(bool), left + x0, top + y0)
    return Box(name, (left + x0, top + y0, left + x1, top + y1), bitmaps=(region,), form="masks")


def fill(rings: Iterable[np.ndarray], height: int, width: int) -> Bitmap:
    """The pixels that pycocotools gives polygons in an image of that size."""
    if not (outlines := [ring.ravel().tolist() for ring in rings if len(ring) > 2]):
        return Bitmap(np.zeros((0, 0), bool))
    runs = coco_masks.merge(coco_masks.frPyObjects(outlines, height, width))
    return coco_bitmap("", runs["counts"].decode(), height, width).bitmaps[0]


def pixel_rings(box: Box, truth: GroundTruth, height: int, width: int) -> list[np.ndarray]:
    """The polygons of one of the objects of `truth`, in an image of that size."""
    rings = [ring * (width, height) for ring in box.polygons] if truth.in_fractions else list(box.polygons)
    length = sum(np.abs(ring - np.roll(ring, 1, axis=0)).sum() for ring in rings)
    if length > MAX_OUTLINE_PIXELS or any((np.abs(ring) > _FURTHEST * max(width, height)).any() for ring in rings):
        raise BadFileError(
            truth.file,
            f"a shape of '{box.name}' reaches far outside its image, or its outline is longer than the limit of"
            f" {MAX_OUTLINE_PIXELS:,} pixels. Correct it.",
        )
    return rings


def filled(box: Box, truth: GroundTruth, height: int, width: int) -> Box:
    """The object, with its polygons as a further bitmap."""
    rings = pixel_rings(box, truth, height, width)
    return dataclasses.replace(box, bitmaps=(*box.bitmaps, fill(rings, height, width))) if rings else box


def skeleton(name: str, keypoints: np.ndarray, names: Sequence[str] = ()) -> Box | None:
    """An object that is only its keypoints. None if none of them is marked."""
    marked = points_of(keypoints[keypoints[:, 2] > 0, :2])
    return Box(name, bounds(marked), keypoints=keypoints, keypoint_names=names, form=SKELETONS) if len(marked) else None


def note_no_region(kind: str) -> None:
    note(NO_REGION.format(kind))


# The encodings of an object's pixels. Each decoder raises ValueError for a bad one.


def check_mask_size(height: int, width: int) -> None:
    if min(height, width) < 0 or height * width > decoding.MAX_PIXELS:
        raise ValueError(f"its mask is {width} x {height}, outside the limit of {decoding.MAX_PIXELS:,} pixels")


def _check_runs(counts: Sequence[int], height: int, width: int) -> None:
    check_mask_size(height, width)
    if sum(counts) != height * width or min(counts, default=0) < 0 or any(count % 1 for count in counts):
        raise ValueError(f"its run lengths add up to {sum(counts)} pixels, but its mask has {height * width}")


def decode_runs(counts: Sequence[int], height: int, width: int) -> np.ndarray:
    """Runs that take turns, starting with one outside the object, row by row. CVAT writes these."""
    _check_runs(counts, height, width)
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


def decode_coco_runs(counts: str | Sequence[int], height: int, width: int) -> np.ndarray:
    """COCO's runs, column by column. pycocotools' own decoder does not check that they fill the mask."""
    return decode_runs(_unpack_coco(counts) if isinstance(counts, str) else counts, width, height).T


def coco_bitmap(name: str, counts: str | Sequence[int], height: int, width: int) -> Box:
    """Only the columns that hold the object are decoded, since a large image may have a thousand."""
    runs, before, after = _unpack_coco(counts) if isinstance(counts, str) else list(counts), 0, 0
    _check_runs(runs, width, height)
    if len(runs) > 1 and height:
        before, after = int(runs[0] // height), int(runs[-1] // height) * (len(runs) % 2)
        runs[0], runs[-1] = runs[0] - before * height, runs[-1] - after * height
    return bitmap(name, decode_coco_runs(runs, height, width - before - after), before)


def decode_png(text: str) -> np.ndarray:
    """A picture in base64, perhaps as a data URL. Its alpha is the mask, or else its brightness."""
    picture = decoding.open_picture(base64.b64decode(text.rpartition(",")[2]), "its mask")
    rgba = np.asarray(picture.convert("RGBA"))
    return solid(rgba[..., 3] if rgba[..., 3].min() < 255 else rgba[..., :3].max(axis=2))


def solid(levels: np.ndarray) -> np.ndarray:
    """A stroke's soft edge is cut at half of its strength."""
    return levels > levels.max(initial=0) // 2


def encode_runs(pixels: np.ndarray) -> np.ndarray:
    """Row by row, in turns, starting with a run outside the region."""
    changes = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
    return np.diff(changes, prepend=0, append=pixels.size)
