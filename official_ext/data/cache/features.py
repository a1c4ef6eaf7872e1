"""A frozen backbone's features on disk, and examples that carry them. It needs no TensorFlow.

A view is seeded by its example's identity, and its features are keyed by its pixels alone. So a new image costs one
image, and a corrected label or a moved folder costs no pass of the backbone.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from official_ext.common.logs import log, progress_bar
from official_ext.data import serialization
from official_ext.data.cache.decoded import cache_root
from official_ext.data.cache.store import CacheFolder, Records, RecordStore, key_of
from official_ext.data.examples import Examples, identity_of, spread
from official_ext.data.sampling import Draw, IdentityRing
from official_ext.data.source import Example
from official_ext.data.workers import threads

# Of the keys under which examples and labels hold features, as in `features/4`.
PREFIX = "features/"

_FLOAT16_LIMIT = float(np.finfo(np.float16).max)
_ADVICE = "task.feature_cache.views=0 runs the backbone at every step."
# An estimate looks for so many images in the cache, and times the backbone on some of the missing ones.
_LOOKED_FOR, _TIMED = 64, 8


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A frozen backbone.

    Attributes:
        identity: Changes whenever its features would.
        extract: The features of each raw image, in float32, by their keys in an example.
        is_batched: Whether an image's features depend, in their last bits, on those before it in the call.
    """

    identity: str
    extract: Callable[[Iterable[np.ndarray]], Iterator[Example]]
    is_batched: bool = False


@dataclasses.dataclass(frozen=True)
class Views:
    """Seeded views of a split: number `view * len(examples) + index`. `task.seed` has no part, so trials share them.

    Attributes:
        by_position: Whether an example's index seeds its views, and not its identity.
    """

    examples: Examples
    augment: Callable[[Example, Draw], Example]
    by_position: bool = False

    @functools.cached_property
    def _ring(self) -> IdentityRing | None:
        examples, known = self.examples, self.examples.summary.identities
        if self.by_position:
            return None
        if len(known) == len(examples):
            return IdentityRing(known)
        # Of a streamed split only a sample is known.
        return IdentityRing(threads.in_order(lambda index: identity_of(examples[index]["image"]), range(len(examples))))

    def __call__(self, number: int) -> Example:
        view, index = divmod(number, len(self.examples))
        draw = Draw.for_view(view, index, self.examples, self._ring)
        return self.augment(draw.example(index), draw)


class StoredExamples(Examples):
    """Examples with their features. Where fewer than `count` are stored, as for a timed trial, those repeat."""

    def __init__(self, split: Examples, count: int, examples: Examples | Records, features: Records) -> None:
        self.summary, self._count, self._examples, self._features = split.summary, count, examples, features

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self._count:
            raise IndexError(index)
        return {**self._examples[index % len(self._examples)], **self._features[index % len(self._features)]}

    def features(self, indices: Sequence[int]) -> Example:
        """Those examples' features, as one batch."""
        stored = [self._features[index % len(self._features)] for index in indices]
        return {name: np.stack([each[name] for each in stored]) for name in stored[0]}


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


def image_key(image: np.ndarray) -> str:
    return key_of(f"{image.shape} {image.dtype.str}".encode(), np.ascontiguousarray(image).data)


def _batched_packs(count: int, total: int) -> list[range]:
    """The calls of the backbone that a run of format 2 made, for `total` views of `count` examples."""
    size = max(128, -(-count // 8))
    passes = [range(first, min(first + count, total)) for first in range(0, total, count)]
    return [numbers[start : start + size] for numbers in passes for start in range(0, len(numbers), size)]


def _in_float16(features: Example) -> Example:
    return {name: each.clip(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).astype("f2") for name, each in features.items()}


class FeatureCache:
    """It shares the data cache's folder, and so its limit. With a `limit`, a method stores only so many images."""

    def __init__(self, folder: str, limit_gb: float, extractor: Extractor, rank: int = 0) -> None:
        entries, self._extractor = CacheFolder(cache_root(folder) / "examples", int(limit_gb * 1e9)), extractor
        self._views = RecordStore(entries, "views", _ADVICE, rank)
        self._stores = {
            name: RecordStore(entries, f"{name} features of {extractor.identity}", _ADVICE, rank)
            for name in ("training", "validation")
        }

    def for_training(self, views: Views, count: int, limit: int | None = None) -> StoredExamples:
        """`count` views of each example: the image, its labels, and its features in float16."""

        def record(number: int) -> bytes:
            return serialization.encode(views(number))

        total = count * len(views.examples)
        keys = list(threads.in_order(lambda number: key_of(record(number)), range(total)[:limit]))
        stored = self._views.get(keys, functools.partial(threads.in_order, record))
        features = self._features("training", stored, len(keys), len(views.examples), _in_float16)
        return StoredExamples(views.examples, total, stored, features)

    def for_validation(self, examples: Examples, limit: int | None = None) -> StoredExamples:
        """The features stay float32, so that the score is that of the export."""
        count = len(examples)
        features = self._features("validation", examples, min(count, limit or count), count, dict)
        return StoredExamples(examples, count, examples, features)

    def _features(
        self, name: str, examples: Examples | Records, total: int, per_pass: int, convert: Callable[[Example], Example]
    ) -> Records:
        def make(numbers: Sequence[int]) -> Iterator[bytes]:
            for features in self._extractor.extract(examples[number]["image"] for number in numbers):
                yield serialization.encode(convert(features))
                bar.update()
            if bar.disable:
                log.info("Cached the features of %d more of the %d %s images.", len(numbers), total, name)

        keys = list(threads.in_order(lambda number: image_key(examples[number]["image"]), range(total)))
        packs = _batched_packs(per_pass, total) if self._extractor.is_batched else None
        for pack in packs or ():
            whole = key_of("".join(keys[pack.start : pack.stop]).encode())
            keys[pack.start : pack.stop] = [key_of(f"{whole} {place}".encode()) for place in range(len(pack))]
        with progress_bar(f"Caching {name} features", "image", total=total) as bar:
            return self._stores[name].get(keys, make, packs, lambda done: bar.update(done - bar.n))

    def estimate(self, name: str, example: Callable[[int], Example], count: int) -> float:
        """The seconds that the backbone will take for the new ones among `count` images of a split."""
        images = list(threads.in_order(lambda number: example(number)["image"], spread(count, _LOOKED_FOR)))
        keys = list(map(image_key, images))
        missing = self._stores[name].missing(keys)
        new = [image for image, key in zip(images, keys, strict=True) if key in missing]
        if not new:
            return 0.0
        began = time.monotonic()
        timed = sum(1 for _ in self._extractor.extract(new[:_TIMED]))
        return (time.monotonic() - began) / timed * count * len(new) / len(images)
