"""Decides which slots learn which box."""

import numpy as np

from official_ext.tasks import Example
from official_ext.tasks.detection.grid import REACH, Grid

BACKGROUND, IGNORED = -1, -2

_NEIGHBOURS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
# A level places a box that is smaller than this badly, yet with confidence. So it is left to the finer levels.
_FEWEST_CELLS_ACROSS = 1.75
_SMALLEST_SIDE = 1e-3
_LAST_RESORT = 100


def _matches(grid: Grid, sides: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of a box and an anchor that suits it, and their misfit. A box that none suits takes the nearest."""
    heights, widths = np.log(sides.T[:, :, None] / grid.anchors.reshape(-1, 2).T[:, None])
    out_of_reach = np.maximum(heights, widths) >= np.log(REACH)
    misfit = np.maximum(np.abs(heights), np.abs(widths)) + _LAST_RESORT * out_of_reach
    least_areas = (_FEWEST_CELLS_ACROSS * grid.strides) ** 2
    least_areas[0] = 0
    resolved = sides[:, :1] * sides[:, 1:] >= least_areas.repeat(grid.anchors.shape[1])
    suits = (misfit <= np.log(threshold)) & resolved
    suits[np.arange(len(sides)), misfit.argmin(axis=1)] |= ~suits.any(axis=1)
    box, anchor = np.nonzero(suits)
    return box, anchor, misfit[box, anchor]


def _claims(grid: Grid, centres: np.ndarray, sides: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
    """Each claim's box, slot and cost. For each of its anchors, a box claims the four cells nearest its centre."""
    box, anchor, misfit = _matches(grid, sides, threshold)
    per_level = grid.anchors.shape[1]
    level, own = np.divmod(anchor, per_level)
    position, shape = centres[box].T / grid.strides[level] - 0.5, grid.shapes[level].T
    # At the edge of the grid a cell is claimed twice, which does no harm.
    cells = np.minimum(np.maximum(np.floor(position).astype(np.int64) + _NEIGHBOURS, 0), shape - 1)
    slot = grid.starts[level] + (cells[:, 0] * shape[1] + cells[:, 1]) * per_level + own
    cost = misfit + np.abs(cells - position).sum(axis=1)
    return np.concatenate([box] * len(_NEIGHBOURS)), slot.ravel(), cost.ravel()


def owners(box: np.ndarray, slot: np.ndarray, cost: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The claimed slots and their boxes. The cheapest claim wins, but a box with none takes one that is spare."""
    order = np.argsort(cost, kind="stable")
    box, slot = box[order], slot[order]
    slots, first = np.unique(slot, return_index=True)
    winners = box[first]
    held = np.bincount(winners, minlength=count)
    for poor in np.flatnonzero(held == 0):
        wanted = np.searchsorted(slots, slot[box == poor])
        spare = wanted[held[winners[wanted]] > 1]
        if len(spare):
            held[winners[spare[0]]] -= 1
            winners[spare[0]], held[poor] = poor, 1
    return slots, winners


def slot_labels(
    grid: Grid, slots: np.ndarray, winners: np.ndarray, boxes: np.ndarray, classes: np.ndarray, ignored: np.ndarray
) -> Example:
    """What `targets` returns, from `owners`' result. `boxes` are centres and sides, and the `ignored` are corners."""
    slot_classes = np.full(grid.starts[-1], BACKGROUND, np.int32)
    slot_boxes = np.ones((4, grid.starts[-1]), np.float32)
    for crowd in ignored:
        slot_classes[((grid.slot_centres >= crowd[:2]) & (grid.slot_centres <= crowd[2:])).all(axis=1)] = IGNORED
    slot_classes[slots], slot_boxes[:, slots] = classes[winners], boxes[winners].T
    counts = np.array([len(boxes) - np.count_nonzero(np.bincount(winners)), len(boxes)], np.float32)
    return {"slot_classes": slot_classes, "slot_boxes": slot_boxes, "box_counts": counts}


def targets(grid: Grid, boxes: np.ndarray, classes: np.ndarray, is_crowd: np.ndarray, threshold: float) -> Example:
    """The labels of one example, whose boxes are in input pixels. There is no limit on their number.

    Returns:
        slot_classes: [slots], a class, BACKGROUND, or IGNORED within a crowd.
        slot_boxes: [4, slots], the centre's y and x, the height and the width; ones where there is no box.
        box_counts: The objects that found no slot, and all objects.
    """
    crowds, boxes, classes = boxes[is_crowd], boxes[~is_crowd], classes[~is_crowd]
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], _SMALLEST_SIDE)
    box, slot, cost = _claims(grid, centres, sides, threshold)
    slots, winners = owners(box, slot, cost, len(boxes))
    return slot_labels(grid, slots, winners, np.hstack([centres, sides]), classes, crowds)
