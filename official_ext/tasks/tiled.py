"""A task with `task.tile_size`: the model sees tiles, and whole images are scored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from official_ext.common.errors import UserError
from official_ext.data.source import Example
from official_ext.data.tiles import Tiles
from official_ext.kinds import TileMerger
from official_ext.kinds.tiler import FLAG, Tiler

if TYPE_CHECKING:
    from official_ext.tasks.base import Task


class Predicted(NamedTuple):
    """A validation example, or a tile of one. `losses` is [terms, 2]: totals and weights."""

    example_index: int
    losses: np.ndarray
    example: Example
    prediction: Example


def tiler_of(task: Task) -> Tiler | None:
    """Raises UserError if the task is given a tile size, and cannot work in tiles."""
    settings = task.task_config
    if not settings.tile_size:
        return None
    if not task.input_size:
        fix = "Set task.patch_size instead." if hasattr(settings, "patch_size") else "Leave it out."
        raise UserError(f"{FLAG}: this model takes its input at full resolution already, at any size. {fix}")
    if not (task.packs_inputs and task.merges_scores):
        raise UserError(f"{FLAG}: this task has its own `build_inputs` or `aggregate_logs`, so it cannot be tiled.")
    return Tiler.of(settings.tile_size, settings.tile_overlap, task.input_size, task.output_kinds or ())


def tiles_of(task: Task, split: str) -> Tiles:
    """Training tiles overlap no more than they must, so that an epoch sees each pixel about once."""
    tiler = task.tiler
    assert tiler
    return Tiles(task.dataset[split], tiler.shape, 0 if split == "train" else tiler.overlap, task.label_kinds)


class Assembly:
    """Puts validation images together from their tiles' predictions, which come image by image and in order.

    Attributes:
        stand_in: A tile to score, for a timed trial that ends within the first image. None once that is whole.
    """

    def __init__(self, tiler: Tiler, tiles: Tiles) -> None:
        self._tiler, self._tiles = tiler, tiles
        self._merger: TileMerger | None = None
        self._losses: Any = 0
        self.stand_in: Predicted | None = None

    def __getstate__(self) -> dict[str, Any]:
        """It travels with its Tally to the other processes, once there is nothing more to add."""
        return {"stand_in": self.stand_in}

    def add(self, tiles: Iterable[Predicted]) -> Iterator[Predicted]:
        """Yields each image that those tiles complete. Its losses are the sums of theirs."""
        summary = self._tiles.images.summary
        for tile in tiles:
            image, number = self._tiles.place(tile.example_index)
            if not number:
                self._merger, self._losses = self._tiler.merger((summary.heights[image], summary.widths[image])), 0
            assert self._merger is not None
            self._merger.add(number, tile.prediction)
            self._losses += tile.losses.astype(np.float64)
            if number == len(self._merger.windows) - 1:
                merged, self._merger, self.stand_in = self._merger.result(), None, None
                yield Predicted(image, self._losses, self._tiles.whole(image), merged)
            elif not tile.example_index:
                self.stand_in = tile
