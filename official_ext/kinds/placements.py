"""Where the training images that a view was made from lie in it.

Augmentation moves these few numbers, and not a teacher's maps, which are then sampled once for the finished view.
An example that has no placements keeps none.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from official_ext.kinds import box_geometry
from official_ext.kinds.fields import Arrays
from official_ext.kinds.instances import Attribute, BoxField, ClassField, FieldKind, Instances
from official_ext.kinds.transforms import Transform


@dataclasses.dataclass(frozen=True)
class _Matrix(FieldKind):
    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return np.asarray(transform.matrix @ values)


# The image's index; the `Transform.matrix` from it to the view; the box of the image that is shown, and the box of the
# view that shows it; its weight in a mixup; and what flips have made of each of its classes.
IMAGE, MATRIX, PART, WINDOW, SHARE, CLASSES = NAMES = tuple(
    f"placement/{name}" for name in ("image", "matrix", "part", "window", "share", "classes")
)
_KINDS = (Attribute(IMAGE), _Matrix(MATRIX), Attribute(PART), BoxField(WINDOW), Attribute(SHARE), ClassField(CLASSES))
_WHOLE = np.array([0, 0, 1, 1], np.float32)


def whole(index: int, num_classes: int) -> Arrays:
    """Those of an image that is not yet augmented."""
    values = (index, np.eye(3), _WHOLE, _WHOLE, 1.0, np.arange(num_classes))
    return {name: np.asarray(value)[None] for name, value in zip(NAMES, values, strict=True)}


def of(example: Arrays) -> Arrays:
    return {name: example[name] for name in NAMES if name in example}


def moved(example: Arrays, transform: Transform) -> Arrays:
    if not (own := of(example)):
        return {}
    own = Instances(own, _KINDS).warp(transform).clip().arrays
    # A later turn makes the window loose, and a mosaic has room for what this view has cut off.
    in_view = np.concatenate([box_geometry.moved(_WHOLE[None], np.linalg.inv(each)) for each in own[MATRIX]])
    return {**own, PART: in_view.clip(np.tile(own[PART][:, :2], 2), np.tile(own[PART][:, 2:], 2))}


def swap_classes(example: Arrays, table: np.ndarray) -> Arrays:
    return Instances(own, _KINDS).swap_classes(table).arrays if (own := of(example)) else {}


def joined(views: Sequence[Arrays], shares: Sequence[float] | None = None) -> Arrays:
    """Those of a mosaic of the views or, with `shares`, of their blend."""
    if not of(views[0]):
        return {}
    parts = zip(views, shares or [1.0] * len(views), strict=True)
    return Instances.concatenate(
        [Instances({**of(view), SHARE: view[SHARE] * share}, _KINDS) for view, share in parts]
    ).arrays


def _is_in(box: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.asarray((box[0] <= y) & (y < box[2]) & (box[1] <= x) & (x < box[3]))


def _bilinear(values: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """[places, channels] from a map, at fractions of it. OpenCV takes neither float16 nor so many channels."""
    height, width = values.shape[:2]
    (top, down), (left, right) = (
        np.divmod((at * side - 0.5).clip(0, side - 1).astype(np.float32), 1) for at, side in ((y, height), (x, width))
    )
    flat, found = values.reshape(height * width, -1), np.zeros((len(y), values.shape[2]), np.float32)
    for row, row_share in ((top, 1 - down), (np.minimum(top + 1, height - 1), down)):
        for column, share in ((left, 1 - right), (np.minimum(left + 1, width - 1), right)):
            found += flat[row.astype(int) * width + column.astype(int)] * (row_share * share)[:, None]
    return found


def sample(
    example: Arrays, maps: Sequence[np.ndarray], grid: Sequence[int], by_class: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The view's map [*grid, channels], from one that covers each placed image; and which of its cells show any.

    With `by_class` the channels are classes, and follow the swaps.
    """
    y, x = ((np.indices(grid[:2]) + 0.5) / np.reshape(grid[:2], (2, 1, 1))).reshape(2, -1)
    total, weights = np.zeros((len(y), maps[0].shape[2]), np.float32), np.zeros(len(y), np.float32)
    for values, matrix, part, window, share, classes in zip(maps, *(example[name] for name in NAMES[1:]), strict=True):
        from_x, from_y, depth = np.linalg.inv(matrix) @ np.stack([x, y, np.ones_like(x)])
        from_x, from_y = (each / np.maximum(depth, 1e-9) for each in (from_x, from_y))
        shows = _is_in(window, y, x) & _is_in(part, from_y, from_x)
        found = _bilinear(values, from_y[shows], from_x[shows])
        total[shows] += np.float32(share) * (found[:, np.argsort(classes)] if by_class else found)
        weights[shows] += share
    total /= np.maximum(weights, 1e-9)[:, None]
    return total.reshape(*grid[:2], -1), (weights > 0).reshape(grid[:2])
