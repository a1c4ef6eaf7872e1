"""Counting lines: which tracks cross one, and in which direction."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from official_ext.common.errors import UserError

# x and y, in pixels.
Point = tuple[float, float]
# `x1,y1,x2,y2` or those four numbers, or a list of either.
Lines = str | Sequence[float] | Sequence[str | Sequence[float]]

# A crossing counts once the centre is this share of the box's extent past the line, so that jitter counts nothing.
_HYSTERESIS = 0.25
_EXAMPLE = "Give its two ends as x1,y1,x2,y2, in pixels from the top left corner, such as 320,0,320,480."


class Line(NamedTuple):
    """A segment. A steep one runs down and any other to the right, whichever end was given first."""

    x1: float
    y1: float
    x2: float
    y2: float

    def __str__(self) -> str:
        return ",".join(f"{value:g}" for value in self)

    @property
    def is_steep(self) -> bool:
        return abs(self.y2 - self.y1) >= abs(self.x2 - self.x1)

    @property
    def directions(self) -> tuple[str, str]:
        """Against its normal, and along it."""
        return ("left", "right") if self.is_steep else ("up", "down")

    @property
    def normal(self) -> Point:
        across, down = self.x2 - self.x1, self.y2 - self.y1
        length = math.hypot(across, down) * (1 if self.is_steep else -1)
        return down / length, -across / length

    def share(self, point: Point) -> float:
        """How far along it a point lies: 0 at its first end, and 1 at the other."""
        across, down = self.x2 - self.x1, self.y2 - self.y1
        return ((point[0] - self.x1) * across + (point[1] - self.y1) * down) / (across**2 + down**2)

    def in_view(self, height: int, width: int) -> "Line":
        """The part of it in a frame of that size. Raises UserError if there is none."""
        import shapely

        part = shapely.intersection(shapely.LineString([self[:2], self[2:]]), shapely.box(0, 0, width, height))
        if not part.length:
            raise UserError(
                f"--line={self} lies outside the frames, which are {width} wide and {height} high. Move it."
            )
        return Line(*part.coords[0], *part.coords[-1])


def _line(given: Any) -> Line:
    try:
        line = Line(*map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise UserError(f"--line: {given!r} is not four numbers. {_EXAMPLE}") from None
    if not all(abs(value) < 1e9 for value in line):
        raise UserError(f"--line: {line} is no place in a frame. {_EXAMPLE}")
    if math.dist(line[:2], line[2:]) < 2:
        raise UserError(f"--line: {line} is under two pixels long. {_EXAMPLE}")
    is_reversed = line.y1 > line.y2 if line.is_steep else line.x1 > line.x2
    return Line(*line[2:], *line[:2]) if is_reversed else line


def parse(given: Lines | None) -> list[Line]:
    each: list[Any] = [] if given is None else [given] if isinstance(given, str | numbers.Real) else list(given)
    return [_line(given)] if each and isinstance(each[0], numbers.Real) else list(map(_line, each))


class Passage(NamedTuple):
    """`frame` is the first in which the centre was past the line."""

    frame: int
    direction: str


class Side:
    """The side of a line that one track is on. It takes the track's centre frame by frame, from `start`."""

    def __init__(self, line: Line, start: Point) -> None:
        self.line, self._normal = line, line.normal
        self._point, self._offset = start, self._offset_of(start)
        self._is_beyond = self._offset > 0
        self._passed_in: int | None = None

    def _offset_of(self, point: Point) -> float:
        return (point[0] - self.line.x1) * self._normal[0] + (point[1] - self.line.y1) * self._normal[1]

    def move(self, point: Point, width: float, height: float, frame: int) -> Passage | None:
        """The crossing that this step completes, if any. Going round an end of the line is none."""
        offset = self._offset_of(point)
        if (offset > 0) != (self._offset > 0):
            before, after = self.line.share(self._point), self.line.share(point)
            share = before + (after - before) * self._offset / (self._offset - offset)
            self._passed_in = frame if 0 <= share <= 1 else None
        self._point, self._offset = point, offset
        extent = math.hypot(width * self._normal[0], height * self._normal[1])
        if (offset > 0) == self._is_beyond or abs(offset) < _HYSTERESIS * extent:
            return None
        self._is_beyond = offset > 0
        return None if self._passed_in is None else Passage(self._passed_in, self.line.directions[self._is_beyond])
