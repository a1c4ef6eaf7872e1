"""The slots that a head predicts in: one for each anchor of each cell of each level, and the boxes in their logits.

The example pipeline holds a grid, so TensorFlow is imported only by the methods that need it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

# The longest side that `Grid.decode` can give, as a multiple of its anchor's.
REACH = 4
SMALLEST_SIDE = 1e-3
# In cells, from the centre of a slot with no anchor to a side of its box. A box may lie between two centres.
NEAREST, FARTHEST = -0.5, 24.0
# Bins are evenly spaced in log(distance + this), so that their error is in proportion to the box.
_KNEE = 2.5


def level_of(stride: int) -> int:
    """The power of two that a stride is."""
    return stride.bit_length() - 1


def level_name(stride: int) -> str:
    return f"level{level_of(stride)}"


@dataclasses.dataclass(frozen=True)
class Grid:
    """Slots are numbered by level, row, column and anchor. Lengths are input pixels, and pairs are (y, x).

    Attributes:
        size: The input's height and width.
        strides: [levels], those of the neck's maps.
        anchors: [levels, anchors, 2], each a height and a width.
    """

    size: tuple[int, int]
    strides: np.ndarray
    anchors: np.ndarray

    @classmethod
    def of(cls, size: Sequence[int], strides: Sequence[int], anchors: Sequence[Sequence[float]]) -> "Grid":
        """From anchors as a config lists them: [width, height], finest level first."""
        sides = np.array(anchors, np.float32)[:, ::-1].reshape(len(strides), -1, 2)
        return cls((size[0], size[1]), np.array(strides), sides)

    @functools.cached_property
    def shapes(self) -> np.ndarray:
        """[levels, 2]: rows and columns."""
        return np.array(self.size) // self.strides[:, None]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each level's first slot, and then the number of slots."""
        return np.cumsum([0, *self.shapes.prod(axis=1) * self.anchors.shape[1]])

    @functools.cached_property
    def slot_levels(self) -> np.ndarray:
        """[slots]: an index into `strides`."""
        return np.repeat(np.arange(len(self.strides)), np.diff(self.starts))

    @functools.cached_property
    def slot_strides(self) -> np.ndarray:
        """[slots]."""
        return self.strides[self.slot_levels].astype(np.float32)

    def levels(self) -> dict[str, slice]:
        """Each level's slots, by its name in the logs: `level3` has the stride 8."""
        bounds = itertools.pairwise(self.starts.tolist())
        return {level_name(stride): slice(*each) for stride, each in zip(self.strides.tolist(), bounds, strict=True)}

    @functools.cached_property
    def slot_centres(self) -> np.ndarray:
        """[slots, 2]: the middle of each slot's cell."""
        cells = np.concatenate([np.indices(shape).reshape(2, -1).T for shape in self.shapes])
        centres = (cells.repeat(self.anchors.shape[1], axis=0) + 0.5) * self.strides[self.slot_levels, None]
        return centres.astype(np.float32)

    @functools.cached_property
    def slot_anchors(self) -> np.ndarray:
        """[slots, 2]."""
        cells = self.shapes.prod(axis=1)
        return np.concatenate([np.tile(own, (count, 1)) for own, count in zip(self.anchors, cells, strict=True)])

    def with_static_slots(self, logits: "tf.Tensor") -> "tf.Tensor":
        """A retraced function may have forgotten the number of slots."""
        import tensorflow as tf

        return tf.reshape(logits, [logits.shape[0] or -1, int(self.starts[-1]), logits.shape[2]])

    def corners(self, logits: "tf.Tensor") -> "tf.Tensor":
        """The boxes of `decode` as [batch, slots, 4]: top, left, bottom and right."""
        import tensorflow as tf

        y, x, height, width = self.decode(logits)
        return tf.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], axis=-1)

    def decode(self, logits: "tf.Tensor") -> "list[tf.Tensor]":
        """[batch, slots, 4] logits as the centre's y and x, the height and the width, each [batch, slots].

        As in Scaled-YOLOv4, a centre reaches one cell each way, and a side four times its anchor's.
        """
        import tensorflow as tf

        y, x, height, width = tf.unstack(2 * tf.sigmoid(logits), 4, axis=-1)
        return [
            (y - 1) * self.slot_strides + self.slot_centres[:, 0],
            (x - 1) * self.slot_strides + self.slot_centres[:, 1],
            tf.square(height) * self.slot_anchors[:, 0],
            tf.square(width) * self.slot_anchors[:, 1],
        ]


@dataclasses.dataclass(frozen=True)
class PointGrid(Grid):
    """A slot gives the distance to each side of its box as a distribution over `bins` values (Li et al., 2020)."""

    bins: int

    @classmethod
    def with_bins(cls, size: Sequence[int], strides: Sequence[int], bins: int) -> "PointGrid":
        return cls((size[0], size[1]), np.array(strides), np.ones((len(strides), 1, 2), np.float32), bins)

    @property
    def _bin_width(self) -> float:
        return math.log((FARTHEST + _KNEE) / (NEAREST + _KNEE)) / (self.bins - 1)

    def decode(self, logits: "tf.Tensor") -> "list[tf.Tensor]":
        """[batch, slots, 4 * bins] logits as the centre's y and x, the height and the width, each [batch, slots]."""
        import tensorflow as tf

        shares = tf.nn.softmax(tf.reshape(logits, [-1, self.bins]))
        logs = tf.reduce_sum(shares * (np.arange(self.bins, dtype=np.float32) * self._bin_width), axis=1)
        cells = tf.reshape(tf.exp(logs) * (NEAREST + _KNEE) - _KNEE, [logits.shape[0] or -1, int(self.starts[-1]), 4])
        up, left, down, right = (each * self.slot_strides for each in tf.unstack(cells, 4, axis=-1))
        y, x = self.slot_centres.T
        sides = [tf.maximum(each, SMALLEST_SIDE) for each in (up + down, left + right)]
        return [(down - up) / 2 + y, (right - left) / 2 + x, *sides]

    def encode(self, boxes: "Sequence[tf.Tensor]") -> "tf.Tensor":
        """The inverse: [batch, slots, 4], the fractional bin of the top, left, bottom and right."""
        import tensorflow as tf

        y, x, height, width = boxes
        down, across = y - self.slot_centres[:, 0], x - self.slot_centres[:, 1]
        pixels = [height / 2 - down, width / 2 - across, height / 2 + down, width / 2 + across]
        cells = tf.clip_by_value(tf.stack([each / self.slot_strides for each in pixels], -1), NEAREST, FARTHEST)
        return tf.math.log((cells + _KNEE) / (NEAREST + _KNEE)) / self._bin_width
