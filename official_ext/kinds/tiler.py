"""Predicts a photograph window by window. Validation, `predict` and the export's check all go through this."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.kinds.base import Kind
from official_ext.kinds.fields import Arrays
from official_ext.kinds.windows import TileMerger, Windows

FLAG = "--tile_size (task.tile_size)"
LEAST_SIZE, MOST_SIZE = 16, 8192
DEFAULT_OVERLAP, LEAST_OVERLAP, MOST_OVERLAP = 0.25, 0.1, 0.75

_MOST_PIXELS_AT_ONCE = 1 << 21


def why_not(kinds: Sequence[Kind]) -> str | None:
    """Why outputs of these kinds cannot be merged across tiles, if they cannot."""
    try:
        for kind in kinds:
            kind.tile_merger(Windows.over((2 * LEAST_SIZE,) * 2, (LEAST_SIZE,) * 2, DEFAULT_OVERLAP))
    except NotImplementedError as error:
        return str(error)
    return None if kinds else "tiles are merged by the kinds of the outputs. Declare the task's `output_kinds`."


class _Together(TileMerger):
    """Each kind's merger, for its own outputs. With one window there is nothing to merge."""

    def __init__(self, windows: Windows, kinds: Sequence[Kind]) -> None:
        super().__init__(windows)
        self._mergers = [kind.tile_merger(windows) for kind in kinds]
        self._only: Arrays | None = None

    def add(self, number: int, outputs: Arrays) -> None:
        if len(self.windows) == 1:
            self._only = outputs
            return
        for merger in self._mergers:
            merger.add(number, outputs)

    def result(self) -> Arrays:
        return self._only or {name: value for merger in self._mergers for name, value in merger.result().items()}


@dataclasses.dataclass(frozen=True)
class Tiler:
    """Tiles of `shape` (height, width), for a model with outputs of those `kinds`."""

    shape: tuple[int, int]
    overlap: float
    kinds: Sequence[Kind]

    @classmethod
    def of(cls, size: int, overlap: float, input_size: Sequence[int] | None, kinds: Sequence[Kind]) -> "Tiler":
        """A tile has the shape of the model's input, and `size` is its longer side.

        Raises UserError if a kind cannot be merged.
        """
        sides = input_size[:2] if input_size else (1, 1)
        height, width = (max(1, round(size * side / max(sides))) for side in sides)
        if reason := why_not(kinds):
            raise UserError(f"{FLAG}: {reason}")
        return cls((height, width), overlap, tuple(kinds))

    def windows(self, image_size: Sequence[int]) -> Windows:
        return Windows.over(image_size, self.shape, self.overlap)

    def merger(self, image_size: Sequence[int]) -> TileMerger:
        return _Together(self.windows(image_size), self.kinds)

    def predict(
        self, image: np.ndarray, run: Callable[[list[np.ndarray]], Iterable[Arrays]], batch_size: int = 16
    ) -> Arrays:
        """`run` gives the outputs for each of up to `batch_size` images of one size."""
        merger = self.merger(image.shape)
        windows = merger.windows
        step = max(1, min(batch_size, _MOST_PIXELS_AT_ONCE // (windows.size[0] * windows.size[1])))
        for first in range(0, len(windows), step):
            numbers = range(first, min(first + step, len(windows)))
            batch = [windows[number].pixels(image) for number in numbers]
            for number, outputs in zip(numbers, run(batch), strict=True):
                merger.add(number, outputs)
        return merger.result()


_MOST_FACTOR = 2


def warning(image_size: Sequence[int], kinds: Sequence[Kind], metadata: Mapping[str, Any]) -> str | None:
    """For a model that takes images whole, and has outputs of those `kinds`. `metadata` is as in its export."""
    if not (input_size := metadata["network_input_size"]) or why_not(kinds):
        return None
    try:
        train = metadata["data"]["splits"]["train"]
        largest = int(max(train["heights"])), int(max(train["widths"]))
    except (KeyError, TypeError, ValueError):  # Its task read its own data.
        largest = input_size[0], input_size[1]
    pixels = math.prod(image_size[:2])
    if pixels < _MOST_FACTOR**2 * max(math.prod(largest), math.prod(input_size[:2])):
        return None
    return (
        f"is {image_size[0]} x {image_size[1]}, and is shrunk {math.sqrt(pixels / math.prod(input_size[:2])):.1f} times"
        f" to the model's input. The training images were at most {largest[0]} x {largest[1]}. If its objects span as"
        f" many pixels as theirs, they are lost: pass --tile_size={min(max(*largest, LEAST_SIZE), MOST_SIZE)}."
    )
