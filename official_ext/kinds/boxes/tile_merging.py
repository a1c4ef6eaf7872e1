"""One image's detections from those of overlapping tiles: one box for each object, however it was cut.

Detections of different tiles are first grouped by object. Each group gives one box, score and value of each field.
Boxes are held as top, left, -bottom and -right in the image's pixels, so that on every side more means inwards.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.common.errors import UserError
from official_ext.kinds.boxes import matching
from official_ext.kinds.fields import Arrays
from official_ext.kinds.instances import FieldKind, Instances
from official_ext.kinds.transforms import Projective
from official_ext.kinds.windows import TileMerger, Windows

# Suppression across classes: a box whose IoU with a stronger one of a rival class is above this keeps that share of
# its score. It falls under any threshold, but unlike a dropped box it still counts in AP when it was the right one.
RIVALS_IOU, RIVALS_SHARE = 0.6, 0.05

_INWARDS = np.array([1, 1, -1, -1])
# A box that ends within this share of a tile's side from its edge may go on beyond it.
_EDGE_MARGIN = 0.02
_LEAST_OVERLAP = 0.5
# A detection with under this share of its group's best score does not shape the box.
_LEAST_SCORE_SHARE = 0.3
# A box that no edge cuts stands for the object if it holds this share of all that was found of it.
_LEAST_COVER = 0.6
_MOST_PAIRS_AT_ONCE = 1 << 18

# For pairs of rows, and the part of the image that each pair's tiles share: as `FieldKind.overlaps`.
Overlaps = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray | None]


class _Found(NamedTuple):
    """`is_cut` [n, 4] marks the sides that lie at an edge of their tile, where the image goes on."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    tiles: np.ndarray
    is_cut: np.ndarray


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((-boxes[..., :2] - boxes[..., 2:]).clip(0).prod(axis=-1))


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _neighbours(windows: Windows) -> Iterator[tuple[int, int]]:
    """Each pair of windows that overlap, once."""
    rows, columns = (
        np.argwhere(np.abs(windows.starts(axis)[:, None] - windows.starts(axis)) < windows.size[axis]).tolist()
        for axis in (0, 1)
    )
    for (row, other_row), (column, other_column) in itertools.product(rows, columns):
        if (row, column) < (other_row, other_column):
            yield row * len(windows.lefts) + column, other_row * len(windows.lefts) + other_column


def _likeness(
    found: _Found, frames: np.ndarray, first: np.ndarray, second: np.ndarray, overlaps: Overlaps
) -> np.ndarray:
    """For pairs of rows, the IoU once each is cut where the other is; 0 if they are not one object."""
    one, other, cuts, other_cuts = found.boxes[first], found.boxes[second], found.is_cut[first], found.is_cut[second]
    both = np.maximum(one, other)
    shared, area, other_area = map(_areas, (both, np.where(other_cuts, both, one), np.where(cuts, both, other)))
    meet = np.flatnonzero(shared)
    in_both_tiles = np.abs(np.maximum(frames[found.tiles[first[meet]]], frames[found.tiles[second[meet]]]))
    if (own := overlaps(first[meet], second[meet], in_both_tiles)) is not None:
        shared[meet], area[meet], other_area[meet] = own
    iou = _share(shared, area + other_area - shared)
    # Two parts of one large object meet in the overlap, but one may be much the wider.
    are_parts = (cuts & (other < frames[found.tiles[first]])).any(axis=1)
    are_parts &= (other_cuts & (one < frames[found.tiles[second]])).any(axis=1)
    return np.where(np.where(are_parts, _share(shared, np.minimum(area, other_area)), iou) >= _LEAST_OVERLAP, iou, 0)


