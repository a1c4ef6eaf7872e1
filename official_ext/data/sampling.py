"""Which examples, or tiles of them, make each batch. Nothing here keeps state, so any step can be made at any time."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.kinds import Declared, Tile, Windows, warp_labels

# Neighbouring batches are made at the same time, and may lie in two images.
_IMAGES_HELD = 2
PADDING = -1

_ORDER_STREAM, _AUGMENT_STREAM, _VIEW_STREAM = 0, 1, 2
_RING_PROBES = 16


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


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([_ORDER_STREAM, seed, epoch]).permutation(count)


def training_index(seed: int, position: int, count: int) -> int:
    """The example at a position in the endless series of shuffled epochs."""
    epoch, offset = divmod(position, count)
    return int(_permutation(seed, epoch, count)[offset])


class IdentityRing:
    """A seed for each example, and random picks among them, that outlast changes to the rest of the split.

    It is consistent hashing: a pick changes only if it falls on an example that was added or removed.
    """

    def __init__(self, identities: Iterable[str]) -> None:
        seen: collections.Counter[str] = collections.Counter()
        digests = []
        for identity in identities:
            seen[identity] += 1  # An image's tiles, and its copies, share its identity.
            digests.append(hashlib.sha256(f"{identity} {seen[identity]}".encode()).digest()[:8])
        self.seeds = np.frombuffer(b"".join(digests), "<u8")
        self._order = np.argsort(self.seeds)
        self._sorted = self.seeds[self._order]

    def pick(self, rng: np.random.Generator) -> int:
        # With one probe, an example after a wide gap would be picked several times as often as the others.
        probes = rng.integers(2**64, size=_RING_PROBES, dtype=np.uint64)
        following = np.searchsorted(self._sorted, probes) % len(self._sorted)
        return int(self._order[following[np.argmin(self._sorted[following] - probes)]])


@dataclasses.dataclass(frozen=True)
class Draw:
    """All the randomness that augmenting one example may use.

    Attributes:
        rng: Depends only on the seed, the step and the example's place in the global batch.
        progress: The share of the run that is done, from 0 to 1.
        view: For the feature cache, which of the example's stored views this is; else None. View 0 should be plain.
        ring: For such a view, what picks its partners.
    """

    rng: np.random.Generator
    progress: float
    examples: Examples
    view: int | None = None
    ring: IdentityRing | None = None

    @classmethod
    def at(cls, seed: int, step: int, place: int, total_steps: int, examples: Examples) -> "Draw":
        # The same stream as `default_rng` of a list, which takes far longer to make.
        entropy = np.array([_AUGMENT_STREAM, seed, step, place], np.uint32)
        return cls(np.random.Generator(np.random.PCG64(entropy)), step / total_steps, examples)

    @classmethod
    def for_view(cls, view: int, index: int, examples: Examples, ring: IdentityRing | None = None) -> "Draw":
        """Without a ring, the view follows the example's position in its split."""
        seed = int(ring.seeds[index]) if ring else index
        return cls(np.random.default_rng([_VIEW_STREAM, view, seed]), 0.0, examples, view, ring)

    def example(self, index: int) -> Example:
        """One example of the training split. A tile is cut at a random place near its own, but for view 0."""
        if isinstance(self.examples, Tiles) and self.view != 0:
            return self.examples.near(index, self.rng)
        return self.examples[index]

    def partner(self) -> Example:
        """Another example of the whole training split, for mixup or a mosaic."""
        return self.example(self.ring.pick(self.rng) if self.ring else int(self.rng.integers(len(self.examples))))


def evaluation_batches(examples: Examples, batch_size: int, replicas: int, mix_sizes: bool) -> np.ndarray:
    """Indices [batches, batch_size] that hold each example once, filled up with PADDING.

    The batches divide evenly among the replicas. Examples of one size are neighbours, and share
    their batches with no others unless `mix_sizes`.
    """
    sizes = list(zip(examples.summary.heights, examples.summary.widths, strict=True))
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    groups = [by_size] if mix_sizes else [list(group) for _, group in itertools.groupby(by_size, sizes.__getitem__)]
    indices = [index for group in groups for index in group + [PADDING] * (-len(group) % batch_size)]
    indices += [PADDING] * (-len(indices) % (batch_size * replicas))
    return np.array(indices, np.int64).reshape(-1, batch_size)


def tile_batches(tiles: Tiles, batch_size: int, replicas: int, shards: int) -> list[np.ndarray]:
    """Such indices for each shard. An image's tiles all go to one shard, in order, where they are merged."""
    shares: list[list[int]] = [[] for _ in range(shards)]
    for image in range(len(tiles.images)):
        min(shares, key=len).extend(tiles.of_image(image))
    length = max(map(len, shares))
    length += -length % (batch_size * replicas // shards)
    return [np.array(own + [PADDING] * (length - len(own)), np.int64).reshape(-1, batch_size) for own in shares]
