"""The slots that a YOLO predicts in: one for each anchor of each cell of each level."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

LEVELS = (3, 4, 5)
# The longest side that `Grid.decode` can give, as a multiple of its anchor's.
REACH = 4


@dataclasses.dataclass(frozen=True)
class Grid:
    """Slots are numbered by level, row, column and anchor. Lengths are input pixels, and pairs are (y, x).

    Attributes:
        size: The input's height and width.
        anchors: [levels, anchors, 2], each a height and a width.
    """

    size: tuple[int, int]
    anchors: np.ndarray

    @classmethod
    def of(cls, size: Sequence[int], anchors: Sequence[Sequence[float]]) -> "Grid":
        """From anchors as a config lists them: [width, height], finest level first."""
        return cls((size[0], size[1]), np.array(anchors, np.float32)[:, ::-1].reshape(len(LEVELS), -1, 2))

    @functools.cached_property
    def strides(self) -> np.ndarray:
        return 2 ** np.array(LEVELS)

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
        """[slots]: an index into LEVELS."""
        return np.repeat(np.arange(len(LEVELS)), np.diff(self.starts))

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

    def decode(self, logits: "tf.Tensor") -> "list[tf.Tensor]":
        """[batch, slots, 4] logits as the centre's y and x, the height and the width, each [batch, slots].

        As in Scaled-YOLOv4, a centre reaches one cell each way, and a side four times its anchor's.
        """
        import tensorflow as tf  # Here, because the example pipeline holds a grid.

        y, x, height, width = tf.unstack(2 * tf.sigmoid(logits), 4, axis=-1)
        strides = self.strides[self.slot_levels].astype(np.float32)
        return [
            (y - 1) * strides + self.slot_centres[:, 0],
            (x - 1) * strides + self.slot_centres[:, 1],
            tf.square(height) * self.slot_anchors[:, 0],
            tf.square(width) * self.slot_anchors[:, 1],
        ]
