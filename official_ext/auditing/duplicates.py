"""Finds images that are also in another split: as they are, or resized, re-encoded, brightened, mirrored or turned.

An image is described by the coarse frequencies of its brightness, which those changes keep, or only swap and negate.
"""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import cv2
import numpy as np

from official_ext.auditing.reviewing import as_csv
from official_ext.common import logs
from official_ext.data.dataset import Dataset
from official_ext.data.source import BadFileError, Item

LEAST_SIMILARITY = 0.85

_SIDE, _FREQUENCIES = 32, 12
_BLOCK, _THREADS = 256, 4
# Less detail than this share of the brightness is a blank image, and those are all alike.
_LEAST_CONTRAST = 2e-3
_ORDERS = np.arange(_FREQUENCIES)
# Nearly all of a photograph's energy is in its lowest frequencies. These weights even that out.
_WEIGHTS = np.hypot(_ORDERS[:, None], _ORDERS)
_MIRROR = (-1.0) ** _ORDERS


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """An image of another `split`. `similarity` is a correlation, and 1 for the same picture."""

    item: Item
    split: str
    similarity: float
    is_turned: bool

    def __str__(self) -> str:
        return f"near-duplicate of {self.item.name} in the {self.split} split" + ", mirrored or turned" * self.is_turned


def describe(image: np.ndarray) -> np.ndarray:
    """[frequencies, frequencies] of length 1; zeros for a blank image."""
    step = max(1, min(image.shape[:2]) // (8 * _SIDE))
    grey = np.nan_to_num(image[::step, ::step], posinf=0, neginf=0).mean(axis=2, dtype=np.float32)
    spectrum = cv2.dct(cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))[:_FREQUENCIES, :_FREQUENCIES]
    length = np.linalg.norm(weighted := spectrum * _WEIGHTS)
    is_blank = not length > _LEAST_CONTRAST * abs(spectrum[0, 0])
    return np.asarray(weighted * 0 if is_blank else weighted / length, np.float32)


def _turns(spectra: np.ndarray) -> Iterator[np.ndarray]:
    """The descriptions of the images in each of the eight ways to lay them, flattened; first as they are."""
    for own, rows, columns in itertools.product((spectra, spectra.swapaxes(1, 2)), (1, _MIRROR[:, None]), (1, _MIRROR)):
        yield (own * rows * columns).astype(np.float32).reshape(len(spectra), -1)


def _of_item(item: Item) -> np.ndarray:
    try:
        return describe(item.load()["image"])
    except BadFileError:  # `check` names those. They cannot leak.
        return np.zeros(_WEIGHTS.shape, np.float32)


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
    others, found = _other_items(dataset, split), dict[int, Duplicate]()
    if (first := next(others, None)) is None:
        return {}
    examples, others = dataset["validation"], itertools.chain([first], others)
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool, logs.progress_bar("Comparing", "image") as bar:
        own = np.stack(list(pool.map(lambda index: describe(examples[index]["image"]).ravel(), range(len(examples)))))
        best = np.full(len(own), LEAST_SIMILARITY)
        while block := list(itertools.islice(others, _BLOCK)):
            for turn, spectra in enumerate(_turns(np.stack(list(pool.map(_of_item, [item for _, item in block]))))):
                similarities = own @ spectra.T
                # A symmetric image is not to count as mirrored by a rounding error.
                for index in np.flatnonzero(similarities.max(axis=1) > best + 1e-4).tolist():
                    name, item = block[place := similarities[index].argmax()]
                    best[index] = similarities[index, place]
                    found[index] = Duplicate(item, name, min(float(best[index]), 1), turn > 0)
            bar.update(len(block))
    return found


def closest_first(found: Mapping[int, Duplicate]) -> list[tuple[int, Duplicate]]:
    return sorted(found.items(), key=lambda pair: (-pair[1].similarity, pair[0]))


def table(found: Mapping[int, Duplicate], names: Sequence[str]) -> bytes:
    """duplicates.csv."""
    rows = ((names[index], each.item.name, each.split, each.similarity) for index, each in closest_first(found))
    return as_csv(("file_name", "duplicate_of", "split", "similarity"), rows)
