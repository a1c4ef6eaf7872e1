"""A split with random access: from the cache, or from the user's files in place."""

import abc
import contextlib
import copy
import json
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import fingerprint, records
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Problem, Split
from official_ext.data.splits import likeness
from official_ext.data.summary import Facts, Summary, inspect, top_label
from official_ext.kinds import Declared, check_labels
from official_ext.kinds.labels import complete_labels

STREAM_SAMPLE = 512


class Examples(abc.ABC):
    """Decoded examples by index. Reading is safe from several threads, and each read is a new copy.

    They pickle, to be read in another process of this machine. Streamed ones do so where their items do.

    Attributes:
        scan: Of the whole split that they were read from. Only those that the cache gives have one.
    """

    summary: Summary
    scan: "Scan"

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    def mapped(self, index: int) -> Example:
        """An example to take a small part of, and not to change. Its arrays may be read only as they are used."""
        return self[index]

    def keep_only(self, indices: Sequence[int]) -> None:
        """Drops the other examples. Only a split that was checked whole can."""
        raise NotImplementedError

    def sample(self, limit: int) -> Iterator[Example]:
        """All examples, or `limit` of them evenly spread, for statistics."""
        return (self[index] for index in spread(len(self), limit))


def spread(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


class OpenFile:
    """A cache file that is held open, so that it outlives its entry's eviction. A pickled one opens itself again."""

    def __init__(self, path: Path, opened_as: str | Path = "") -> None:
        self.path = path
        self._descriptor = os.open(opened_as or path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def read(self, start: int, end: int) -> memoryview:
        data = np.empty(end - start, np.uint8).data  # A bytearray would be filled with zeros first.
        # A read, not a memory map, whose pages would count as this process's memory.
        if os.preadv(self._descriptor, [data], start) != len(data):
            raise UserError(f"{self.path}: this cache file was cut short. Start again, and it is rebuilt.")
        return data

    def map(self, start: int, end: int) -> memoryview:
        """As `read`, but only the pages that are used are read, and they are freed with the last view of them."""
        if self.status().st_size < end:
            return self.read(start, end)
        first = start - start % mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(self._descriptor, end - first, access=mmap.ACCESS_READ, offset=first))[
            start - first :
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        status = self.status()
        return _open_again, (self.path, f"/proc/{os.getpid()}/fd/{self._descriptor}", status.st_ino, status.st_size)


def _open_again(path: Path, senders_link: str, inode: int, size: int) -> OpenFile:
    """Opens the entry, which its key makes the same even if it was built again; or else the sender's open file."""
    with contextlib.suppress(OSError):
        if (file := OpenFile(path)).status().st_size == size:
            return file
    with contextlib.suppress(OSError):
        status = os.stat(senders_link)
        if (status.st_ino, status.st_size) == (inode, size):
            return OpenFile(path, senders_link)
    raise UserError(f"{path}: this cache file was removed while it was in use. Start again, and it is rebuilt.")


class Scan:
    """What decoding a split found out about each usable example. The cache keeps it beside the example."""

    def __init__(self, file: OpenFile, spans: np.ndarray) -> None:
        self._file, self._spans = file, spans

    @staticmethod
    def encode(position: int, facts: Facts, signature: bytes) -> bytes:
        text = json.dumps([position, facts.to_json()]).encode()
        # The arrays of the next record stay aligned.
        return signature + text + b" " * (-(len(signature) + len(text)) % 8)

    def facts(self) -> Iterator[tuple[int, Facts]]:
        """Each example's position among the split's items, and its facts."""
        for start, end in self._spans.tolist():
            position, stored = json.loads(bytes(self._file.read(start + likeness.SIZE, end)))
            yield position, Facts.from_json(stored)

    def signatures(self) -> np.ndarray:
        signatures = np.empty((len(self._spans), likeness.SIZE), np.uint8)
        for row, start in zip(signatures, self._spans[:, 0].tolist(), strict=True):
            row[:] = np.frombuffer(self._file.read(start, start + likeness.SIZE), np.uint8)
        return signatures


class CachedExamples(Examples):
    """Reads one cache entry."""

    def __init__(self, path: Path, spans: np.ndarray, summary: Summary) -> None:
        self.summary = summary
        self._file, self._spans = OpenFile(path), spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        return records.decode(self._file.read(*self._spans[index].tolist()))

    def mapped(self, index: int) -> Example:
        return records.decode(self._file.map(*self._spans[index].tolist()))

    def part(self, indices: Sequence[int], summary: Summary) -> "CachedExamples":
        part = copy.copy(self)
        part._spans, part.summary = self._spans[list(indices)], summary
        return part

    def keep_only(self, indices: Sequence[int]) -> None:
        self._spans = self._spans[list(indices)]
        self.summary.keep_only(indices)


class CheckedExamples(Examples):
    """Decodes the user's files at each read. All were checked first, and none stands in for another."""

    def __init__(self, items: Sequence[Item], summary: Summary, kinds: Declared = None) -> None:
        self._items, self.summary, self._kinds = items, summary, kinds

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Example:
        item, summary = self._items[index], self.summary
        example = item.load()
        checked = (summary.heights[index], summary.widths[index], summary.channels), summary.top_labels[index]
        if (example["image"].shape, top_label(example, self._kinds)) != checked:
            raise BadFileError(item.name, "has changed since it was checked. Put it back, and start again.")
        return complete_labels(example, self._kinds)

    def keep_only(self, indices: Sequence[int]) -> None:
        self._items = [self._items[index] for index in indices]
        self.summary.keep_only(indices)


def unknown_label(label: int, count: int) -> str:
    """The message for an example with a label outside the classes."""
    return (
        f"has the label value {label}, but the {count} classes are 0 to {count - 1}."
        " Correct its labels, or list every class in task.data.classes."
    )


def require_seekable(split: Split, key: str) -> None:
    if not split.seekable:
        raise UserError(
            f"{key}: compressed TFRecords cannot be read in place. Decompress them, or turn the setting off."
        )


class StreamedExamples(Examples):
    """Decodes the user's files at each read, and checks them then. Its summary is that of a sample.

    Attributes:
        class_count: Labels from this value on are refused. The data set sets it once it knows its classes.
    """

    def __init__(self, split: Split, limit: SizeLimit | None, skip_bad_files: bool, kinds: Declared = None) -> None:
        require_seekable(split, "task.train_data.stream")
        self._items, self._limit, self._kinds = list(split.items()), limit, kinds
        self._skip_bad_files = skip_bad_files
        self._skipped: set[int] = set()
        self.class_count: int | None = None
        self.summary = Summary(fingerprint.size_fingerprint(split))
        sample = spread(len(self), STREAM_SAMPLE)
        for index in sample:
            result = inspect(self._items[index], kinds)
            if isinstance(result, Problem):
                self.summary.problems.append(result)
            else:
                self.summary.add(result[1])
        self._look_for_what_the_sample_lacks(set(sample))

    def _look_for_what_the_sample_lacks(self, sample: set[int]) -> None:
        """Labels may be rare. The data is refused for having none only after all of it has been seen."""
        summary = self.summary
        for index, item in enumerate(self._items):
            if not (summary.lacks_labels or summary.empty_bands):
                break
            if index not in sample and not isinstance(result := inspect(item, self._kinds), Problem):
                facts = result[1]
                if (summary.lacks_labels and facts.class_counts) or set(summary.empty_bands) - set(facts.empty_bands):
                    summary.add(facts)

    def __len__(self) -> int:
        return len(self._items)

    def _load(self, item: Item) -> Example:
        example = item.load()
        if fault := check_labels(example, self._kinds):
            raise BadFileError(item.name, fault)
        if self.class_count is not None and (label := top_label(example, self._kinds)) >= self.class_count:
            raise BadFileError(item.name, unknown_label(label, self.class_count))
        if self.summary.names and (message := self.summary.band_mismatch(example["image"].shape[2])):
            raise BadFileError(item.name, message)
        example = complete_labels(example, self._kinds)
        return self._limit.apply(example, self._kinds) if self._limit else example

    def __getitem__(self, index: int) -> Example:
        while True:
            try:
                return self._load(self._items[index])
            except BadFileError as error:
                if not self._skip_bad_files or len(self._skipped) == len(self):
                    raise
                if index not in self._skipped:
                    self._skipped.add(index)
                    log.warning("Skipped (%d so far): %s", len(self._skipped), error)
                index = (index + 1) % len(self)
