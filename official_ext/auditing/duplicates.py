"""Finds the images of a split that are also in another one, as they are or as changed copies."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from official_ext.auditing.reviewing import as_csv
from official_ext.common import logs
from official_ext.data import threads
from official_ext.data.dataset import Dataset
from official_ext.data.source import BadFileError, Item
from official_ext.data.splits import likeness


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """An image of another `split`. `similarity` is a correlation, and 1 for the same picture."""

    item: Item
    split: str
    similarity: float
    is_turned: bool

    def __str__(self) -> str:
        return f"near-duplicate of {self.item.name} in the {self.split} split" + ", mirrored or turned" * self.is_turned


def _signature(item: Item) -> np.ndarray:
    try:
        return likeness.signature(item.load()["image"])
    except BadFileError:  # `check` names those. They cannot leak.
        return np.zeros(likeness.SIZE, np.uint8)


def _other_items(dataset: Dataset, split: str) -> Iterator[tuple[str, Item]]:
    own, names = dataset.source_name("validation"), set(dataset["validation"].summary.names)
    for name, other in dataset.source.splits.items():
        try:
            if name != own:
                yield from ((name, item) for item in other.items())
            elif dataset.validation_origin == "holdout":
                rest = "validation" if split == "train" else "train"
                yield from ((rest, item) for item in other.items() if item.name not in names)
        except BadFileError as error:
            logs.log.warning("Not all of the %s split was searched for duplicates: %s", name, error)


def find(dataset: Dataset, split: str) -> dict[int, Duplicate]:
    """By index in the scored split, the most similar image of the data's other splits, where it is near enough."""
    if not (others := list(_other_items(dataset, split))):
        return {}
    examples, signatures = dataset["validation"], np.zeros((len(others), likeness.SIZE), np.uint8)
    own = np.stack([likeness.signature(examples[index]["image"]) for index in range(len(examples))])
    with logs.progress_bar("Comparing", "image") as bar:
        for index, signature in enumerate(threads.in_order(_signature, (item for _, item in others))):
            signatures[index] = signature
            bar.update()
    # The most similar comes last, and replaces the others.
    pairs = np.sort(likeness.copies(own, signatures), order="similarity")[
        ["first", "second", "similarity", "is_turned"]
    ]
    return {
        index: Duplicate(others[other][1], others[other][0], similarity, is_turned)
        for index, other, similarity, is_turned in pairs.tolist()
    }


def closest_first(found: Mapping[int, Duplicate]) -> list[tuple[int, Duplicate]]:
    return sorted(found.items(), key=lambda pair: (-pair[1].similarity, pair[0]))


def table(found: Mapping[int, Duplicate], names: Sequence[str]) -> bytes:
    """duplicates.csv."""
    rows = ((names[index], each.item.name, each.split, each.similarity) for index, each in closest_first(found))
    return as_csv(("file_name", "duplicate_of", "split", "similarity"), rows)
