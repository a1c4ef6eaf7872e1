"""Measures which classes differ mainly in the way that they face or in the side that they lie on.

Each object's descriptor is split in two: its mean over a transform's repeats, which the transform leaves as it is, and
the rest, which is all that training under the transform cannot learn from. A linear classifier is fitted to each part,
and scored on held-out images. Where the rest tells two classes apart and the mean does not, the transform mixes them
up. It needs no network, and nothing in it is random.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import linalg, special

from official_ext.data.examples import Examples, spread
from official_ext.data.source import BadFileError, Example
from official_ext.kinds import Flip, Kind
from official_ext.kinds.transforms import resize_mask

# A transform's repeats, each as the arguments of a `Flip`.
Orbit = tuple[tuple[bool, bool, bool], ...]
_SAME, _HALF = (False, False, False), (True, True, False)
HORIZONTAL: Orbit = (_SAME, (True, False, False))
VERTICAL: Orbit = (_SAME, (False, True, False))
HALF_TURN: Orbit = (_SAME, _HALF)
QUARTER_TURNS: Orbit = (_SAME, (True, False, True), _HALF, (False, True, True))

_MOST_OBJECTS, _MOST_OF_A_CLASS, _MOST_SCENES, _MOST_OF_A_CLASS_IN_A_SCENE = 1500, 200, 400, 2
_IMAGE_SIDE, _CROP_SIDE, _MASK_SIDE, _BOX_MARGIN = 64, 32, 128, 0.15
_FOLDS, _LEAST_GROUPS, _MOST_PAIRS, _AT_ONCE = 5, 5, 200, 64
# The chance of a false finding among all pairs. Folds share their training data, which widens an AUC's spread.
_FALSE_ALARMS, _WIDENING = 0.01, 1.25
_LEAST_APPEARANCE_AUC, _LEAST_POSITION_AUC, _UNLIKE_AUC = 0.65, 0.9, 0.85
# The errors of what the transform changes, at most, as a share of the errors of what it keeps.
_MOST_ERROR_RATIO = 0.7


class _Object(NamedTuple):
    """A whole image, a box, or a class's region in a mask. `crop` is [side, side, (grey, weight)]."""

    labels: tuple[int, ...]
    crop: np.ndarray
    colour: np.ndarray
    place: np.ndarray | None = None  # Its centre, then the mean centre of the image's objects, as (y, x).


class Finding(NamedTuple):
    """Two classes, the cue that tells them apart, and that cue's AUC. Class -1 is an image with no label."""

    classes: tuple[int, int]
    cue: str
    auc: float


