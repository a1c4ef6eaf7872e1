"""A split of photographs as a split of their tiles, at the photographs' own resolution."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.kinds import Declared, Tile, Windows, warp_labels

# Neighbouring batches are made at the same time, and may lie in two images.
_IMAGES_HELD = 2


class Tiles(Examples):
    """The first image's tiles come first, row by row. The summary has an entry for each tile."""

    def __init__(self, images: Examples, shape: Sequence[int], overlap: float, kinds: Declared) -> None:
        self.images, self._shape, self._overlap, self._kinds = images, shape, overlap, kinds
        summary = images.summary
        grids = list(map(functools.cache(self._windows), zip(summary.heights, summary.widths, strict=True)))
        counts = np.array(list(map(len, grids)), int)
        columns: dict[str, Any] = {name: getattr(summary, name) for name in ("names", "identities", "top_labels")}
        columns.update(heights=[grid.size[0] for grid in grids], widths=[grid.size[1] for grid in grids])
        for name, values in columns.items():
            columns[name] = [value for value, count in zip(values, counts, strict=True) for _ in range(count)]
        self.summary = dataclasses.replace(summary, **columns)
        if len(counts) != len(images):  # Of a streamed split only a sample is known.
            counts = np.full(len(images), round(counts.mean()) if len(counts) else 1)
        self._starts = np.concatenate([[0], np.cumsum(counts)])

    def _windows(self, image_size: Sequence[int]) -> Windows:
        return Windows.over(image_size, self._shape, self._overlap)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def of_image(self, image: int) -> range:
        """The indices of an image's tiles."""
        return range(self._starts[image], self._starts[image + 1])

    def place(self, index: int) -> tuple[int, int]:
        """A tile's image, and its number among that image's."""
        image = int(np.searchsorted(self._starts, index, side="right")) - 1
        return image, int(index - self._starts[image])

    @functools.cached_property
    def _read(self) -> Callable[[int], Example]:
        return functools.lru_cache(_IMAGES_HELD)(self.images.mapped)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_read"}

    def whole(self, image: int) -> Example:
        """A copy of an image's example, which saves decoding it again after its tiles."""
        return {name: np.array(value) for name, value in self._read(image).items()}

    def _cut(self, index: int, rng: np.random.Generator | None) -> Example:
        image, number = self.place(index)
        example = self._read(image)
        windows = self._windows(example["image"].shape)
        # A streamed image may have more tiles, or fewer, than it has indices.
        spread = number * len(windows) + (int(rng.integers(len(windows))) if rng else 0)
        tile = windows[spread // len(self.of_image(image))]
        tile = _shifted(tile, windows, rng) if rng else tile
        labels = {name: value for name, value in warp_labels(example, tile, self._kinds).items() if name != "image"}
        return {"image": tile.pixels(example["image"]), **{name: np.array(value) for name, value in labels.items()}}

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._cut(index, None)

    def near(self, index: int, rng: np.random.Generator) -> Example:
        """A crop of the tile's size, at a random place that is nearer to this tile than to the others."""
        return self._cut(index, rng)


def _shifted(tile: Tile, windows: Windows, rng: np.random.Generator) -> Tile:
    room = np.subtract(windows.image_size, windows.size)
    strides = room / np.maximum([len(windows.tops) - 1, len(windows.lefts) - 1], 1)
    top, left = np.rint([tile.top, tile.left] + rng.uniform(-0.5, 0.5, 2) * strides).clip(0, room).astype(int).tolist()
    return dataclasses.replace(tile, top=top, left=left)
