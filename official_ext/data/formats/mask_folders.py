"""Tells from their files that folders hold other images' masks, whatever they are called."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from official_ext.data import images
from official_ext.data.formats import folders, mask_values, pairs
from official_ext.data.source import BadFileError

# Among more folders, only those that are named for masks are opened.
MOST_FOLDERS = 8

_SAMPLE, _MOST_COLORS, _LEAST_FLAT_SHARE = 4, 64, 0.8
_NAMED = re.compile(r"mask|label|annot|truth|target|segm|semantic|manual|(?<![a-z])(?:gts?|anns?|segs?)(?![a-z])", re.I)


@dataclasses.dataclass(frozen=True)
class _Look:
    size: tuple[int, ...] = ()
    colors: int = _MOST_COLORS + 1
    is_flat: bool = False

    def suits_a_mask(self, may_be_soft: bool) -> bool:
        return self.colors <= _MOST_COLORS or (may_be_soft and self.is_flat)


def _look(path: str) -> _Look:
    try:
        picture = images.open_picture(images.read_bytes(path), path)
    except BadFileError:
        return _Look()
    rows = np.asarray(picture if len(picture.getbands()) == 1 else picture.convert("RGB"))[:: 1 + picture.height // 64]
    values = rows if rows.ndim == 2 else rows @ np.array([1 << 16, 1 << 8, 1])
    is_flat = np.count_nonzero(values[:, 1:] == values[:, :-1]) > _LEAST_FLAT_SHARE * values.size
    return _Look(picture.size, len(mask_values.classes_in(values)), bool(is_flat))


def _may_be_masks(folder: str, is_named: bool) -> bool:
    first = list(itertools.islice(folders.walk(folder, folders.IMAGE_SUFFIXES), 1))
    if not first or (not is_named and folders.suffix(first[0]) in (".jpg", ".jpeg")):
        return False
    return _look(first[0]).suits_a_mask(is_named)


def _go_together(photos: str, masks: str, is_named: bool) -> bool:
    found = pairs.pair_folders(photos, masks)
    if len(found.pairs) <= max(len(found.problems), len(found.unused_masks)):
        return False
    sample = found.pairs[:: 1 + len(found.pairs) // _SAMPLE]
    looks = [(_look(photo), _look(mask)) for photo, mask in sample]
    if not all(photo.size == mask.size and mask.suits_a_mask(is_named) for photo, mask in looks):
        return False
    # Drawings and digits have few colours too, but in every class.
    is_plain = is_named and all(mask.suits_a_mask(False) for _, mask in looks)
    stands_out = is_plain or not any(photo.suits_a_mask(is_named) for photo, _ in looks)
    return stands_out and any(mask.colors > 1 for _, mask in looks)


def among(inside: Mapping[str, str], named_only: bool = False) -> Iterator[tuple[str, str]]:
    """Each folder of images with a folder of pictures that have their names and sizes, and few colours."""
    named = [name for name in inside if _NAMED.search(name)]
    tried = named if named_only or len(inside) > MOST_FOLDERS else list(inside)
    for masks in tried[:MOST_FOLDERS]:
        if _may_be_masks(inside[masks], masks in named):
            others = [name for name in inside if name != masks and (masks not in named or name not in named)]
            for photos in others[:MOST_FOLDERS]:
                if _go_together(inside[photos], inside[masks], masks in named):
                    yield inside[photos], inside[masks]


def _only(folder: str) -> tuple[str, str] | None:
    found = list(itertools.islice(among(folders.subfolders(folder), named_only=True), 2))
    return found[0] if len(found) == 1 else None


def find(root: str) -> pairs.Paired | None:
    """As `pairs.find`, for folders such as `Original/` and `Ground Truth/`, at the top or in each split."""
    if found := _only(root):
        return pairs.of_folders(root, *found)
    divided = folders.split_folders(root)
    inside = {split: _only(path) for split, path in divided.items()}
    if not any(inside.values()):
        return None
    splits = {split: pairs.pair_folders(*(found or (divided[split], None))) for split, found in inside.items()}
    return pairs.Paired("<split>/images and <split>/masks", root, splits, folders.outside_splits(root))
