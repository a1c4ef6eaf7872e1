"""ByteTrack (Zhang et al., 2022): a Kalman filter for each object, matched to the confident detections, then the weak.

Unlike the paper's, its filter runs on time and not on frames, so that one setting suits any frame rate, stride or gap.
What overlap leaves unmatched is matched by the filter's own distance, so an object may move further than its size.
"""

from typing import NamedTuple

import numpy as np

from official_ext.kinds import box_geometry

# A detection with this share of the threshold can continue a track.
WEAK_SHARE = 0.25
LOST_SECONDS = 2.0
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

# The four values are filtered apart, so a covariance is three numbers for each. `id` is 0 until a track is confirmed.
_TRACK = np.dtype(
    [
        *((name, np.int64) for name in ("id", "label")),
        *((name, np.float64) for name in ("lead", "unseen")),
        *((name, np.float64, 4) for name in ("first", "value", "speed", "variance", "covariance", "speed_variance")),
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


def _centred(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], 1)])


def _corners(values: np.ndarray) -> np.ndarray:
    return np.hstack([values[:, :2] - values[:, 2:] / 2, values[:, :2] + values[:, 2:] / 2])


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


def _corrected(tracks: np.ndarray, values: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    spread, error = tracks["variance"] + _error_variance(tracks["value"]), values - tracks["value"]
    gain, speed_gain = tracks["variance"] / spread, tracks["covariance"] / spread
    tracks["value"] += gain * error
    tracks["speed"] += speed_gain * error
    tracks["speed_variance"] -= speed_gain * tracks["covariance"]
    tracks["covariance"] *= 1 - gain
    tracks["variance"] *= 1 - gain
    # A running majority vote, so that a class that flickers does not change the track's.
    lead = tracks["lead"] + np.where(labels == tracks["label"], scores, -scores)
    tracks["label"], tracks["lead"], tracks["unseen"] = np.where(lead < 0, labels, tracks["label"]), np.abs(lead), 0
    return tracks


def _assign(rounds: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Each track's detection, or -1. A round has [tracks, detections]: the merit of each pair, and which may match."""
    from scipy.optimize import linear_sum_assignment

    found, is_free = np.full(len(rounds[0][0]), -1), np.ones(rounds[0][0].shape[1], bool)
    for merits, may_match in rounds:
        if (may_match := may_match & (found < 0)[:, None] & is_free).any():
            tracks, rows = linear_sum_assignment(np.where(may_match, merits, 0), maximize=True)
            are_pairs = may_match[tracks, rows]
            found[tracks[are_pairs]], is_free[rows[are_pairs]] = rows[are_pairs], False
    return found


class ByteTrack:
    """One video's tracks. Two detections that reach `threshold` start one, and ids count from 1.

    `frame_rate` is the usual number of updates in a second.

    Attributes:
        count: How many ids have been given.
    """

    def __init__(self, threshold: float, frame_rate: float) -> None:
        self._threshold, self._step = threshold, min(1 / frame_rate, _LONGEST_STEP)
        self._pace, self._time = self._step * frame_rate, -np.inf
        self._tracks, self.count = np.zeros(0, _TRACK), 0

    @property
    def ids(self) -> list[int]:
        """Of the tracks that may yet go on."""
        return list(filter(None, self._tracks["id"].tolist()))

    def _match(
        self, tracks: np.ndarray, was_seen: np.ndarray, values: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        iou = box_geometry.iou(_corners(tracks["value"]), _corners(values))
        spread = tracks["variance"] + _error_variance(tracks["value"])
        distance = ((values - tracks["value"][:, None]) ** 2 / spread[:, None]).sum(axis=2)
        is_alike, is_confident = tracks["label"][:, None] == labels, scores >= self._threshold
        is_confirmed = tracks["id"][:, None] > 0
        overlaps = (iou >= _LEAST_IOU) & is_alike & is_confident
        continues = (iou >= _LEAST_DOUBTFUL_IOU) & was_seen[:, None]
        is_near = (distance < _MOST_DISTANCE) & is_alike & is_confident
        return _assign(
            [
                (iou, overlaps & is_confirmed),
                (iou * (1 + is_alike), continues & is_confirmed),
                (iou * (1 + is_alike), overlaps | continues),
                (_MOST_DISTANCE - distance, is_near),
            ]
        )

    def _started(self, values: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        tracks = np.zeros(len(values), _TRACK)
        tracks["first"] = tracks["value"] = values
        tracks["label"], tracks["lead"], tracks["variance"] = labels, scores, _error_variance(values)
        tracks["speed_variance"] = (_FIRST_STEP / self._step) ** 2 * values[:, 2:].prod(axis=1, keepdims=True)
        return tracks

    def update(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, time: float) -> Matches:
        """Takes all of a frame's detections, with boxes in pixels, and its time in seconds."""
        # A clock may start anew, as where two recordings were joined.
        seconds, self._time = (time - self._time) * self._pace if time > self._time else self._step, time
        rows = np.flatnonzero((scores >= WEAK_SHARE * self._threshold) & np.isfinite(boxes).all(axis=1))
        values, scores, labels = _centred(boxes[rows]), scores[rows], labels[rows].astype(np.int64)
        is_confident = scores >= self._threshold

        tracks = self._tracks[self._tracks["unseen"] + seconds <= LOST_SECONDS]
        was_seen = tracks["unseen"] == 0
        tracks["unseen"] += seconds
        _predict(tracks, min(seconds, LOST_SECONDS))
        found = self._match(tracks, was_seen, values, scores, labels)
        own = found[found >= 0]
        seen = _corrected(tracks[found >= 0], values[own], scores[own], labels[own])
        is_new = is_confident.copy()
        is_new[own] = False
        seen = np.concatenate([seen, self._started(values[is_new], scores[is_new], labels[is_new])])
        # With no frame before, what is in view has had no chance to be seen twice.
        is_due = np.append(is_confident[own], np.full(is_new.sum(), seconds > LOST_SECONDS)) & (seen["id"] == 0)
        seen["id"][is_due] = self.count + 1 + np.arange(is_due.sum())
        self.count += int(is_due.sum())
        self._tracks = np.concatenate([seen, tracks[(found < 0) & (tracks["id"] > 0)]])

        rows = rows[np.append(own, np.flatnonzero(is_new))]
        order = np.argsort(rows)
        order = order[seen["id"][order] > 0]
        return Matches(rows[order], seen["id"][order], seen["label"][order], seen["first"][order, :2])
