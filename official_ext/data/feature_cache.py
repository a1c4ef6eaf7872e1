"""A frozen backbone's features on disk, and examples that carry them. It needs no TensorFlow.

An entry's key is a hash of the examples themselves, so nothing that changes a pixel or a label can be missed.
"""

import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.common.logs import log, progress_bar
from official_ext.data import records, threads
from official_ext.data.cache import cache_root
from official_ext.data.cache_folder import CacheFolder, Writer
from official_ext.data.examples import CachedExamples, Examples
from official_ext.data.order import Draw
from official_ext.data.source import Example
from official_ext.data.summary import Summary

# Of the keys under which examples and labels hold features, as in `features/4`.
PREFIX = "features/"

# A pass over a split is stored in parts, so that a kill loses little and processes can share the work.
_LEAST_IN_A_PART, _MOST_PARTS = 128, 8
_FLOAT16_LIMIT = float(np.finfo(np.float16).max)
_ADVICE = "task.feature_cache.views=0 runs the backbone at every step."


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A frozen backbone.

    Attributes:
        identity: Changes whenever its features would.
        extract: The features of each raw image, in float32, by their keys in an example.
    """

    identity: str
    extract: Callable[[Iterable[np.ndarray]], Iterator[Example]]


@dataclasses.dataclass(frozen=True)
class Views:
    """Seeded views of a split: number `view * len(examples) + index`. `task.seed` has no part, so trials share them."""

    examples: Examples
    augment: Callable[[Example, Draw], Example]

    def __call__(self, number: int) -> Example:
        view, index = divmod(number, len(self.examples))
        draw = Draw.for_view(view, index, self.examples)
        return self.augment(draw.example(index), draw)


class StoredExamples(Examples):
    """The records of several entries as one series, each added to its example in `originals`, if those are given."""

    def __init__(self, parts: Sequence[Examples], summary: Summary, originals: Examples | None = None) -> None:
        self.summary, self._parts, self._originals = summary, parts, originals
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def _stored(self, index: int) -> Example:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def __getitem__(self, index: int) -> Example:
        return self._stored(index) if self._originals is None else {**self._originals[index], **self._stored(index)}

    def features(self, indices: Sequence[int]) -> Example:
        """Those examples' features, as one batch."""
        stored = [self._stored(index) for index in indices]
        return {name: np.stack([each[name] for each in stored]) for name in stored[0] if name.startswith(PREFIX)}


def without_features(example: Example) -> Example:
    return {name: value for name, value in example.items() if not name.startswith(PREFIX)}


@dataclasses.dataclass(frozen=True)
class TargetsWithFeatures:
    """A task's `targets`, with an example's features passed through as further labels."""

    targets: Callable[[Example], Example]

    def __call__(self, example: Example) -> Example:
        features = {name: value for name, value in example.items() if name.startswith(PREFIX)}
        return {**self.targets(without_features(example)), **features}


@dataclasses.dataclass(frozen=True)
class CachedFeatures:
    """What a run reads in place of its splits. Validation is None in a run that does not validate."""

    train: StoredExamples
    validation: StoredExamples | None


def _load(path: Path, index: dict[str, Any]) -> CachedExamples:
    offsets = np.array(index["offsets"], np.int64)
    return CachedExamples(path, np.stack([offsets[:-1], offsets[1:]], axis=1), Summary())


def _parts(count: int, passes: int) -> list[range]:
    size = max(_LEAST_IN_A_PART, -(-count // _MOST_PARTS))
    series = [range(number * count, (number + 1) * count) for number in range(passes)]
    return [numbers[start : start + size] for numbers in series for start in range(0, count, size)]


class FeatureCache:
    """It shares the data cache's folder, and so its limit.

    Args:
        rank: Processes on one machine start at different parts, and each finds the others' done.
    """

    def __init__(self, folder: str, limit_gb: float, extractor: Extractor, rank: int = 0) -> None:
        self._folder = CacheFolder(cache_root(folder) / "examples", int(limit_gb * 1e9))
        self._extractor, self._rank = extractor, rank

    def for_training(self, views: Views, count: int) -> StoredExamples:
        """`count` views of each example: the image, its labels, and its features in float16."""

        def record(view: Example, features: Example) -> Example:
            halves = {name: each.clip(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).astype("f2") for name, each in features.items()}
            return {**view, **halves}

        parts = _parts(len(views.examples), count)
        return StoredExamples(self._open("training", parts, views, record), views.examples.summary)

    def for_validation(self, examples: Examples) -> StoredExamples:
        """The features stay float32, so that the score is that of the export."""

        def image(index: int) -> Example:
            return {"image": examples[index]["image"]}

        entries = self._open("validation", _parts(len(examples), 1), image, lambda _, features: features)
        return StoredExamples(entries, examples.summary, examples)

    def _open(
        self,
        name: str,
        parts: list[range],
        example: Callable[[int], Example],
        record: Callable[[Example, Example], Example],
    ) -> list[CachedExamples]:
        def digest(number: int) -> bytes:
            return hashlib.sha256(records.encode(example(number))).digest()

        def open_part(numbers: range) -> CachedExamples:
            def build(writer: Writer) -> dict[str, Any]:
                features = self._extractor.extract(example(number)["image"] for number in numbers)
                for number, own in zip(numbers, features, strict=True):
                    writer.append(records.encode(record(example(number), own)))
                    bar.update()
                if bar.disable:
                    log.info("Cached the features of %d more of the %d %s images.", len(numbers), total, name)
                return {}

            key = hashlib.sha256(f"{name} features of {self._extractor.identity}".encode())
            key.update(b"".join(threads.in_order(digest, numbers)))
            before = bar.n
            entry: CachedExamples = self._folder.get(key.hexdigest()[:32], _load, build, _ADVICE)
            bar.update(before + len(numbers) - bar.n)
            return entry

        first, total = self._rank % len(parts), sum(map(len, parts))
        with progress_bar(f"Caching {name} features", "image", total=total) as bar:
            opened = {numbers: open_part(numbers) for numbers in parts[first:] + parts[:first]}
        return [opened[numbers] for numbers in parts]
