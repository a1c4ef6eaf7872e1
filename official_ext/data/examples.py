"""A split with random access: from the cache, or from the user's files in place."""

import abc
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import fingerprint, records
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Problem, Split
from official_ext.data.summary import Summary, inspect

STREAM_SAMPLE = 512


class Examples(abc.ABC):
    """Decoded examples by index. Reading is safe from several threads, and each read is a new copy."""

    summary: Summary

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Example: ...

    def sample(self, limit: int) -> Iterator[Example]:
        """All examples, or `limit` of them evenly spread, for statistics."""
        return (self[index] for index in spread(len(self), limit))


def spread(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


class CachedExamples(Examples):
    """Reads one cache entry. It holds the file open, so it outlives the entry's eviction."""

    def __init__(self, path: Path, spans: np.ndarray, summary: Summary) -> None:
        self.summary = summary
        self._path, self._spans = path, spans
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        start, end = self._spans[index].tolist()
        record = bytearray(end - start)
        # A read, not a memory map, whose pages would count as this process's memory.
        if os.preadv(self._descriptor, [record], start) != len(record):
            raise UserError(f"{self._path}: this cache file was cut short. Start again, and it is rebuilt.")
        return records.decode(record)

    def keep_only(self, indices: Sequence[int]) -> None:
        self._spans = self._spans[list(indices)]
        for column in ("names", "heights", "widths", "digests", "top_labels"):
            values = getattr(self.summary, column)
            setattr(self.summary, column, [values[index] for index in indices])


class StreamedExamples(Examples):
    """Decodes the user's files at each read. Its summary is that of a sample."""

    def __init__(self, split: Split, limit: SizeLimit | None, skip_bad_files: bool) -> None:
        if not split.seekable:
            raise UserError(
                "task.train_data.stream: compressed TFRecords cannot be read in place."
                " Decompress them, or turn the setting off."
            )
        self._items, self._limit = list(split.items()), limit
        self._skip_bad_files = skip_bad_files
        self._skipped: set[int] = set()
        self.summary = Summary(fingerprint.size_fingerprint(split))
        for index in spread(len(self), STREAM_SAMPLE):
            result = inspect(self._items[index])
            if isinstance(result, Problem):
                self.summary.problems.append(result)
            else:
                self.summary.add(result[1])

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Example:
        while True:
            try:
                example = self._items[index].load()
                return self._limit.apply(example) if self._limit else example
            except BadFileError as error:
                if not self._skip_bad_files or len(self._skipped) == len(self):
                    raise
                if index not in self._skipped:
                    self._skipped.add(index)
                    log.warning("Skipped (%d so far): %s", len(self._skipped), error)
                index = (index + 1) % len(self)
