"""Follows a detector's outputs through one video: ids, trails, crossings and their picture."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from official_ext.common.errors import UserError
from official_ext.inference import drawing
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.inference.tracking.byte_track import ByteTrack
from official_ext.inference.tracking.lines import Line, Point, Side
from official_ext.kinds import Boxes, Canvas, Instances, Kind, dispatch
from official_ext.kinds.boxes import matching
from official_ext.kinds.canvas import font
from official_ext.kinds.instances import TRACK_ID

# By direction, and then by class.
Counts = dict[str, dict[str, int]]

_TRAIL_SECONDS, _TRAIL_POINTS = 2, 24
_TRAIL_COLORS = 12
_ARROWS = {"left": "←", "right": "→", "up": "↑", "down": "↓"}
_LEAST_RATE, _MOST_RATE = 0.001, 1000


def check_frame_rate(frame_rate: float | None) -> None:
    if frame_rate is not None and not _LEAST_RATE <= frame_rate <= _MOST_RATE:
        raise UserError(f"--frame_rate: must be from {_LEAST_RATE} to {_MOST_RATE} frames a second, not {frame_rate}.")


def tracked_kinds(model: Predictor) -> list[Kind]:
    """The kinds of its outputs once the objects have ids. Raises UserError unless it is a detector."""
    kinds = list(model.expected_kinds)
    place = next((place for place, kind in enumerate(kinds) if isinstance(kind, Boxes)), None)
    if place is None or model.takes_rasters:
        raise UserError(
            "--track and --line follow the objects that a detector finds in pictures, and this model is no such"
            " detector. Train `detect`, `segment_instances`, `detect_oriented` or `detect_keypoints`."
        )
    boxes = dispatch.boxes_kind(kinds)
    if TRACK_ID.name in boxes.label_fields:
        raise UserError(f"--track: this model has a field called '{TRACK_ID.name}' already. Give that another name.")
    kinds[place] = dataclasses.replace(boxes, fields=(*boxes.fields, TRACK_ID))
    return kinds


def describe(counts: Counts) -> str:
    """Such as `left: 2 car, 1 bus; right: 0`."""
    sums = (", ".join(f"{count} {name}" for name, count in own.items()) or "0" for own in counts.values())
    return "; ".join(map(": ".join, zip(counts, sums, strict=True)))


class Crossing(NamedTuple):
    """An object has crossed a line.

    Attributes:
        frame: The one in which its centre passed the line. It is reported later, once it is clear of the line.
        line: The line's index, from 0.
        direction: `left` or `right` over a steep line, and `up` or `down` over any other.
    """

    frame: int
    line: int
    track_id: int
    category: str
    direction: str


def no_counts(lines: Sequence[Line]) -> list[Counts]:
    return [{direction: {} for direction in line.directions} for line in lines]


def counted(counts: list[Counts], crossings: Sequence[Crossing]) -> list[Counts]:
    """Each line's counts with these crossings. Those given stay as they are."""
    counts = copy.deepcopy(counts) if crossings else counts
    for crossing in crossings:
        own = counts[crossing.line][crossing.direction]
        own[crossing.category] = own.get(crossing.category, 0) + 1
    return counts


