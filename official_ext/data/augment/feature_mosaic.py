"""Mosaics of stored views. The image, the objects and the backbone's maps are cut and zoomed together.

Nothing is mirrored: a cell's features say on which side of it an edge lies, and would then be wrong.
"""

import dataclasses
import functools
import itertools
from typing import Any

import cv2
import numpy as np

from official_ext.data.augment import mosaic
from official_ext.data.cache.features import PREFIX
from official_ext.data.sampling import Draw
from official_ext.data.source import Example
from official_ext.kinds import Declared, Instances, Projective, Transform, box_geometry, placements
from official_ext.kinds.dispatch import boxes_kind, placeless_labels
from official_ext.kinds.instances import IS_CROWD

_MEETING_RANGE = (0.3, 0.7)
# The other pieces are cut anywhere, so that the background is learned too.
_SHARE_AT_OBJECTS = 0.8
# Zooming blurs features, so the other pieces keep them as the backbone gave them.
_SHARE_ZOOMED = 0.5
_MOST_STRETCH = 0.1


@dataclasses.dataclass(frozen=True)
class Piece:
    """A window of a view, and its place in the mosaic. Each pair is (y, x), in fractions of a view."""

    start: np.ndarray
    end: np.ndarray
    origin: np.ndarray
    zoom: np.ndarray

    def cells(self, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], np.ndarray]:
        """Its part of an array of `shape`, and the index in the view's array that the first of those cells shows."""
        counts = np.array(shape[:2])
        first, last = np.rint([self.start * counts, self.end * counts]).astype(int)
        source = self.origin * counts + (first + 0.5 - self.start * counts) / self.zoom - 0.5
        return tuple(map(slice, first, last)), source.round(6)


def _piece(view: Example, start: np.ndarray, end: np.ndarray, grid: np.ndarray, config: Any, rng: Any) -> Piece:
    is_zoomed = rng.random() < _SHARE_ZOOMED and tuple(config.cached_scale) != (1, 1)
    logs = rng.uniform(*np.log(sorted(config.cached_scale))) + rng.uniform(-_MOST_STRETCH, _MOST_STRETCH, 2) / 2
    zoom = np.maximum(np.exp(logs * is_zoomed), end - start)
    window, objects = (end - start) / zoom, np.flatnonzero(~view["is_crowd"])
    origin = rng.random(2) * (1 - window)
    if len(objects) and rng.random() < _SHARE_AT_OBJECTS:
        # A class first, so that one shark among forty fish is seen as often as they are.
        classes = view["classes"][objects]
        box = view["boxes"][rng.choice(objects[classes == rng.choice(np.unique(classes))])]
        origin = (box[:2] + rng.random(2) * (box[2:] - window - box[:2])).clip(0, 1 - window)
    return Piece(start, end, origin if is_zoomed else np.rint(origin * grid) / grid, zoom)


