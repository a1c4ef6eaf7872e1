"""Which examples make each batch. Nothing here keeps state, so any step can be made at any time."""

import dataclasses
import functools
import itertools

import numpy as np

from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.data.tiles import Tiles

PADDING = -1

_ORDER_STREAM, _AUGMENT_STREAM, _VIEW_STREAM = 0, 1, 2


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([_ORDER_STREAM, seed, epoch]).permutation(count)


def training_index(seed: int, position: int, count: int) -> int:
    """The example at a position in the endless series of shuffled epochs."""
    epoch, offset = divmod(position, count)
    return int(_permutation(seed, epoch, count)[offset])


@dataclasses.dataclass(frozen=True)
class Draw:
    """All the randomness that augmenting one example may use.

    Attributes:
        rng: Depends only on the seed, the step and the example's place in the global batch.
        progress: The share of the run that is done, from 0 to 1.
        view: For the feature cache, which of the example's stored views this is; else None. View 0 should be plain.
    """

    rng: np.random.Generator
    progress: float
    examples: Examples
    view: int | None = None

    @classmethod
    def at(cls, seed: int, step: int, place: int, total_steps: int, examples: Examples) -> "Draw":
        # The same stream as `default_rng` of a list, which takes far longer to make.
        entropy = np.array([_AUGMENT_STREAM, seed, step, place], np.uint32)
        return cls(np.random.Generator(np.random.PCG64(entropy)), step / total_steps, examples)

    @classmethod
    def for_view(cls, view: int, index: int, examples: Examples) -> "Draw":
        return cls(np.random.default_rng([_VIEW_STREAM, view, index]), 0.0, examples, view)

    def example(self, index: int) -> Example:
        """One example of the training split. A tile is cut at a random place near its own, but for view 0."""
        if isinstance(self.examples, Tiles) and self.view != 0:
            return self.examples.near(index, self.rng)
        return self.examples[index]

    def partner(self) -> Example:
        """Another example of the whole training split, for mixup or a mosaic."""
        return self.example(int(self.rng.integers(len(self.examples))))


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