@dataclasses.dataclass
class _History:
    """One track's side of each line, and where it has been: times, with places in fractions of the frame."""

    sides: list[Side]
    trail: tuple[tuple[float, Point], ...] = ()

    def extend(self, time: float, place: Point) -> None:
        trail = [point for point in self.trail if 0 < time - point[0] <= _TRAIL_SECONDS] or list(self.trail[-1:])
        is_dense = len(trail) > 1 and trail[-1][0] - trail[-2][0] < _TRAIL_SECONDS / _TRAIL_POINTS
        self.trail = (*trail[: len(trail) - is_dense], (time, place))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TrackedFrame:
    """One frame's result.

    Attributes:
        number: Its place in the video, from 0.
        image: uint8 RGB.
        outputs: The model's, with the tracked objects first, and their `detection_track_id`.
        crossings: Those that this frame completes.
        counts: For each line, the crossings so far, by direction and then by class.
    """

    number: int
    image: np.ndarray
    outputs: Outputs
    crossings: list[Crossing]
    counts: list[Counts]
    _tracker: "Tracker"
    _trails: dict[int, Sequence[tuple[float, Point]]]

    def __repr__(self) -> str:
        return f"TrackedFrame({self.number}, {self.objects}, {len(self.crossings)} crossings)"

    @functools.cached_property
    def objects(self) -> Instances:
        """Their `track_id`, `boxes`, `classes`, `scores`, and any further fields, such as `masks`."""
        return dispatch.boxes_kind(self._tracker.kinds).detections(self.outputs)

    def draw(self) -> Image.Image:
        """The frame with its objects, ids, trails, lines and counts."""
        return Image.fromarray(
            drawing.draw_frame(self.image, self.paint, self._tracker.classes, self._tracker.min_score)
        )

    def paint(self, canvas: Canvas) -> None:
        """As `draw`, on a picture of any size."""
        dispatch.Overlay.of_outputs(self.outputs, self._tracker.kinds).draw(canvas)
        pen, (width, height) = canvas.pen, canvas.image.size
        size = max(11, round(max(width, height) / 50))
        for track_id, trail in self._trails.items():
            points = [(x * width, y * height) for _, (x, y) in trail]
            pen.line(points, canvas.color(track_id % _TRAIL_COLORS), max(2, size // 6))
        zoom = np.divide(canvas.image.size, self._tracker.size[::-1])
        for index, (line, counts) in enumerate(zip(self._tracker.lines_in_view, self.counts, strict=True)):
            ends = np.reshape(line, (2, 2)) * zoom
            pen.line(ends.ravel().tolist(), "black", max(4, size // 3))
            pen.line(ends.ravel().tolist(), "white", max(4, size // 3) - 2)
            totals = (f"{_ARROWS[direction]} {sum(own.values())}" for direction, own in counts.items())
            text = "  ".join([f"line {index}:", *totals])
            length, tall = font(size).getlength(text) + 4, round(size * 1.25)
            # Each a row lower, since lines often start side by side.
            x, y = (ends[0] + (-length / 2, index * tall * line.is_steep)).clip(0, (width - length, height - tall))
            pen.rectangle((x, y, x + length, y + tall), "black")
            pen.text((x + 2, y + tall / 2), text, "white", font(size), anchor="lm")
            if len(canvas.classes) > 1:
                canvas.notes.append(f"line {index}, {describe(counts)}")


class Tracker:
    """It keeps only the tracks that may go on.

    Args:
        size: The first frame's height and width, in whose pixels the lines are. Later frames are scaled to it.
        frame_rate: The usual number of updates in a second.
    """

    def __init__(self, model: Predictor, lines: Sequence[Line], size: Sequence[int], frame_rate: float) -> None:
        self.kinds, self.classes, self.size = tracked_kinds(model), model.classes, size
        self.min_score = model.min_score_or_default
        self.lines_in_view = [line.in_view(*size) for line in lines]
        self._lines, self._counts = lines, no_counts(lines)
        self._model_kinds, self._tracks = model.expected_kinds, ByteTrack(self.min_score, size, frame_rate)
        self._histories: dict[int, _History] = {}

    @property
    def track_count(self) -> int:
        return self._tracks.id_count

    def update(self, image: np.ndarray, outputs: Outputs, number: int, time: float) -> TrackedFrame:
        """`outputs` are as `Predictor.run` gives them, with the weak detections."""
        dispatch.checked(outputs, self._model_kinds)
        found = matching.detections(outputs)
        boxes = found["boxes"].astype(np.float64) * (*self.size, *self.size)
        matches = self._tracks.update(image, boxes, found["scores"], found["classes"], time)

        self._histories = {each: self._histories[each] for each in self._tracks.ids if each in self._histories}
        crossings: list[Crossing] = []
        trails: dict[int, Sequence[tuple[float, Point]]] = {}
        columns = (matches.ids, matches.labels, matches.starts, boxes[matches.rows])
        for track_id, label, (y, x), (top, left, bottom, right) in zip(*map(np.ndarray.tolist, columns), strict=True):
            if not (history := self._histories.get(track_id)):
                self._histories[track_id] = history = _History([Side(line, (x, y)) for line in self._lines])
            centre = (left + right) / 2, (top + bottom) / 2
            history.extend(time, (centre[0] / self.size[1], centre[1] / self.size[0]))
            trails[track_id] = history.trail
            for index, side in enumerate(history.sides):
                if passage := side.move(centre, right - left, bottom - top, number):
                    name = self.classes[label] if label < len(self.classes) else str(label)
                    crossings.append(Crossing(passage.frame, index, track_id, name, passage.direction))
        self._counts = counted(self._counts, crossings)

        ids, labels = np.zeros(len(outputs["detection_scores"]), np.int64), outputs["detection_classes"].copy()
        ids[matches.rows], labels[matches.rows] = matches.ids, matches.labels
        outputs = {**outputs, TRACK_ID.output_name: ids, "detection_classes": labels}
        outputs |= matching.only_rows(outputs, matches.rows, pads=True)
        return TrackedFrame(number, image, outputs, crossings, self._counts, self, trails)
