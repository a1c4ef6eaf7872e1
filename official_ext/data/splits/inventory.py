"""What is known of each example of a split, without its pixels: enough to group it, and to recognise it again."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from official_ext.data import fingerprint
from official_ext.data.examples import Scan
from official_ext.data.images import likeness
from official_ext.data.source import BadFileError, Item, Split
from official_ext.data.workers import threads

# A streamed training split with more examples than this is not decoded beforehand. They are known by their names.
MAX_SCANNED = 50_000
BY_NAME = "~"


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The usable examples of one of a source's splits, in order.

    Attributes:
        given: Each one's group, by `task.data.group` or by its reader; empty where neither gives one.
        positions: Each one's place among the split's items, of which some may be unusable.
        signatures: Reads [examples, likeness.SIZE].
    """

    names: list[str]
    identities: list[str]
    given: list[str]
    classes: list[list[int]]
    positions: list[int]
    signatures: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of_scan(cls, scan: Scan) -> "Inventory":
        inventory = cls([], [], [], [], [], scan.signatures)
        for position, facts in scan.facts():
            inventory._add(position, facts.name, facts.identity, facts.group, list(facts.class_counts))
        return inventory

    @classmethod
    def of_names(cls, split: Split) -> "Inventory":
        """Decodes no image."""
        inventory = cls([], [], [], [], [], lambda: np.zeros((len(inventory), likeness.SIZE), np.uint8))
        found = threads.in_order(lambda item: (item, _peek(item)), split.items(), items_per_job=256)
        for position, (item, classes) in enumerate(found):
            inventory._add(position, item.name, name_identity(item.name), item.group, classes)
        return inventory

    def _add(self, position: int, name: str, identity: str, group: str, classes: Sequence[int]) -> None:
        self.positions.append(position)
        self.names.append(name)
        self.identities.append(identity)
        self.given.append(group)
        self.classes.append(sorted({int(label) for label in classes if label >= 0}))


def is_too_large(split: Split) -> bool:
    return any(True for _ in itertools.islice(split.items(), MAX_SCANNED, None))


def _peek(item: Item) -> list[int]:
    try:
        return list(item.peek_classes()) if item.peek_classes else []
    except BadFileError:  # It is named when its turn comes.
        return []


def name_identity(name: str) -> str:
    """Stands in for the identity of an image that is not decoded: its file's name and size, without the folder."""
    size = fingerprint.size_of(name) or fingerprint.size_of(name.rpartition("#")[0])
    return BY_NAME + hashlib.sha256(ascii((os.path.basename(name), size)).encode()).hexdigest()[:16]
