"""A first look at the data, before it is cached: the rule for its pixels, and a sample of its training split."""

import contextlib
import dataclasses
import functools
import hashlib
import heapq
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext import config
from official_ext.common.registry import READERS
from official_ext.data import folders
from official_ext.data.examples import inspect, spread
from official_ext.data.images import decoding, high_bit_depth, pixel_rule
from official_ext.data.images.pixel_rule import BANDS_KEY, RANGE_KEY, PixelRule
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Problem, Source, Split
from official_ext.data.workers import threads
from official_ext.kinds import Declared, Windows

# How many images the pixel range is chosen from; and how many, at what size, the automatic settings.
_RANGE_SAMPLE = 1024
_SURVEY_SAMPLE, _SURVEY_SIZE = 48, SizeLimit(1024, "longest")
Remember = Callable[[Split, Any, Callable[[], Any]], Any]

_MOST_VALUES = 1 << 18
# The share of an image's values, at each end, that may be dead or hot pixels.
_OUTLIERS = 0.001
# What cameras and GIS tools fill gaps with, often with no tag that says so.
_FILLS, _HUGE = (0, 65535, -9999, -32767, -32768), 1e30
_USUAL_TOPS = (1, 255, 65535)
_EIGHT_BIT_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".gif", ".webp", ".bmp"}
_EIGHT_BIT_SUFFIXES |= {".avif", ".heic", ".heif", ".hif"}