def _links(found: _Found, frames: np.ndarray, windows: Windows, overlaps: Overlaps) -> list[list[int]]:
    """The pairs of rows that may be one object, the likeliest first."""
    bounds = np.searchsorted(found.tiles, np.arange(len(windows) + 1))

    def reaching(tile: int, other: int) -> np.ndarray:
        rows = np.arange(bounds[tile], bounds[tile + 1])
        return rows[_areas(np.maximum(found.boxes[rows], frames[other])) > 0]

    pairs, strengths = [np.zeros((0, 2), int)], [np.zeros(0)]
    for tile, other in _neighbours(windows):
        rows, others = reaching(tile, other), reaching(other, tile)
        for part in np.array_split(rows, 1 + len(rows) * len(others) // _MOST_PAIRS_AT_ONCE):
            own, theirs = np.nonzero(found.classes[part, None] == found.classes[others])
            first, second = part[own], others[theirs]
            likeness = _likeness(found, frames, first, second, overlaps)
            pairs.append(np.stack([first, second], axis=1)[likeness > 0])
            strengths.append((likeness * np.sqrt(np.abs(found.scores[first] * found.scores[second])))[likeness > 0])
    return list(np.concatenate(pairs)[np.argsort(-np.concatenate(strengths), kind="stable")].tolist())


def _groups(tiles: list[int], links: list[list[int]]) -> np.ndarray:
    """Each row's group, counted from 0. What one tile tells apart stays apart."""
    groups = list(range(len(tiles)))
    rows_by_tile = [{tile: row} for row, tile in enumerate(tiles)]
    for first, second in links:
        kept, joining = groups[first], groups[second]
        if rows_by_tile[kept].keys().isdisjoint(rows_by_tile[joining]):
            rows_by_tile[kept].update(rows_by_tile[joining])
            for row in rows_by_tile[joining].values():
                groups[row] = kept
    return np.unique(np.array(groups, int), return_inverse=True)[1]


def _views(boxes: np.ndarray, windows: Windows, axis: int) -> np.ndarray:
    """[boxes, rows or columns of windows]: how far each box stays from their edges; 0 unless it is well inside."""
    starts, side = windows.starts(axis), windows.size[axis]
    before = np.where(starts > 0, boxes[:, axis, None] - starts, np.inf)
    after = np.where(starts + side < windows.image_size[axis], boxes[:, axis + 2, None] + starts + side, np.inf)
    return np.asarray((np.minimum(before, after) - _EDGE_MARGIN / 2 * side).clip(0, side / 2))


def _fused(found: _Found, groups: np.ndarray, windows: Windows) -> tuple[np.ndarray, ...]:
    """Each group's box and score, whether a tile saw it whole, and each row's weight in its group.

    The score is 0 for a cut box where the tiles that saw it whole found nothing.
    """
    count, rows, places = groups.max(initial=-1) + 1, np.arange(len(groups)), divmod(found.tiles, len(windows.lefts))

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values, count)

    best, hulls = np.full(count, -np.inf), np.full((count, 4), np.inf)
    np.maximum.at(best, groups, found.scores)
    is_sure = found.scores >= np.minimum(best, _LEAST_SCORE_SHARE * best)[groups]
    np.minimum.at(hulls, groups[is_sure], found.boxes[is_sure])
    cover = _share(_areas(np.maximum(found.boxes, hulls[groups])), _areas(hulls)[groups])
    is_whole = ~found.is_cut.any(axis=1) & ((cover >= _LEAST_COVER) | (found.scores == best[groups]))
    own_view = np.prod([_views(found.boxes, windows, axis)[rows, places[axis]] for axis in (0, 1)], axis=0)
    votes = is_whole * own_view * found.scores
    means = np.stack([_share(summed(votes * side), summed(votes)) for side in found.boxes.T], axis=1)
    boxes = np.where(summed(votes)[:, None] > 0, means, hulls)

    # Every tile that holds the whole box has a say in its score, also one that found nothing there.
    down, across = (_views(boxes, windows, axis) for axis in (0, 1))
    says, all_says = down[groups, places[0]] * across[groups, places[1]], down.sum(axis=1) * across.sum(axis=1)
    parts = is_sure * _areas(found.boxes)
    by_parts = _share(summed(parts * found.scores), summed(parts))
    scores = np.where(all_says > 0, _share(summed(says * found.scores), all_says), by_parts)
    was_whole = summed(votes) > 0
    return boxes, scores, was_whole, np.where(was_whole[groups], votes, parts * found.scores)


