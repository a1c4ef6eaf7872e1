"""The slots of a head with no anchors, one for each cell of each level, and the boxes that each may learn."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from official_ext.tasks import Example
from official_ext.tasks.detection import assign
from official_ext.tasks.detection.grid import LEVELS, Grid

if TYPE_CHECKING:
    import tensorflow as tf

NO_SLOT = -1

# In cells, from a slot's centre to a side of its box. Below zero, so that a box may lie between two centres.
_NEAREST, _FARTHEST = -0.5, 24.0
# Bins are evenly spaced in log(distance + this), so that their error is in proportion to the box.
_KNEE = 2.5
# A box's candidates are among the cells of this square about its centre, on each level that suits it.
_WINDOW = 4
CANDIDATES = len(LEVELS) * _WINDOW**2
_FEWEST_CELLS, _USUAL_CELLS, _MOST_CELLS = 1.5, 4.0, 12.0
_SMALLEST_SIDE = 1e-3


@dataclasses.dataclass(frozen=True)
class PointGrid(Grid):
    """A slot gives the distance to each side of its box as a distribution over `bins` values (Li et al., 2020)."""

    bins: int

    @classmethod
    def with_bins(cls, size: Sequence[int], bins: int) -> "PointGrid":
        return cls((size[0], size[1]), np.ones((len(LEVELS), 1, 2), np.float32), bins)

    @functools.cached_property
    def slot_strides(self) -> np.ndarray:
        return self.strides[self.slot_levels].astype(np.float32)

    @property
    def _bin_width(self) -> float:
        return math.log((_FARTHEST + _KNEE) / (_NEAREST + _KNEE)) / (self.bins - 1)

    def decode(self, logits: "tf.Tensor") -> "list[tf.Tensor]":
        """[batch, slots, 4 * bins] logits as the centre's y and x, the height and the width, each [batch, slots]."""
        import tensorflow as tf  # Here, because the example pipeline holds a grid.

        shares = tf.nn.softmax(tf.reshape(logits, [-1, self.bins]))
        logs = tf.reduce_sum(shares * (np.arange(self.bins, dtype=np.float32) * self._bin_width), axis=1)
        cells = tf.reshape(tf.exp(logs) * (_NEAREST + _KNEE) - _KNEE, [logits.shape[0] or -1, int(self.starts[-1]), 4])
        up, left, down, right = (each * self.slot_strides for each in tf.unstack(cells, 4, axis=-1))
        y, x = self.slot_centres.T
        sides = [tf.maximum(each, _SMALLEST_SIDE) for each in (up + down, left + right)]
        return [(down - up) / 2 + y, (right - left) / 2 + x, *sides]

    def encode(self, boxes: "Sequence[tf.Tensor]") -> "tf.Tensor":
        """The inverse: [batch, slots, 4], the fractional bin of the top, left, bottom and right."""
        import tensorflow as tf

        y, x, height, width = boxes
        down, across = y - self.slot_centres[:, 0], x - self.slot_centres[:, 1]
        pixels = [height / 2 - down, width / 2 - across, height / 2 + down, width / 2 + across]
        cells = tf.clip_by_value(tf.stack([each / self.slot_strides for each in pixels], -1), _NEAREST, _FARTHEST)
        return tf.math.log((cells + _KNEE) / (_NEAREST + _KNEE)) / self._bin_width


def _claims(grid: PointGrid, centres: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each claim's box, slot and cost. A box claims the cells in it that are nearest its centre."""
    across = np.sqrt(sides.prod(axis=1))[:, None] / grid.strides
    is_in_reach = sides.max(axis=1)[:, None] / 2 + _WINDOW / 2 * grid.strides <= _FARTHEST * grid.strides
    fine_enough, coarse_enough = across >= _FEWEST_CELLS, (across <= _MOST_CELLS) & is_in_reach
    fine_enough[:, 0] = coarse_enough[:, -1] = True
    suits = fine_enough & coarse_enough
    # A long, thin box is too fine for every level that reaches its ends.
    suits[np.arange(len(sides)), coarse_enough.argmax(axis=1)] |= ~suits.any(axis=1)
    box, level = np.nonzero(suits)
    stride, shape = grid.strides[level, None, None], grid.shapes[level, None]
    position = centres[box, None] / stride - 0.5
    cells = np.floor(position).astype(np.int64) + np.indices((_WINDOW, _WINDOW)).reshape(2, -1).T - (_WINDOW // 2 - 1)
    # Half a cell at least, so that the nearest cell is always in.
    offsets = np.abs(cells - position) / np.maximum(sides[box, None] / 2 / stride, 0.5)
    is_in = ((offsets <= 1) & (cells >= 0) & (cells < shape)).all(axis=2)
    slot = grid.starts[level, None] + cells[..., 0] * shape[..., 1] + cells[..., 1]
    cost = np.linalg.norm(offsets, axis=2) + np.abs(np.log(across[box, level, None] / _USUAL_CELLS))
    return np.broadcast_to(box[:, None], slot.shape)[is_in], slot[is_in], cost[is_in]


def targets(grid: PointGrid, boxes: np.ndarray, classes: np.ndarray, is_crowd: np.ndarray, max_boxes: int) -> Example:
    """The labels of one example, whose boxes are in input pixels. The loss picks among each box's candidates.

    Returns:
        slot_classes, slot_boxes, box_counts: As `assign.targets` gives them, for the box that a slot is a candidate of.
        box_slots: [boxes, CANDIDATES], each box's candidates, filled up with NO_SLOT.
        slot_rows: [slots], the row of `box_slots` that lists the slot; 0 if none does.
    """
    count = int(grid.starts[-1])
    objects = np.flatnonzero(~is_crowd)
    centres = (boxes[objects, :2] + boxes[objects, 2:]) / 2
    sides = np.maximum(boxes[objects, 2:] - boxes[objects, :2], _SMALLEST_SIDE)
    box, slot, cost = _claims(grid, centres, sides)
    slots, owners = assign.owners(box, slot, cost, len(objects))
    by_box = np.argsort(owners, kind="stable")
    slots, owners = slots[by_box], owners[by_box]
    _, firsts, rows = np.unique(owners, return_index=True, return_inverse=True)
    columns, is_listed = np.arange(len(slots)) - firsts[rows], rows < max_boxes
    # Boxes past the limit are not background.
    ignored = np.concatenate([boxes[is_crowd], boxes[objects[owners[firsts[max_boxes:]]]]])
    slots, owners, rows, columns = (each[is_listed] for each in (slots, owners, rows, columns))
    box_slots = np.full((min(max_boxes, count), CANDIDATES), NO_SLOT, np.int32)
    slot_rows = np.zeros(count, np.int32)
    box_slots[rows, columns], slot_rows[slots] = slots, rows
    labels = assign.slot_labels(grid, slots, owners, np.hstack([centres, sides]), classes[objects], ignored)
    return {**labels, "box_slots": box_slots, "slot_rows": slot_rows}
