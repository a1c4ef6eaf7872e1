"""A field of one box at any angle for each object, held as its four corners."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from official_ext.kinds import box_geometry
from official_ext.kinds.fields import Field
from official_ext.kinds.instances import FieldKind, Instances, register_field
from official_ext.kinds.transforms import Transform

# The `form` of a shape that a format gives as a box's four corners. They need not be an exact rectangle's.
FOUR_CORNERS = "four-cornered polygons"
# A rectangle's corners, clockwise from the top left, in half of its width and height: x + iy.
UNIT_CORNERS = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
_EXPORT_PIXELS = 1.0
_LEAST_AREA = 1e-12


def _axes(corners: np.ndarray) -> np.ndarray:
    """[n, 2, 2]: from the centre to the middle of the second side, and to that of the third."""
    return np.stack([UNIT_CORNERS.real, UNIT_CORNERS.imag]) @ corners / 4


def areas(corners: np.ndarray) -> np.ndarray:
    return np.asarray(4 * np.abs(np.linalg.det(_axes(corners))))


def bounds(corners: np.ndarray) -> np.ndarray:
    """The upright boxes around corners [n, 4, 2]."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def rectangles(corners: np.ndarray) -> np.ndarray:
    """[n, 5] from corners in pixels: the centre's y and x, the width, the height, and the clockwise angle.

    The angle is in radians, within an eighth of a turn of 0. Corners that are not square get a rectangle near them.
    """
    first, second = (_axes(corners) @ [1j, 1]).T
    # To the fourth power, both sides of a rectangle point the same way, and the longer one has the say.
    angle = np.angle(first**4 + second**4) / 4
    turned = np.stack([first, second]) * np.exp(-1j * angle)
    is_first_across = np.abs(turned[0].real * turned[1].imag) >= np.abs(turned[0].imag * turned[1].real)
    across, down = np.where(is_first_across, turned, turned[::-1])
    return np.column_stack([corners.mean(axis=1), 2 * np.abs(across.real), 2 * np.abs(down.imag), angle])


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """The inverse of `rectangles`: [n, 4, 2] as (y, x), clockwise."""
    y, x, width, height, angle = np.asarray(boxes, np.float64).T[..., None]
    points = x + 1j * y + (width * UNIT_CORNERS.real + 1j * height * UNIT_CORNERS.imag) / 2 * np.exp(1j * angle)
    return np.stack([points.imag, points.real], axis=-1)


def smallest_rectangle(points: np.ndarray) -> np.ndarray:
    """As a row of `rectangles`, around points [n, 2] of (y, x) in pixels."""
    middle = points.mean(axis=0)  # OpenCV works in float32.
    (x, y), (width, height), degrees = cv2.minAreaRect((points - middle)[:, ::-1].astype(np.float32))
    return np.asarray(rectangles(corners_of(np.array([[y, x, width, height, np.radians(degrees)]])) + middle)[0])


def _is_convex(corners: np.ndarray) -> np.ndarray:
    sides = np.roll(corners, -1, axis=-2) - corners
    turns = np.linalg.det(np.stack([sides, np.roll(sides, -1, axis=-2)], axis=-2))
    slack = 1e-4 * np.abs(turns).max(axis=-1, keepdims=True) + 1e-7
    return np.asarray((turns >= -slack).all(axis=-1) | (turns <= slack).all(axis=-1))


