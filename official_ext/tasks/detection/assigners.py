"""Label assignment: which slots learn which object, with anchors and without. It needs no TensorFlow."""

import numpy as np

from official_ext.data.source import Example
from official_ext.kinds import Instances
from official_ext.tasks.detection.grid import FARTHEST, REACH, SMALLEST_SIDE, Grid, PointGrid

BACKGROUND, IGNORED = -1, -2
NO_SLOT = NO_OBJECT = -1

# With anchors.
_NEIGHBOURS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
# A level places a box that is smaller than this badly, yet with confidence. So it is left to the finer levels.
_FEWEST_CELLS_ACROSS = 1.75
_LAST_RESORT = 100

# Without. A box's candidates are among the cells of this square about its centre, on each level that suits it.
_WINDOW = 4
_FEWEST_CELLS, _USUAL_CELLS, _MOST_CELLS = 1.5, 4.0, 12.0
_THINNEST_CELLS = 0.9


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


def _anchor_claims(grid: Grid, centres: np.ndarray, sides: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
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


def _owners(box: np.ndarray, slot: np.ndarray, cost: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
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


def _slot_labels(
    grid: Grid,
    slots: np.ndarray,
    winners: np.ndarray,
    objects: np.ndarray,
    boxes: np.ndarray,
    classes: np.ndarray,
    ignored: np.ndarray,
) -> Example:
    """`boxes` are centres and sides, and `objects` their rows in the example. The `ignored` are corners."""
    slot_classes = np.full(grid.starts[-1], BACKGROUND, np.int32)
    slot_boxes = np.ones((4, grid.starts[-1]), np.float32)
    for crowd in ignored:
        slot_classes[((grid.slot_centres >= crowd[:2]) & (grid.slot_centres <= crowd[2:])).all(axis=1)] = IGNORED
    slot_classes[slots], slot_boxes[:, slots] = classes[winners], boxes[winners].T
    counts = np.array([len(boxes) - np.count_nonzero(np.bincount(winners)), len(boxes)], np.float32)
    slot_objects = np.full(grid.starts[-1], NO_OBJECT, np.int32)
    slot_objects[slots] = objects[winners]
    return {"slot_classes": slot_classes, "slot_boxes": slot_boxes, "slot_objects": slot_objects, "box_counts": counts}


def anchor_targets(
    grid: Grid, boxes: np.ndarray, classes: np.ndarray, is_crowd: np.ndarray, threshold: float
) -> Example:
    """The labels of one example, whose boxes are in input pixels. There is no limit on their number.

    Returns:
        slot_classes: [slots], a class, BACKGROUND, or IGNORED within a crowd.
        slot_boxes: [4, slots], the centre's y and x, the height and the width; ones where there is no box.
        slot_objects: [slots], a row of `boxes`, or NO_OBJECT. The further fields' labels are made from it.
        box_counts: The objects that found no slot, and all objects.
    """
    crowds, boxes, classes = boxes[is_crowd], boxes[~is_crowd], classes[~is_crowd]
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], SMALLEST_SIDE)
    box, slot, cost = _anchor_claims(grid, centres, sides, threshold)
    slots, winners = _owners(box, slot, cost, len(boxes))
    return _slot_labels(grid, slots, winners, np.flatnonzero(~is_crowd), np.hstack([centres, sides]), classes, crowds)


def most_candidates(levels: int) -> int:
    """The slots with no anchor that one box may have."""
    return levels * _WINDOW**2