class _Levels(NamedTuple):
    """One image's extremes, and those of the bulk of its values, if any are not fills."""

    extremes: tuple[float, float]
    bulk: tuple[float, float] | None
    full_scale: float

    @classmethod
    def of(cls, values: np.ndarray) -> "_Levels | None":
        flat = pixel_rule.known(values)
        flat = flat[np.abs(flat) < _HUGE] if flat.dtype.kind == "f" else flat
        if not flat.size:
            return None
        some = (
            flat if flat.size <= _MOST_VALUES else flat[np.random.default_rng(0).integers(flat.size, size=_MOST_VALUES)]
        )
        some = some[~np.isin(some, _FILLS)]
        bulk = np.quantile(some, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist() if some.size else None
        return cls((float(flat.min()), float(flat.max())), bulk, pixel_rule.full_scale(values))


def _range_of(found: Sequence[_Levels]) -> list[float]:
    """From the least value to the greatest, but for outliers that would take most of the contrast."""
    extremes, bulk = np.array([each.extremes for each in found]), np.array([each.bulk for each in found if each.bulk])
    if bulk.size and (span := np.ptp(bulk)):
        extremes = np.append(bulk, extremes[(extremes >= bulk.min() - span) & (extremes <= bulk.max() + span)])
    low, high = float(extremes.min()), float(extremes.max())
    # Images that fill a usual scale keep their levels.
    for top in _USUAL_TOPS:
        if low >= 0 and high <= top and 2 * (high - low) >= top:
            return [0, top]
    return [low, high] if low < high else [min(low, 0), max(high, found[0].full_scale)]


def _may_be_deep(path: str) -> bool:
    with contextlib.suppress(OSError):  # Checking the split names it.
        if os.path.getsize(path):  # Opening a named pipe would block.
            with open(path, "rb") as file:
                return high_bit_depth.may_be_deep(file)
    return False


def _image_files(split: Split) -> tuple[bool, list[str]]:
    """Whether the split has image files, and those whose extension allows more than 8 bits."""
    paths = [(path, folders.suffix(path)) for path in map(str, split.files)]
    paths = [(path, suffix) for path, suffix in paths if suffix in decoding.IMAGE_SUFFIXES]
    return bool(paths), [path for path, suffix in paths if suffix not in _EIGHT_BIT_SUFFIXES]


def _sample(split: Split, paths: Sequence[str], is_streamed: bool) -> Iterable[Item]:
    """The items whose files' headers allow more than 8 bits, or with no `paths`, the first records."""
    if not paths or not split.seekable:
        return itertools.islice(split.items(), _RANGE_SAMPLE)
    paths = [paths[index] for index in spread(len(paths), _RANGE_SAMPLE)] if is_streamed else paths
    deep = set(itertools.compress(paths, map(_may_be_deep, paths)))
    items = list(split.items()) if deep else []
    items = [item for item in items if item.name in deep or item.name.rpartition("#")[0] in deep] or items
    return [items[index] for index in spread(len(items), _RANGE_SAMPLE)]


def _encoded_images(sample: Callable[[], Iterable[Item]]) -> Iterator[tuple[bytes, str]]:
    with contextlib.suppress(BadFileError):  # Checking the split names it.
        for item in sample():
            with contextlib.suppress(BadFileError):
                if (file := decoding.first_file_of(item.load)) is None:
                    return  # The reader has a decoder of its own.
                yield file


def _levels_of(sample: Callable[[], Iterable[Item]], bands: tuple[int, ...]) -> list[_Levels]:
    def levels(file: tuple[bytes, str]) -> _Levels | None:
        with contextlib.suppress(BadFileError):
            values = decoding.deep_values(*file, bands)
            return None if values is None else _Levels.of(values)
        return None

    return list(filter(None, threads.in_order(levels, _encoded_images(sample), items_per_job=1)))


def _levels_in(split: Split, bands: tuple[int, ...], is_streamed: bool, remember: Remember) -> list[_Levels]:
    """A split of JPEG files is settled by their names, and one of PNG files by their headers, which are read once."""
    has_images, paths = _image_files(split)
    if not split.files or (has_images and not paths):
        return []
    survey = functools.partial(_levels_of, functools.partial(_sample, split, paths, is_streamed), bands)
    return [_Levels(*each) for each in remember(split, [pixel_rule.RULE, bands, is_streamed], survey)]


def _load(rule: PixelRule, load: Callable[[], Example]) -> Example:
    with pixel_rule.using(rule):
        return load()


def _items(rule: PixelRule, items: Callable[[], Iterable[Item]]) -> Iterator[Item]:
    return (dataclasses.replace(item, load=functools.partial(_load, rule, item.load)) for item in items())


def _has_tiffs(source: Source) -> bool:
    paths = (str(path) for split in source.splits.values() for path in split.files)
    return any(folders.suffix(path) in (".tif", ".tiff") for path in paths)


def with_rule(source: Source, task: config.TaskConfig, stored: PixelRule | None, remember: Remember) -> Source:
    """The source, read by the settings, else by the `stored` rule of its run, else by one that is chosen now."""
    rule = (stored or PixelRule()).with_settings(task.data.pixel_range, task.data.image_bands)
    warnings = list(source.warnings)
    if source.format in READERS and "photograph" not in READERS[source.format].part.image_types:
        if rule.value_range or rule.bands:
            warnings.append(f"{RANGE_KEY} and {BANDS_KEY} have no effect on rasters. See task.bands and task.scale.")
        return dataclasses.replace(source, warnings=warnings)
    if rule != stored:
        splits = source.splits.values()
        found = [each for split in splits for each in _levels_in(split, rule.bands, task.train_data.stream, remember)]
        if found and not (stored or rule.value_range):
            rule = rule.with_settings(_range_of(found), None)
        if task.data.pixel_range and not found:
            warnings.append(f"{RANGE_KEY} has no effect on this data: no image of more than 8 bits was seen.")
        if task.data.image_bands and not _has_tiffs(source):
            warnings.append(f"{BANDS_KEY} has no effect on this data: it has no TIFF files.")
    if rule == PixelRule():
        return source
    by_rule = {
        name: dataclasses.replace(split, items=functools.partial(_items, rule, split.items))
        for name, split in source.splits.items()
    }
    rules = {**source.rules, pixel_rule.RULE: rule.to_json()}
    return dataclasses.replace(source, splits=by_rule, rules=rules, warnings=warnings)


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
            return None if isinstance(result, Problem) else (_SURVEY_SIZE.apply(result[0], kinds), result[1].shape[:2])

        if split is None:
            return cls(0, [], [])
        try:
            names = [item.name for item in split.items()]
            count, chosen = len(names), stable_sample(names, _SURVEY_SAMPLE)
            sample = (item for index, item in enumerate(split.items()) if index in chosen)
            good = list(filter(None, threads.in_order(read, sample)))
        except BadFileError:
            return cls(0, [], [])
        return cls(count, [example for example, _ in good], [size for _, size in good], len(chosen) - len(good))
