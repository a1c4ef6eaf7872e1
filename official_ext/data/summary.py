"""What is learned about a split while it is decoded."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.data.source import BadFileError, Example, Item, Problem, collecting_notes
from official_ext.kinds import Declared, check_labels, count_labels
from official_ext.kinds.labels import complete_labels, counted_unit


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