def _polygons(corners: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
    """Shapely's, cut to the upright boxes `within`."""
    import shapely  # It is slow to import, and most tasks have no need of it.

    # The hull is valid also where a box has no area.
    polygons = shapely.convex_hull(shapely.linestrings(np.nan_to_num(corners.astype(np.float64))))
    return np.asarray(polygons if within is None else shapely.intersection(polygons, shapely.box(*within.T)))


def _shape_corners(shape: Any) -> np.ndarray:
    """[4, 2] as (y, x), in the pixels of a `readers.Box`."""
    is_box = shape.form in ("", "rotated boxes", FOUR_CORNERS) and [len(ring) for ring in shape.polygons] == [4]
    if is_box and _is_convex(shape.polygons[0]):
        return np.asarray(shape.polygons[0][:, ::-1])
    rings = list(shape.polygons)
    for part in shape.bitmaps:
        if (pixels := cv2.findNonZero(part.pixels.astype(np.uint8))) is not None:
            centres = cv2.convexHull(pixels).reshape(-1, 2) + np.array([part.left + 0.5, part.top + 0.5])
            rings += [centres + np.array([each.real, each.imag]) / 2 for each in UNIT_CORNERS]
    if not sum(map(len, rings)):
        left, top, right, bottom = shape.corners
        return np.array([[top, left], [top, right], [bottom, right], [bottom, left]])
    return np.asarray(corners_of(smallest_rectangle(np.concatenate(rings)[:, ::-1])[None])[0])


@register_field("oriented_boxes")
@dataclasses.dataclass(frozen=True)
class OrientedBoxes(FieldKind):
    """[n, 4, 2]: the corners in order round the box, as (y, x) in fractions of the image. Some may lie outside it."""

    has_similarity = reads_shapes = tells_apart = True
    uses = ("angle", "outline")

    name: str = "oriented"

    @property
    def array(self) -> Field:
        return Field("float", ("n", 4, 2))

    def read(self, shapes: Sequence[Any], size: Sequence[float]) -> np.ndarray:
        """A box's corners are taken as written. Any other outline gives its smallest rectangle."""
        return self.clip((np.reshape(list(map(_shape_corners, shapes)), (-1, 4, 2)) / size).astype(np.float32))

    def check(self, values: np.ndarray) -> str | None:
        if not (np.abs(values.mean(axis=1) - 0.5) <= 1.5).all():
            return f"'{self.name}' has a box far outside the image. Give y and x, in fractions of it from 0 to 1."
        if not _is_convex(values).all():
            return f"'{self.name}' has a box whose sides cross or bend inwards. Give its corners in order round it."
        return None

    def is_labelled(self, values: np.ndarray) -> np.ndarray:
        return areas(values) > _LEAST_AREA

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return transform.points(values)

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Each box is shortened along its own sides to what is in view, so that it stays a box at its angle."""
        rows = np.flatnonzero(((values < 0) | (values > 1)).any(axis=(1, 2)) & self.is_labelled(values))
        if not len(rows):
            return values
        import shapely

        corners = values[rows].astype(np.float64)
        points, owners = shapely.get_coordinates(_polygons(corners, np.array([0, 0, 1, 1])), return_index=True)
        # Along the box's two axes, from -1 to 1.
        places = ((points - corners.mean(axis=1)[owners])[:, None] @ np.linalg.inv(_axes(corners))[owners])[:, 0]
        low, high = np.ones((len(rows), 2)), -np.ones((len(rows), 2))
        np.minimum.at(low, owners, places)
        np.maximum.at(high, owners, places)
        signs = np.stack([UNIT_CORNERS.real, UNIT_CORNERS.imag], axis=1)
        ends = np.where(signs > 0, np.maximum(low, high)[:, None], low[:, None]).clip(-1, 1)
        clipped = values.copy()
        clipped[rows] = ((1 + ends[:, :, None] * signs) / 2).prod(axis=3) @ corners
        return clipped

    def overlaps(self, one: np.ndarray, other: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
        import shapely

        first, second = _polygons(one, within), _polygons(other, within)
        return np.asarray(shapely.area([shapely.intersection(first, second), first, second]))

    def similarity(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        """The IoU of the polygons, which a stretch of the image does not alter."""
        one, other = found[self.name], truth[self.name]
        ious = box_geometry.iou(bounds(one), bounds(other)).astype(np.float64)
        rows, columns = np.nonzero(ious)
        if len(rows):
            shared, area, true_area = self.overlaps(one[rows], other[columns])
            union = np.where(truth.is_crowd[columns], area, area + true_area - shared)
            ious[rows, columns] = shared / np.where(union > 0, union, 1)
        return ious

    def join(self, values: np.ndarray, weights: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """The rectangle around the parts. It is only as wide as their area asks, since their angles differ a little."""
        import shapely

        parts = values[weights >= min(weights.max(), np.finfo(np.float32).tiny)].astype(np.float64) * size[:2]
        box = smallest_rectangle(parts.reshape(-1, 2))
        box[2 + box[2:4].argmin()] = shapely.union_all(_polygons(parts)).area / max(box[2:4].max(), _LEAST_AREA)
        return np.asarray(corners_of(box[None])[0] / size[:2], values.dtype)

    def agrees(self, expected: np.ndarray, found: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """At 45 degrees, rounding decides which corner comes first."""
        gaps = np.abs((expected[:, :, None] - found[:, None]) * size[:2]).max(axis=3)
        return np.asarray(gaps.min(axis=2).max(axis=1) <= _EXPORT_PIXELS)

    def frames(self, values: np.ndarray) -> np.ndarray:
        return values

    def to_json(self, value: np.ndarray, size: Sequence[int]) -> dict[str, Any]:
        return {"corners": (value.astype(np.float64) * size[:2])[:, ::-1].round(2).tolist()}
