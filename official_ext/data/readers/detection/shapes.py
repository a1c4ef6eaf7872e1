"""What labelling tools draw. A shape is the box around an object, with the region that the object covers."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from official_ext.data.readers.detection.boxes import Box
from official_ext.data.source import note, note_correction

Corners = tuple[float, float, float, float]
Point = tuple[float, float]

MAX_POINTS = 100_000
ROTATED = "rotated boxes"
# A multiple of 4, so that an upright ellipse touches its box.
_ELLIPSE_POINTS = 360


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Bitmap:
    """Boolean pixels, whose first is at `left`, `top` of the image."""

    pixels: np.ndarray
    left: int = 0
    top: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Shape(Box):
    """An object whose region is known.

    Attributes:
        region: Polygons of [points, 2] x and y, whose union it is, or its pixels.
        form: What was drawn, in the plural, for `check` to count. It is empty for an upright rectangle.
        group: Shapes of one class and one group are parts of one object.
    """

    region: tuple[np.ndarray, ...] | Bitmap = dataclasses.field(default=(), compare=False)
    form: str = ""
    group: str = ""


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


def polygons(name: str, rings: Iterable[ArrayLike], form: str = "polygons") -> Shape:
    region = tuple(map(points_of, rings))
    return Shape(name, bounds(np.concatenate([np.empty((0, 2)), *region])), region=region, form=form)


def rectangle(name: str, corners: Corners, degrees: float = 0, pivot: Point | None = None) -> Shape:
    """`corners` are those before it is rotated clockwise about `pivot`, which is by default its centre."""
    left, top, right, bottom = corners
    ring = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)
    # A negative size is kept, to be refused with those of every other format.
    if not degrees % 360 or right < left or bottom < top:
        return Shape(name, corners, region=(ring,))
    ring = _rotated(ring, degrees, pivot or ((left + right) / 2, (top + bottom) / 2))
    return polygons(name, [ring], ROTATED)


def ellipse(name: str, centre: Point, radii: Point, degrees: float = 0) -> Shape:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre
    return polygons(name, [_rotated(ring, degrees, centre)], "ellipses")


def bitmap(name: str, pixels: np.ndarray, left: int = 0, top: int = 0) -> Shape:
    """Only the part within its box is kept, since an image may have hundreds of masks of its own size."""
    rows, columns = np.flatnonzero(pixels.any(axis=1)).tolist(), np.flatnonzero(pixels.any(axis=0)).tolist()
    x0, y0, x1, y1 = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if rows else (0, 0, 0, 0)
    region = Bitmap(pixels[y0:y1, x0:x1].astype(bool), left + x0, top + y0)
    return Shape(name, (left + x0, top + y0, left + x1, top + y1), region=region, form="masks")


def note_no_region(kind: str) -> None:
    note(f"shapes with no area ({kind}), left out")


def as_boxes(drawn: Sequence[Box]) -> list[Box]:
    """One box an object. Counts the shapes that were not drawn as boxes."""
    objects: dict[object, list[Box]] = {}
    for index, box in enumerate(drawn):
        objects.setdefault((box.name, box.group) if isinstance(box, Shape) and box.group else index, []).append(box)
    found: list[Box] = []
    for parts in objects.values():
        forms = [part.form for part in parts if isinstance(part, Shape) and part.form]
        for form in forms:
            (note_correction if form == ROTATED else note)(f"{form} read as the boxes around them")
        # Two boxes are two objects, whatever their group stands for.
        if len(parts) == 1 or len(parts) - len(forms) > 1:
            found += parts
        else:
            note("groups of shapes read as one object")
            found.append(Box(parts[0].name, bounds(np.reshape([part.corners for part in parts], (-1, 2)))))
    return found
