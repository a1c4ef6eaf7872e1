"""What is learned about a split while it is decoded."""

import collections
import dataclasses
import hashlib
from typing import Any

import numpy as np

from official_ext.data.source import BadFileError, Example, Item, Problem, collecting_notes
from official_ext.kinds import Declared, check_labels, count_labels


@dataclasses.dataclass
class Facts:
    """One example as it was decoded, before any shrinking."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    digest: int
    class_counts: dict[int, int]
    notes: collections.Counter[str]


def inspect(item: Item, kinds: Declared = None) -> tuple[Example, Facts] | Problem:
    """Decodes an item, or says what is wrong with it."""
    try:
        with collecting_notes() as notes:
            example = item.load()
    except BadFileError as error:
        return error.problem
    if fault := check_labels(example, kinds):
        return Problem(item.name, fault)
    image = example["image"]
    digest = int.from_bytes(hashlib.sha256(np.ascontiguousarray(image).data).digest()[:7], "little")
    return example, Facts(item.name, image.shape, image.dtype.name, digest, count_labels(example, kinds), notes)


@dataclasses.dataclass
class Summary:
    """A split's facts. The lists have an entry for each example."""

    fingerprint: str = ""
    channels: int = 0
    dtype: str = "uint8"
    names: list[str] = dataclasses.field(default_factory=list)
    heights: list[int] = dataclasses.field(default_factory=list)
    widths: list[int] = dataclasses.field(default_factory=list)
    digests: list[int] = dataclasses.field(default_factory=list)
    top_labels: list[int] = dataclasses.field(default_factory=list)
    class_counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    notes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def add(self, facts: Facts) -> bool:
        """Counts an example, unless it does not fit those before it; then it is a problem."""
        if self.names and facts.shape[2] != self.channels:
            message = f"has {facts.shape[2]} bands, but {self.names[0]} has {self.channels}. Make them agree."
            self.problems.append(Problem(facts.name, message))
            return False
        self.channels, self.dtype = facts.shape[2], facts.dtype
        self.names.append(facts.name)
        self.heights.append(facts.shape[0])
        self.widths.append(facts.shape[1])
        self.digests.append(facts.digest)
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
