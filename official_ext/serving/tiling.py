"""How a scene is cut into tiles, and how much of its surroundings each is predicted with."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from official_ext.data.raster_io import Window, windows

DEFAULT_TILE_SIZE = 512
MAX_TILE_SIZE = 8192
# For a model that does not state its reach.
DEFAULT_MARGIN = 32
_MARGIN_SHARE = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Yields each tile with the wider window to predict it in. The tiles cover every pixel once.

    Attributes:
        even: Whether windows at the scene's edge move inwards to keep their size. A model that resizes its
            input would otherwise see things there at another scale.
    """

    scene: tuple[int, int]
    size: int
    margin: int
    even: bool = False

    @classmethod
    def of(cls, metadata: dict[str, Any], scene: tuple[int, int], tile_size: int | None) -> "Tiling":
        if not metadata["network_input_size"]:
            margin = metadata["margin"]
            return cls(scene, tile_size or DEFAULT_TILE_SIZE, DEFAULT_MARGIN if margin is None else margin)
        train = metadata["data"]["splits"]["train"]
        side = min(tile_size or max(*train["heights"], *train["widths"]), MAX_TILE_SIZE)
        margin = 0 if max(scene) <= side else side // _MARGIN_SHARE
        return cls(scene, side - 2 * margin, margin, even=True)

    def __len__(self) -> int:
        return math.prod(math.ceil(side / self.size) for side in self.scene)

    def _widened(self, start: int, length: int, limit: int) -> tuple[int, int]:
        if self.even:
            length = min(self.size + 2 * self.margin, limit)
            return min(max(start - self.margin, 0), limit - length), length
        # Nothing is made up beyond the scene: the model pads there as it would in one piece.
        first = max(start - self.margin, 0)
        return first, min(start + length + self.margin, limit) - first

    def __iter__(self) -> Iterator[tuple[Window, Window]]:
        for tile in windows(*self.scene, self.size):
            top, height = self._widened(tile.top, tile.height, self.scene[0])
            left, width = self._widened(tile.left, tile.width, self.scene[1])
            yield tile, Window(top, left, height, width)