def _point_claims(
    grid: PointGrid, centres: np.ndarray, sides: np.ndarray, rectangles: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """Each claim's box, slot and cost. A box claims the cells in it, or in its rectangle, nearest its centre."""
    centres, own_sides = (centres, sides) if rectangles is None else (rectangles[:, :2], rectangles[:, [3, 2]])
    across = np.sqrt(own_sides.prod(axis=1))[:, None] / grid.strides
    is_in_reach = sides.max(axis=1)[:, None] / 2 + _WINDOW / 2 * grid.strides <= FARTHEST * grid.strides
    fine_enough, coarse_enough = across >= _FEWEST_CELLS, (across <= _MOST_CELLS) & is_in_reach
    if rectangles is not None:  # A cell that is wider than a ship cannot tell it from the one beside it.
        fine_enough &= own_sides.min(axis=1)[:, None] >= _THINNEST_CELLS * grid.strides
    fine_enough[:, 0] = coarse_enough[:, -1] = True
    suits = fine_enough & coarse_enough
    # A long, thin box is too fine for every level that reaches its ends.
    suits[np.arange(len(sides)), coarse_enough.argmax(axis=1)] |= ~suits.any(axis=1)
    box, level = np.nonzero(suits)
    stride, shape = grid.strides[level, None, None], grid.shapes[level, None]
    position = centres[box, None] / stride - 0.5
    cells = np.floor(position).astype(np.int64) + np.indices((_WINDOW, _WINDOW)).reshape(2, -1).T - (_WINDOW // 2 - 1)
    # Half a cell at least, so that the nearest cell is always in.
    offsets, least = cells - position, 0.5
    if rectangles is not None:
        turned = (offsets @ [1j, 1]) * np.exp(-1j * rectangles[box, 4:])
        offsets, least = np.stack([turned.imag, turned.real], axis=2), 0.5 * (np.sqrt(2) + 1e-6)
    offsets = np.abs(offsets) / np.maximum(own_sides[box, None] / 2 / stride, least)
    is_in = ((offsets <= 1) & (cells >= 0) & (cells < shape)).all(axis=2)
    slot = grid.starts[level, None] + cells[..., 0] * shape[..., 1] + cells[..., 1]
    cost = np.linalg.norm(offsets, axis=2) + np.abs(np.log(across[box, level, None] / _USUAL_CELLS))
    return np.broadcast_to(box[:, None], slot.shape)[is_in], slot[is_in], cost[is_in]


def anchor_free_targets(
    grid: PointGrid,
    boxes: np.ndarray,
    classes: np.ndarray,
    is_crowd: np.ndarray,
    max_boxes: int,
    rectangles: np.ndarray | None = None,
) -> Example:
    """The labels of one example, whose boxes are in input pixels. The loss picks among each box's candidates.

    With `rectangles`, as `oriented_boxes.rectangles` gives them, an object's candidates lie in its own.

    Returns:
        slot_classes, slot_boxes, slot_objects, box_counts: As in `anchor_targets`, for the box that has the slot
            among its candidates.
        box_slots: [boxes, candidates], each box's candidates, filled up with NO_SLOT.
        slot_rows: [slots], the row of `box_slots` that lists the slot; 0 if none does.
    """
    count = int(grid.starts[-1])
    objects = np.flatnonzero(~is_crowd)
    centres = (boxes[objects, :2] + boxes[objects, 2:]) / 2
    sides = np.maximum(boxes[objects, 2:] - boxes[objects, :2], SMALLEST_SIDE)
    box, slot, cost = _point_claims(grid, centres, sides, None if rectangles is None else rectangles[objects])
    slots, owners = _owners(box, slot, cost, len(objects))
    by_box = np.argsort(owners, kind="stable")
    slots, owners = slots[by_box], owners[by_box]
    _, firsts, rows = np.unique(owners, return_index=True, return_inverse=True)
    columns, is_listed = np.arange(len(slots)) - firsts[rows], rows < max_boxes
    # Boxes past the limit are not background.
    ignored = np.concatenate([boxes[is_crowd], boxes[objects[owners[firsts[max_boxes:]]]]])
    slots, owners, rows, columns = (each[is_listed] for each in (slots, owners, rows, columns))
    box_slots = np.full((min(max_boxes, count), most_candidates(len(grid.strides))), NO_SLOT, np.int32)
    slot_rows = np.zeros(count, np.int32)
    box_slots[rows, columns], slot_rows[slots] = slots, rows
    labels = _slot_labels(grid, slots, owners, objects, np.hstack([centres, sides]), classes[objects], ignored)
    return {**labels, "box_slots": box_slots, "slot_rows": slot_rows}


def field_targets(name: str, objects: Instances, slot_objects: np.ndarray) -> Example:
    """The labels for one further field.

    Returns:
        slot_<name>: [slots, ...], the value of each slot's object; 0 where it is not known.
        slot_<name>_known: The same shape: 1 where the slot has an object, and the value is not NaN.
    """
    slots = np.flatnonzero(slot_objects != NO_OBJECT)
    own = objects[name][slot_objects[slots]].astype(np.float32)
    values, known = np.zeros((2, len(slot_objects), *own.shape[1:]), np.float32)
    values[slots], known[slots] = np.nan_to_num(own), np.isfinite(own)
    return {f"slot_{name}": values, f"slot_{name}_known": known}