def _resampled(maps: np.ndarray, first: np.ndarray, zoom: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Bilinear. OpenCV takes neither float16 nor so many channels."""
    places = [(first[axis] + np.arange(shape[axis]) / zoom[axis]).clip(0, maps.shape[axis] - 1) for axis in (0, 1)]
    maps = maps[tuple(slice(int(each[0]), int(np.ceil(each[-1])) + 1) for each in places)]
    for axis, each in enumerate(places):
        below, share = np.divmod(each - int(each[0]), 1)
        if share.any() or maps.shape[axis] != len(each):
            maps = maps.astype(np.float32, copy=False)
            low, high = (maps.take(below.astype(int) + step, axis, mode="clip") for step in (0, 1))
            high -= low
            high *= share.astype(np.float32).reshape(-1, *[1] * (2 - axis))
            maps = np.add(low, high, out=low)
    return maps


def _paste(canvas: Example, view: Example, piece: Piece) -> None:
    for name, whole in canvas.items():
        where, first = piece.cells(whole.shape)
        part = whole[where]
        if not part.size:
            continue
        if name == "image":
            matrix = np.array([[1 / piece.zoom[1], 0, first[1]], [0, 1 / piece.zoom[0], first[0]]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            part[:] = cv2.warpAffine(view[name], matrix, part.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)
        else:
            part[:] = _resampled(view[name], first, piece.zoom, part.shape)


@dataclasses.dataclass
class _Zoom(Transform):
    """A place (y, x) goes to (place - origin) * zoom / extent + start, in an image of the same `size`."""

    size: tuple[int, ...]
    origin: np.ndarray
    zoom: np.ndarray
    extent: np.ndarray
    start: np.ndarray

    @property
    def _placing(self) -> Projective:
        sides = self.zoom / self.extent * self.size
        return Projective.into(self.size, *(self.start * self.size - self.origin * sides), *sides)

    @property
    def matrix(self) -> np.ndarray:
        return self._placing.matrix

    def pixels(self, values: np.ndarray, fill: float) -> np.ndarray:
        return self._placing.pixels(values, fill)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        # Not by the matrix, which rounds otherwise: a stored run must resume with the same bits.
        return ((boxes.reshape(-1, 2, 2) - self.origin) * self.zoom / self.extent + self.start).reshape(-1, 4)


def _zooms(piece: Piece, size: tuple[int, ...]) -> tuple[_Zoom, _Zoom]:
    """From the view to the piece's window, and from that to the mosaic."""
    extent, zeros, ones = piece.end - piece.start, np.zeros(2), np.ones(2)
    return _Zoom(size, piece.origin, piece.zoom, extent, zeros), _Zoom(size, zeros, extent, ones, piece.start)


def _objects_in(piece: Piece, objects: Instances, size: tuple[int, ...], min_visibility: float) -> Instances:
    """An object with too little in view becomes a crowd: its features still show it, so it is not background."""
    cut, paste = _zooms(piece, size)
    within = objects.warp(cut)
    seen, is_enough = box_geometry.visible(within["boxes"], min_visibility, False)
    within = within.with_field(IS_CROWD, within.is_crowd | ~is_enough)[box_geometry.areas(seen) > 0]
    return within.clip().warp(paste)


def augment(example: Example, config: Any, draw: Draw, kinds: Declared = None) -> Example:
    """A stored view, or a mosaic of it and three others. `config` has the attributes of `task.augmentation`."""
    rng, maps = draw.rng, [name for name in example if name.startswith(PREFIX)]
    if draw.progress < config.mosaic_until and rng.random() < config.mosaic:
        # The pieces meet between the coarsest map's cells.
        grid = np.min([example[name].shape[:2] for name in maps], axis=0)
        edges = np.array([[0, 0], np.rint(rng.uniform(*_MEETING_RANGE, 2) * grid) / grid, [1, 1]])
        canvas, parts, placed = {name: np.empty_like(example[name]) for name in ("image", *maps)}, [], []
        kind, size = boxes_kind(kinds), example["image"].shape[:2]
        views = [example, draw.partner(), draw.partner(), draw.partner()]
        for view, (row, column) in zip(views, rng.permutation([*itertools.product((0, 1), (0, 1))]), strict=True):
            start, end = edges[[row, column], [0, 1]], edges[[row + 1, column + 1], [0, 1]]
            if (end > start).all():
                piece = _piece(view, start, end, grid, config, rng)
                _paste(canvas, view, piece)
                parts.append(_objects_in(piece, kind.instances(view), size, config.min_visibility))
                placed.append(functools.reduce(placements.moved, _zooms(piece, size), view))
        objects = Instances.concatenate(parts).clip()
        example = {**placeless_labels(example, kinds, [*maps, *objects.arrays]), **canvas, **objects.arrays}
        example |= placements.joined(placed)
    return {**example, "image": mosaic.recoloured(example["image"], config, rng)}