class BoxMerger(TileMerger):
    """The result has a row for each object, best first, with no limit on their number.

    `overlapping_classes` and `fields` are as in `Boxes`.
    """

    def __init__(
        self,
        windows: Windows,
        overlapping_classes: Sequence[Sequence[int]] | None = None,
        fields: Sequence[FieldKind] = (),
    ) -> None:
        super().__init__(windows)
        self._fields, self._telling = fields, matching.telling_field(fields)
        self._overlapping = None if overlapping_classes is None else set(map(frozenset, overlapping_classes))
        corners = np.array(list(itertools.product(windows.tops, windows.lefts)))
        self._frames = np.concatenate([corners, corners + windows.size], axis=1) * _INWARDS
        self._parts: list[_Found] = []
        self._objects: list[Instances] = []

    def _overlaps(self, values: np.ndarray, first: np.ndarray, second: np.ndarray, within: np.ndarray) -> Any:
        return self._telling.overlaps(values[first], values[second], within / np.tile(self.windows.image_size, 2))

    def _shares(self, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """How much of its score each detection keeps beside its rivals. `values` are the telling field's."""
        shares, order = np.ones(len(scores), scores.dtype), np.argsort(-scores, kind="stable")
        if self._overlapping is not None:
            pairs = order[matching.overlapping(boxes[order], self._telling, values[order], RIVALS_IOU)]
            pairs = pairs[classes[pairs[:, 0]] != classes[pairs[:, 1]]]
            are_rivals = [frozenset(pair) not in self._overlapping for pair in classes[pairs].tolist()]
            shares[pairs[np.array(are_rivals, bool), 1]] = RIVALS_SHARE
        return shares

    def add(self, number: int, outputs: Arrays) -> None:
        objects, tile = matching.detections(outputs, further=self._fields), self.windows[number]
        if unknown := set(matching.names_by_detection(outputs)) - {kind.output_name for kind in objects.kinds.values()}:
            raise UserError(
                f"Tiles cannot merge the output '{min(unknown)}', whose kind is unknown. Declare it in the task's"
                " `output_kinds`, as in kinds.Boxes(fields=[...]), and pass --import with the file that registers it."
            )
        self._objects.append(objects.warp(Projective.into(self.windows.image_size, tile.top, tile.left, *tile.size)))
        fractions, scores, classes = objects["boxes"], objects["scores"], objects["classes"]
        # Tiles may disagree on an object's class, so the contest is undone here and held again on the merged boxes.
        shares = self._shares(fractions, scores, classes, objects[self._telling.name])
        scores = (scores / shares).clip(max=scores.max(initial=0))
        frame, sides = self._frames[number], np.tile(self.windows.size, 2)
        boxes = (fractions.astype(np.float64).clip(0, 1) * sides + np.tile(frame[:2], 2)) * _INWARDS
        image_goes_on = frame > np.array([0, 0, *self.windows.image_size]) * _INWARDS
        is_cut = image_goes_on & (boxes - frame < _EDGE_MARGIN * sides)
        self._parts.append(_Found(boxes, scores, classes, np.full(len(boxes), number), is_cut))

    def result(self) -> Arrays:
        found = _Found(*map(np.concatenate, zip(*self._parts, strict=True)))
        objects = Instances.concatenate(self._objects)
        overlaps = functools.partial(self._overlaps, objects[self._telling.name])
        groups = _groups(found.tiles.tolist(), _links(found, self._frames, self.windows, overlaps))
        boxes, scores, was_whole, weights = _fused(found, groups, self.windows)
        classes = np.zeros(len(scores), found.classes.dtype)
        classes[groups] = found.classes
        kept = np.flatnonzero(scores > 0)
        further = self._further_fields(objects, groups, kept, was_whole, weights)
        boxes, scores, classes = boxes[kept], scores[kept], classes[kept]
        scores = scores * self._shares(np.abs(boxes), scores, classes, further.get(self._telling.output_name, boxes))
        order = np.argsort(-scores, kind="stable")
        return {
            "detection_boxes": (np.abs(boxes[order]) / np.tile(self.windows.image_size, 2)).astype(np.float32),
            "detection_scores": scores[order].astype(np.float32),
            "detection_classes": classes[order],
            "num_detections": np.array(len(order), np.int32),
            **{name: values[order] for name, values in further.items()},
        }

    def _further_fields(
        self, objects: Instances, groups: np.ndarray, kept: np.ndarray, was_whole: np.ndarray, weights: np.ndarray
    ) -> Arrays:
        """Their merged values for the `kept` groups."""
        members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
        merged = {}
        for kind in self._fields:
            views = ((objects[kind.name][members[group]], weights[members[group]]) for group in kept)
            values = [
                kind.merge(*own) if is_whole else kind.join(*own, self.windows.image_size)
                for own, is_whole in zip(views, was_whole[kept], strict=True)
            ]
            merged[kind.output_name] = np.stack(values) if values else objects[kind.name][:0]
        return merged