def _described(labels: Sequence[int], pixels: np.ndarray, side: int, inside: np.ndarray | None = None) -> _Object:
    steps = [max(1, length // (3 * side)) for length in pixels.shape[:2]]
    pixels = np.nan_to_num(pixels[:: steps[0], :: steps[1]].astype(np.float32), posinf=0, neginf=0)
    bands = pixels.shape[2]
    weights = np.ones(pixels.shape[:2], np.float32) if inside is None else resize_mask(inside, pixels.shape[:2])
    planes = np.dstack([pixels @ np.full(bands, 1 / bands, np.float32), weights]).astype(np.float32)
    method = cv2.INTER_AREA if min(planes.shape[:2]) >= side else cv2.INTER_LINEAR
    colour = weights.ravel() @ pixels.reshape(-1, bands) / max(weights.sum(), 1)
    return _Object(tuple(labels), cv2.resize(planes, (side, side), interpolation=method), colour)


def _window(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    sides = np.array(image.shape[:2])
    start = np.floor(box[:2] * sides).clip(0, sides - 1).astype(int)
    end = np.maximum(np.ceil(box[2:] * sides).astype(int), start + 1)
    return image[start[0] : end[0], start[1] : end[1]]


def _regions(example: Example) -> list[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
    """The class, centre, box and mask of each object. Places are in fractions of the image."""
    found: list[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]] = []
    if "boxes" in example:
        for label in np.unique(example["classes"]).tolist():
            boxes = example["boxes"][(example["classes"] == label) & ~example["is_crowd"]]
            for box in boxes[spread(len(boxes), _MOST_OF_A_CLASS_IN_A_SCENE)]:
                margin = _BOX_MARGIN * (box[2:] - box[:2])
                found.append((label, (box[:2] + box[2:]) / 2, box + np.concatenate([-margin, margin]), None))
        return found
    mask = resize_mask(example["mask"], np.minimum(example["mask"].shape, _MASK_SIDE).tolist())
    for label in np.unique(mask[mask >= 0]).tolist():
        points = np.argwhere(inside := mask == label)
        box = np.concatenate([points.min(axis=0), points.max(axis=0) + 1]) / np.tile(mask.shape, 2)
        found.append((label, (points.mean(axis=0) + 0.5) / mask.shape, box, inside))
    return found


def _objects(example: Example, side: int, counts: collections.Counter[int]) -> Iterator[_Object]:
    """Those of the classes that `counts` has too few of."""
    image = example["image"]
    if "boxes" in example or "mask" in example:
        regions = _regions(example)
        for label, centre, box, inside in regions:
            if counts[label] < _MOST_OF_A_CLASS:
                own = None if inside is None else _window(inside, box)
                place = np.array([centre, np.mean([region[1] for region in regions], axis=0)])
                yield _described([label], _window(image, box), min(side, _CROP_SIDE), own)._replace(place=place)
    else:
        labels = np.flatnonzero(example["labels"]) if "labels" in example else np.ravel(example["label"])
        yield _described(labels.tolist() or [-1], image, side)


def _sample(examples: Examples) -> list[int]:
    """The classes take turns, each in the order of its images' identities, so an added image changes little."""
    summary = examples.summary
    if len(summary.identities) != len(examples):  # Of a streamed split only a sample is known.
        return spread(len(examples), _MOST_SCENES)
    by_class = collections.defaultdict(list)
    for index in np.argsort(summary.identities, kind="stable").tolist():
        by_class[summary.top_labels[index]].append(index)
    turns = itertools.zip_longest(*(by_class[label][:_MOST_OF_A_CLASS] for label in sorted(by_class)))
    return [index for turn in turns for index in turn if index is not None]


def _pooled(maps: np.ndarray, cells: int) -> np.ndarray:
    """The means of maps [count, channels, side, side] over a grid."""
    side = maps.shape[-1]
    pool = np.repeat(np.eye(cells, dtype=np.float32), side // cells, axis=0) * (cells / side)
    return np.asarray((pool.T @ maps @ pool).reshape(len(maps), -1))


def _edges(grey: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How strongly the brightness rises in each of eight directions: [count, 8, side, side]."""
    down, across = np.gradient(grey, axis=(1, 2))
    rises = np.stack([across, (across + down) * 0.5**0.5, down, (down - across) * 0.5**0.5], axis=1)
    # Only the nearest directions respond.
    floor = 0.7 * np.hypot(across, down)[:, None]
    edges = np.maximum(np.concatenate([rises, -rises], axis=1) - floor, 0) * weights[:, None]
    return np.asarray(edges / (edges.mean(axis=(1, 2, 3), keepdims=True) + 1e-12))


def _appearance(crops: np.ndarray) -> np.ndarray:
    """Histograms of edge directions, and of pairs of them, which show corners wherever in the image they are."""
    grey, weights = np.ascontiguousarray(crops.transpose(3, 0, 1, 2))
    grey = (grey - grey.mean(axis=(1, 2), keepdims=True)) / (grey.std(axis=(1, 2), keepdims=True) + 1e-12)
    edges, (count, side) = _edges(grey, weights), grey.shape[:2]
    parts = [_pooled(np.stack([grey * weights, weights], axis=1), 4)]
    parts += [np.sqrt(_pooled(edges, cells)) for cells in (1, 2, 4)]
    for cells in (side // 2, side // 4):
        maps = _pooled(edges, cells).reshape(count, 8, cells, cells)
        top, left, right = maps[..., :-1, :], maps[..., :-1], maps[..., 1:]
        for first, second in (
            (left, right),
            (top, maps[..., 1:, :]),
            (left[..., :-1, :], right[..., 1:, :]),
            (right[..., :-1, :], left[..., 1:, :]),
        ):
            together = first.reshape(count, 8, -1) @ second.reshape(count, 8, -1).transpose(0, 2, 1)
            parts.append(np.sqrt(together.reshape(count, -1) / (together.sum(axis=(1, 2))[:, None] + 1e-12)))
    return np.concatenate(parts, axis=1)


def _held_out_scores(values: np.ndarray, members: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each object's score for each class, by a ridge regression that has not seen its fold."""
    spreads = values.std(axis=0)
    values = (values - values.mean(axis=0))[:, spreads > 1e-5] / spreads[spreads > 1e-5]
    scores = np.zeros(members.shape)
    if not values.size:
        return scores
    width = values.shape[1]
    if len(values) < width:  # The objects span fewer dimensions. In those the scores are the same, and cost less.
        values = np.linalg.qr(values.T)[1].T
    gram, ridge = values.T @ values, width * np.eye(values.shape[1], dtype=values.dtype)
    for fold in np.unique(folds):
        own, rest = values[folds == fold], members[folds != fold].astype(values.dtype)
        targets = values[folds != fold].T @ (rest - rest.mean(axis=0))
        scores[folds == fold] = own @ linalg.cho_solve(linalg.cho_factor(gram - own.T @ own + ridge), targets)
    return scores


@dataclasses.dataclass(frozen=True)
class _Split:
    """Held-out scores from what a transform changes in a descriptor, and from what it keeps."""

    changed: np.ndarray
    kept: np.ndarray


class Orientations:
    """A sample of the objects in a training split with classes, boxes or masks.

    Args:
        kind: Which of those labels to go by.
        groups: A number for each example. Copies of a picture share one, and count once.
    """

    def __init__(self, examples: Examples, kind: Kind, groups: Sequence[int] | None = None) -> None:
        longest = np.median(np.maximum(examples.summary.heights, examples.summary.widths)) if len(examples) else 0
        side = int(np.clip(longest // 8 * 8, 16, _IMAGE_SIDE))
        self._objects: list[_Object] = []
        sources: list[int] = []
        counts: collections.Counter[int] = collections.Counter()
        for number, index in enumerate(_sample(examples)):
            with contextlib.suppress(BadFileError):  # Training names it.
                example = examples.mapped(index)
                for each in _objects({name: example[name] for name in ("image", *kind.label_fields)}, side, counts):
                    self._objects.append(each)
                    sources.append(index)
                    counts.update(each.labels)
            if len(sources) >= _MOST_OBJECTS or (number >= _MOST_SCENES and self._has_places):
                break
        # Frames of one clip may be all that there is.
        if groups is not None and len({groups[index] for index in sources}) >= 4 * _LEAST_GROUPS:
            sources = [groups[index] for index in sources]
        # Each class is dealt out evenly among the folds, a group at a time.
        dealt: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)
        folds: dict[int, int] = {}
        for source, each in zip(sources, self._objects, strict=True):
            if source not in folds:
                folds[source] = next(dealt[each.labels]) % _FOLDS
        self._groups, self._folds = np.array(sources, int), np.array([folds[source] for source in sources], int)
        self._classes = sorted(counts)
        self._members = np.zeros((len(sources), len(counts)), bool)
        for row, each in zip(self._members, self._objects, strict=True):
            row[np.searchsorted(self._classes, each.labels)] = True
        self._common = [at for at, has in enumerate(self._members.T) if len(set(self._groups[has])) >= _LEAST_GROUPS]
        self._descriptors, self._split = functools.cache(self._describe), functools.cache(self._score)

    @property
    def _has_places(self) -> bool:
        return bool(self._objects) and self._objects[0].place is not None

    @property
    def _cues(self) -> tuple[str, ...]:
        return ("position", "appearance") if self._has_places else ("appearance",)

    def _describe(self, cue: str, arrangement: tuple[bool, bool, bool]) -> np.ndarray:
        flip = Flip(*arrangement)
        if cue == "position":
            centres, middles = flip.points(np.array([each.place for each in self._objects])).swapaxes(0, 1) - 0.5
            return np.concatenate([centres, centres - middles], axis=1)
        crops = np.stack([flip.pixels(each.crop) for each in self._objects])
        shapes = [_appearance(crops[start : start + _AT_ONCE]) for start in range(0, len(crops), _AT_ONCE)]
        return np.concatenate(shapes)

    def _score(self, cue: str, orbit: Orbit) -> _Split:
        kept = np.mean([self._descriptors(cue, arrangement) for arrangement in orbit], axis=0)
        changed = self._descriptors(cue, _SAME) - kept
        if cue == "appearance":
            # Repeated, or a few bands would count for nothing beside hundreds of edges.
            colours = np.array([each.colour for each in self._objects], np.float32)
            kept = np.concatenate([kept, np.tile(colours, max(1, 64 // colours.shape[1]))], axis=1)
        return _Split(*(_held_out_scores(values, self._members, self._folds) for values in (changed, kept)))

    def _auc(self, scores: np.ndarray, first: int, second: int) -> tuple[float, float]:
        """How well scores tell two classes apart, and by how many standard errors that is better than chance."""
        has, other = self._members[:, first], self._members[:, second]
        sides = [has & ~other, other & ~has]
        one, two = (len(set(self._groups[side])) for side in sides)
        if min(one, two) < _LEAST_GROUPS:
            return 0.5, 0.0
        ours, theirs = (scores[side, first] - scores[side, second] for side in sides)
        auc = float(np.sign(ours[:, None] - theirs).mean() + 1) / 2
        return auc, (auc - 0.5) / np.sqrt((one + two + 1) / (12 * one * two)) / _WIDENING

    def _likeliest(self, pairs: list[tuple[int, int]], split: _Split) -> list[tuple[int, int]]:
        means = self._members.T @ (split.changed - split.kept / 2) / self._members.sum(axis=0)[:, None]
        gaps = np.diag(means)[:, None] - means
        return sorted(pairs, key=lambda pair: -gaps[pair] - gaps[pair[::-1]])[:_MOST_PAIRS]

    def mixed_up(self, orbit: Orbit, leaving_out: Collection[int] = ()) -> Finding | None:
        """The two classes that the transform mixes up most plainly, if any."""
        common = [at for at in self._common if self._classes[at] not in leaving_out]
        if not (pairs := list(itertools.combinations(common, 2))):
            return None
        needed = -special.ndtri(_FALSE_ALARMS / len(pairs))
        for cue in self._cues:
            split, found = self._split(cue, orbit), []
            for first, second in self._likeliest(pairs, split):
                auc, surprise = self._auc(split.changed, first, second)
                least = _LEAST_POSITION_AUC if cue == "position" else _LEAST_APPEARANCE_AUC
                if surprise >= needed and auc >= least:
                    # For a position, this only ranks the pairs: those that look alike are the ones to name.
                    kept = self._auc(self._split("appearance", orbit).kept, first, second)[0]
                    if cue == "position" or 1 - auc < _MOST_ERROR_RATIO * (1 - kept):
                        found.append((auc - kept / 2, Finding((self._classes[first], self._classes[second]), cue, auc)))
            if found:
                return max(found)[1]
        return None

    def unlike(self, orbit: Orbit, pair: tuple[int, int]) -> Finding | None:
        """Evidence that one class is not the other's mirror image, as the heart's left and right ventricles are not."""
        if not set(pair) <= {self._classes[at] for at in self._common}:
            return None
        first, second = map(self._classes.index, pair)
        splits = [self._split(cue, orbit) for cue in self._cues]
        auc, surprise = self._auc(splits[-1].kept, first, second)
        by_side = max(self._auc(split.changed, first, second)[0] for split in splits)
        is_unlike = surprise >= -special.ndtri(_FALSE_ALARMS) and auc >= min(_UNLIKE_AUC, by_side)
        return Finding(pair, "appearance", auc) if is_unlike else None
