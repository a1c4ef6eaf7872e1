"""A first look at a training split, before the size that it is cached at is known."""

import dataclasses
import hashlib
import heapq
import math
import os
import statistics
from collections.abc import Sequence

from official_ext.data import threads
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Problem, Split
from official_ext.data.summary import inspect
from official_ext.kinds import Declared, Windows

_SAMPLE = 48
_LIMIT = SizeLimit(1024, "longest")


def stable_sample(names: Sequence[str], limit: int) -> set[int]:
    """The indices of up to `limit` items, by a hash of their file names.

    An added file changes at most one of them, and moving files changes none.
    """

    def rank(index: int) -> bytes:
        return hashlib.sha256(os.fsencode(os.path.basename(names[index]))).digest()

    return set(heapq.nsmallest(limit, range(len(names)), key=rank))


@dataclasses.dataclass(frozen=True)
class Survey:
    """The size of a split, and a `stable_sample` of it.

    Attributes:
        examples: Those of the sample that could be read, the large ones shrunk.
        sizes: Their heights and widths before that.
        unreadable: How many could not. Checking the data names them.
        unit: What `count` counts: images, or tiles.
    """

    count: int
    examples: list[Example]
    sizes: list[tuple[int, ...]]
    unreadable: int = 0
    unit: str = "image"

    @property
    def rough_count(self) -> float:
        """`count`, down to a half power of two, for a choice that should outlast a round of labelling."""
        return float(2 ** (math.floor(2 * math.log2(self.count)) / 2))

    def in_tiles(self, shape: tuple[int, int]) -> "Survey":
        """The split's size in training tiles, as far as the sample shows it."""
        each = statistics.fmean([len(Windows.over(size, shape, 0)) for size in self.sizes] or [1])
        return dataclasses.replace(self, count=round(self.count * each), unit="tile")

    @classmethod
    def of(cls, split: Split | None, kinds: Declared = None) -> "Survey":
        def read(item: Item) -> tuple[Example, tuple[int, ...]] | None:
            result = inspect(item, kinds)
            return None if isinstance(result, Problem) else (_LIMIT.apply(result[0], kinds), result[1].shape[:2])

        if split is None:
            return cls(0, [], [])
        try:
            names = [item.name for item in split.items()]
            count, chosen = len(names), stable_sample(names, _SAMPLE)
            sample = (item for index, item in enumerate(split.items()) if index in chosen)
            good = list(filter(None, threads.in_order(read, sample)))
        except BadFileError:
            return cls(0, [], [])
        return cls(count, [example for example, _ in good], [size for _, size in good], len(chosen) - len(good))
