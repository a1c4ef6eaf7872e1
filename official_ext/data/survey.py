"""A first look at a training split, before the size that it is cached at is known."""

import dataclasses
import itertools
import statistics

from official_ext.data import threads
from official_ext.data.examples import spread
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Problem, Split
from official_ext.data.summary import inspect
from official_ext.kinds import Declared, Windows

_SAMPLE = 48
_LIMIT = SizeLimit(1024, "longest")


@dataclasses.dataclass(frozen=True)
class Survey:
    """The size of a split, and an evenly spread sample of it.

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
            count = sum(1 for _ in split.items())
            chosen = set(spread(count, _SAMPLE))
            sample = itertools.compress(split.items(), (index in chosen for index in itertools.count()))
            good = list(filter(None, threads.in_order(read, sample)))
        except BadFileError:
            return cls(0, [], [])
        return cls(count, [example for example, _ in good], [size for _, size in good], len(chosen) - len(good))
