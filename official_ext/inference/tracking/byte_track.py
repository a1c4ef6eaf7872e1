"""ByteTrack (Zhang et al., 2022): a Kalman filter for each object, matched to the confident detections, then the weak.

Unlike the paper's, the filter runs on time and not on frames, so that one setting suits any frame rate, stride or gap.
Colours choose between the pairs that motion allows, and what overlap leaves unmatched is matched by distance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from official_ext.kinds import box_geometry

# A detection with this share of the threshold can continue a track.
_WEAK_SHARE = 0.25
_LOST_SECONDS = 2.0
# Time-lapse is followed as if its frames were this many seconds apart.
_LONGEST_STEP = 0.5
_LEAST_IOU, _LEAST_DOUBTFUL_IOU = 0.2, 0.5
# Chi-squared with four degrees of freedom, at 99%.
_MOST_DISTANCE = 13.3

# Standard deviations of the centre's y and x, the height and the width, in sizes of the object: of a detection; of
# the drift of each value, and of its speed, in a second; and of a new object's step from one frame to the next.
_ERROR = np.array([0.07, 0.07, 0.1, 0.1])
_DRIFT = np.array([0.2, 0.2, 0.2, 0.2])
_ACCELERATION = np.array([0.7, 0.7, 0, 0])
_FIRST_STEP = np.array([0.7, 0.7, 0, 0])

# An object's colours are a histogram for each band of its box, from a grid of its inner pixels.
_BANDS, _LEVELS = 3, 4
_GRID = np.linspace(-0.4, 0.4, 6 * _BANDS), np.linspace(-0.25, 0.25, 6)
# A value is shared between the two nearest levels, so that a little more light changes little.
_SHARES = (1 - np.abs(np.linspace(0, _LEVELS - 1, 256)[:, None] - np.arange(_LEVELS))).clip(0).astype(np.float32)
_COLOR_WEIGHT, _COLOR_UPDATE = 10, 0.1

# A `value` is the centre's y and x, the height and the width.
_DETECTION = np.dtype(
    [("value", np.float64, 4), ("score", np.float64), ("label", np.int64), ("colors", np.float32, _BANDS * _LEVELS**3)]
)
# The four are filtered apart, so a covariance is three numbers for each. `id` is 0 until the track is confirmed,
# `lead` is its class's lead in the vote, and `first` and `last` are the values of those detections.
_TRACK = np.dtype(
    [
        *((name, np.int64) for name in ("id", "label")),
        *((name, np.float64) for name in ("lead", "unseen_seconds")),
        *((name, np.float64, 4) for name in ("first", "last", "value", "speed")),
        *((name, np.float64, 4) for name in ("variance", "covariance", "speed_variance")),
        ("colors", _DETECTION["colors"]),
    ]
)


class Matches(NamedTuple):
    """The detections that belong to a confirmed track, in their order.

    Attributes:
        labels: Each track's class: the one with the most score so far.
        starts: [n, 2]: the centre of each track's first detection.
    """

    rows: np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    starts: np.ndarray


def _iou(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    corners = (np.hstack([own[:, :2] - own[:, 2:] / 2, own[:, :2] + own[:, 2:] / 2]) for own in (values, others))
    return box_geometry.iou(*corners)


def _colors(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For values in fractions, the roots of their histograms: the dot product of two is 1 if they are the same."""
    rows, columns = (
        ((values[:, axis, None] + values[:, axis + 2, None] * _GRID[axis]) * side).clip(0, side - 1).astype(int)
        for axis, side in enumerate(image.shape[:2])
    )
    count = rows.shape[1] * columns.shape[1]
    pixels = image[rows[:, :, None], columns[:, None]].reshape(len(values), _BANDS, count // _BANDS, 3)
    red, green, blue = np.moveaxis(_SHARES.take(pixels, axis=0), 3, 0)
    pairs = (red[..., None] * green[..., None, :]).reshape(*red.shape[:3], _LEVELS**2)
    return np.asarray(np.sqrt((pairs.swapaxes(2, 3) @ blue).reshape(len(values), _BANDS * _LEVELS**3) / count))


def _error_variance(values: np.ndarray) -> np.ndarray:
    return np.asarray((_ERROR * values[:, [2, 3, 2, 3]]) ** 2)


def _predict(tracks: np.ndarray, seconds: float) -> None:
    """Constant velocity, with random drift and acceleration."""
    sides = tracks["value"][:, 2:]
    area = sides.prod(axis=1, keepdims=True)
    push, drift = _ACCELERATION**2 * area * seconds, _DRIFT**2 * np.hstack([area, area, sides**2]) * seconds
    tracks["value"] += seconds * tracks["speed"]
    tracks["variance"] += drift + seconds * (2 * tracks["covariance"] + seconds * (tracks["speed_variance"] + push / 3))
    tracks["covariance"] += seconds * (tracks["speed_variance"] + push / 2)
    tracks["speed_variance"] += push
    tracks["unseen_seconds"] += seconds


def _expect_turn(tracks: np.ndarray, found: np.ndarray, has_turned: np.ndarray) -> None:
    """Where an object has stopped or bounced, the filter is made as unsure as its error shows it should be."""
    squares, seconds = (found["value"] - tracks["value"]) ** 2 * has_turned[:, None], tracks["unseen_seconds"][:, None]
    tracks["variance"] += squares
    tracks["covariance"][:, :2] += squares[:, :2] / seconds
    tracks["speed_variance"][:, :2] += squares[:, :2] / seconds**2


def _correct(tracks: np.ndarray, found: np.ndarray, is_confident: np.ndarray) -> None:
    spread, error = tracks["variance"] + _error_variance(tracks["value"]), found["value"] - tracks["value"]
    gain, speed_gain = tracks["variance"] / spread, tracks["covariance"] / spread
    tracks["value"] += gain * error
    tracks["speed"] += speed_gain * error
    tracks["speed_variance"] -= speed_gain * tracks["covariance"]
    tracks["covariance"] *= 1 - gain
    tracks["variance"] *= 1 - gain
    tracks["last"], tracks["unseen_seconds"] = found["value"], 0
    # A weak detection is often of a hidden object, and shows another's colours.
    colors = tracks["colors"] + _COLOR_UPDATE * is_confident[:, None] * found["colors"]
    tracks["colors"] = colors / np.linalg.norm(colors, axis=1, keepdims=True)
    # A running majority vote, so that a class that flickers does not change the track's.
    lead = tracks["lead"] + np.where(found["label"] == tracks["label"], found["score"], -found["score"])
    tracks["label"], tracks["lead"] = np.where(lead < 0, found["label"], tracks["label"]), np.abs(lead)


def _match(
    tracks: np.ndarray, was_seen: np.ndarray, found: np.ndarray, is_confident: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each track's detection, or -1; and whether that lies where the filter had ruled out."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import, and only tracking needs it.

    iou, last_iou = _iou(tracks["value"], found["value"]), _iou(tracks["last"], found["value"])
    spread = tracks["variance"] + _error_variance(tracks["value"])
    distance = ((found["value"] - tracks["value"][:, None]) ** 2 / spread[:, None]).sum(axis=2)
    is_alike, is_confirmed = tracks["label"][:, None] == found["label"], tracks["id"][:, None] > 0
    likeness = (1 + is_alike) * np.exp(_COLOR_WEIGHT * (tracks["colors"] @ found["colors"].T - 1))
    is_sure = is_alike & is_confident
    overlaps, continues = is_sure & (iou >= _LEAST_IOU), was_seen[:, None] & (iou >= _LEAST_DOUBTFUL_IOU)
    # In turn: confident detections; weak ones and other classes; new tracks; fast objects; and those that turned.
    rounds = (
        (iou, overlaps & is_confirmed),
        (iou, continues & is_confirmed),
        (iou, overlaps | continues),
        (_MOST_DISTANCE - distance, is_sure & (distance < _MOST_DISTANCE)),
        (last_iou, is_sure & was_seen[:, None] & (last_iou >= _LEAST_IOU)),
    )
    own, is_free = np.full(len(tracks), -1), np.ones(len(found), bool)
    for merits, may_match in rounds:
        is_open = own < 0
        if (may_match := may_match & is_open[:, None] & is_free).any():
            places, rows = linear_sum_assignment(np.where(may_match, merits * likeness, 0), maximize=True)
            are_pairs = may_match[places, rows]
            own[places[are_pairs]], is_free[rows[are_pairs]] = rows[are_pairs], False
    return own, is_open & (own >= 0)


class ByteTrack:
    """One video's tracks. Two detections that reach `threshold` start one, and ids count from 1.

    Args:
        size: The height and width of the frame that boxes are measured in.
        frame_rate: The usual number of updates in a second.
    """

    def __init__(self, threshold: float, size: Sequence[int], frame_rate: float) -> None:
        self._threshold, self._size, self._step = threshold, size, min(1 / frame_rate, _LONGEST_STEP)
        self._pace, self._time = self._step * frame_rate, -np.inf
        self._tracks, self.id_count = np.zeros(0, _TRACK), 0

    @property
    def ids(self) -> list[int]:
        """Of the tracks that may yet go on."""
        return list(filter(None, self._tracks["id"].tolist()))

    def _advanced(self, seconds: float) -> tuple[np.ndarray, np.ndarray]:
        """The tracks that have not expired or left the frame, and whether each was seen in the frame before."""
        tracks = self._tracks[self._tracks["unseen_seconds"] + seconds <= _LOST_SECONDS]
        was_seen = tracks["unseen_seconds"] == 0
        _predict(tracks, min(seconds, _LOST_SECONDS))
        stays = was_seen | (np.abs(tracks["value"][:, :2] / self._size - 0.5) < 0.5).all(axis=1)
        return tracks[stays], was_seen[stays]

    def _started(self, found: np.ndarray) -> np.ndarray:
        tracks, values = np.zeros(len(found), _TRACK), found["value"]
        tracks["first"] = tracks["last"] = tracks["value"] = values
        tracks["label"], tracks["lead"], tracks["colors"] = found["label"], found["score"], found["colors"]
        tracks["variance"] = _error_variance(values)
        tracks["speed_variance"] = (_FIRST_STEP / self._step) ** 2 * values[:, 2:].prod(axis=1, keepdims=True)
        return tracks

    def update(
        self, image: np.ndarray, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, time: float
    ) -> Matches:
        """Takes a frame, all of its detections with their boxes in pixels of `size`, and its time in seconds."""
        # A clock may start anew, as where two recordings were joined.
        seconds, self._time = (time - self._time) * self._pace if time > self._time else self._step, time
        rows = np.flatnonzero((scores >= _WEAK_SHARE * self._threshold) & np.isfinite(boxes).all(axis=1))
        found, starts, ends = np.zeros(len(rows), _DETECTION), boxes[rows, :2], boxes[rows, 2:]
        found["value"] = np.hstack([(starts + ends) / 2, np.maximum(ends - starts, 1)])
        found["score"], found["label"] = scores[rows], labels[rows]
        found["colors"] = _colors(image, found["value"] / (*self._size, *self._size))
        is_confident = scores[rows] >= self._threshold

        tracks, was_seen = self._advanced(seconds)
        matches, has_turned = _match(tracks, was_seen, found, is_confident)
        is_seen = matches >= 0
        seen, own = tracks[is_seen], matches[is_seen]
        if has_turned.any():
            _expect_turn(seen, found[own], has_turned[is_seen])
        _correct(seen, found[own], is_confident[own])

        is_new = is_confident.copy()
        is_new[own] = False
        seen = np.concatenate([seen, self._started(found[is_new])], dtype=_TRACK)
        # With no frame before, what is in view has had no chance to be seen twice.
        is_due = np.append(is_confident[own], np.full(is_new.sum(), seconds > _LOST_SECONDS)) & (seen["id"] == 0)
        seen["id"][is_due] = self.id_count + 1 + np.arange(is_due.sum())
        self.id_count += int(is_due.sum())
        self._tracks = np.concatenate([seen, tracks[~is_seen & (tracks["id"] > 0)]], dtype=_TRACK)

        rows = rows[np.append(own, np.flatnonzero(is_new))]
        order = np.argsort(rows)
        order = order[seen["id"][order] > 0]
        return Matches(rows[order], seen["id"][order], seen["label"][order], seen["first"][order, :2])
