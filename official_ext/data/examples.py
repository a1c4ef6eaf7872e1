"""A split with random access, from the cache or from the user's files in place, and what decoding it found."""

import abc
import collections
import contextlib
import copy
import dataclasses
import hashlib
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
from official_ext.data import fingerprint, serialization
from official_ext.data.images import likeness
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Problem, Split, collecting_notes
from official_ext.kinds import Declared, check_labels, count_labels
from official_ext.kinds.dispatch import complete_labels, counted_unit

# How many examples of a streamed split are checked beforehand.
STREAM_SAMPLE = 512


@dataclasses.dataclass
class Facts:
    """One example as it was decoded, before any shrinking."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    identity: str
    class_counts: dict[int, int]
    notes: collections.Counter[str]
    group: str = ""
    label_unit: str = ""
    empty_bands: Sequence[int] = ()

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "class_counts": [[int(label), int(n)] for label, n in self.class_counts.items()]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Facts":
        counters = {"class_counts": dict(stored["class_counts"]), "notes": collections.Counter(stored["notes"])}
        return cls(**{**stored, **counters})


def _empty_bands(image: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isfinite(image).any(axis=(0, 1))).tolist() if image.dtype.kind == "f" else []


def identity_of(image: np.ndarray) -> str:
    """A hash of the decoded image alone. Runs store these, so it must never change."""
    digest = hashlib.sha256(f"{image.shape} {image.dtype.name}".encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()[:16]


def top_label(example: Example, kinds: Declared) -> int:
    """The largest class index in the example, or -1."""
    return max(count_labels(example, kinds), default=-1)


def inspect(item: Item, kinds: Declared = None) -> tuple[Example, Facts] | Problem:
    """Decodes an item, or says what is wrong with it."""
    try:
        with collecting_notes() as notes:
            example = item.load()
    except BadFileError as error:
        return error.problem
    if fault := check_labels(example, kinds):
        return Problem(item.name, fault)
    example = complete_labels(example, kinds)
    image = example["image"]
    counts = count_labels(example, kinds)
    facts = Facts(item.name, image.shape, image.dtype.name, identity_of(image), counts, notes, item.group)
    facts.label_unit, facts.empty_bands = counted_unit(example, kinds), _empty_bands(image)
    return example, facts


@dataclasses.dataclass
class Summary:
    """A split's facts. The lists from `names` to `top_labels` have an entry for each example.

    Attributes:
        identities: Each image's `identity_of`, which a new name or label leaves as it is.
        label_unit: What `class_counts` counts, such as `box`; empty for labels that have no classes.
        empty_bands: The bands, counted from 0, that have no finite value in any example.
    """

    fingerprint: str = ""
    channels: int = 0
    dtype: str = "uint8"
    names: list[str] = dataclasses.field(default_factory=list)
    heights: list[int] = dataclasses.field(default_factory=list)
    widths: list[int] = dataclasses.field(default_factory=list)
    identities: list[str] = dataclasses.field(default_factory=list)
    top_labels: list[int] = dataclasses.field(default_factory=list)
    class_counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    notes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    label_unit: str = ""
    empty_bands: list[int] = dataclasses.field(default_factory=list)

    @property
    def lacks_labels(self) -> bool:
        """Whether the examples are of a kind that has classes, and none has any."""
        return bool(self.label_unit) and not self.class_counts

    def band_mismatch(self, bands: int) -> str:
        """The message for an example with this many bands, unless the others have as many."""
        if bands == self.channels:
            return ""
        return f"has {bands} bands, but {self.names[0]} has {self.channels}. Make them agree."

    def keep_only(self, indices: Sequence[int]) -> None:
        for column in ("names", "heights", "widths", "identities", "top_labels"):
            values = getattr(self, column)
            setattr(self, column, [values[index] for index in indices])

    def add(self, facts: Facts) -> bool:
        """Counts an example, unless it does not fit those before it; then it is a problem."""
        if self.names and (message := self.band_mismatch(facts.shape[2])):
            self.problems.append(Problem(facts.name, message))
            return False
        self.channels, self.dtype = facts.shape[2], facts.dtype
        self.label_unit = self.label_unit or facts.label_unit
        self.empty_bands = [band for band in facts.empty_bands if band in self.empty_bands or not self.names]
        self.names.append(facts.name)
        self.heights.append(facts.shape[0])
        self.widths.append(facts.shape[1])
        self.identities.append(facts.identity)
        self.top_labels.append(max(facts.class_counts, default=-1))
        self.class_counts.update(facts.class_counts)
        self.notes.update(facts.notes)
        return True

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "problems": [dataclasses.asdict(problem) for problem in self.problems]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Summary":
        summary = cls(**stored)
        summary.class_counts = collections.Counter({int(k): n for k, n in stored["class_counts"].items()})
        summary.notes = collections.Counter(stored["notes"])
        summary.problems = [Problem(**problem) for problem in stored["problems"]]
        return summary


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
        return serialization.decode(self._file.read(*self._spans[index].tolist()))

    def mapped(self, index: int) -> Example:
        return serialization.decode(self._file.map(*self._spans[index].tolist()))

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
