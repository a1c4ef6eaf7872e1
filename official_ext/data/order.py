"""Which examples make each batch. Nothing here keeps state, so any step can be made at any time."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable

import numpy as np

from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.data.tiles import Tiles

PADDING = -1

_ORDER_STREAM, _AUGMENT_STREAM, _VIEW_STREAM = 0, 1, 2
_RING_PROBES = 16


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
