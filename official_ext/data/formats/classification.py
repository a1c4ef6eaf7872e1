"""Reads images with one label each."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import images
from official_ext.data.formats import class_names, data_yaml, folders, locations, masks, records, tfds
from official_ext.data.source import BadFileError, Example, Item, Problem, Request, Source, Split


@dataclasses.dataclass
class _ClassFolders:
    """The images of one split, by class."""

    images: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    loose: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def under(cls, places: Sequence[str]) -> "_ClassFolders":
        found = cls()
        for place in places:
            found.loose += folders.files_in(place, images.IMAGE_SUFFIXES)
            for name, path in folders.subfolders(place).items():
                if inside := folders.list_images(path):
                    found.images.setdefault(class_names.clean(name), []).extend(inside)
        return found


def _load(path: str, label: int) -> Example:
    return {"image": images.read_image(path), "label": np.array(label, np.int64)}


def _split(labelled: Sequence[tuple[int, list[str]]]) -> Split:
    def items() -> Iterator[Item]:
        for label, paths in labelled:
            peek = [label].copy
            yield from (Item(path, functools.partial(_load, path, label), peek_classes=peek) for path in paths)

    files = [path for _, paths in labelled for path in paths]
    return Split(items, files, {"labels": [[label, len(paths)] for label, paths in labelled]})


def from_places(
    request: Request,
    places: Mapping[str, Sequence[str]],
    names: Sequence[str] | None = None,
    warnings: Sequence[str] = (),
) -> Source:
    found = {split: _ClassFolders.under(paths) for split, paths in places.items()}
    warnings = list(warnings)
    if "test" in found and len(found) > 1 and _is_unlabelled(found["test"], found):
        del found["test"]
        warnings.append("The test split is not sorted into the class folders, so it is left out.")
    present = sorted({name for split in found.values() for name in split.images}, key=folders.natural_key)
    classes = request.classes or names or tuple(present)
    index = class_names.indices(classes)
    _refuse_twins(found, index)
    splits, problems = {}, {}
    for split, inside in found.items():
        splits[split] = _split(sorted((index[n], paths) for n, paths in inside.images.items() if n in index))
        wrong = [
            Problem(os.path.dirname(paths[0]), class_names.unknown(name, index))
            for name, paths in inside.images.items()
            if name not in index
        ]
        wrong += [Problem(path, "is in no class folder. Move it into one, or remove it.") for path in inside.loose]
        if wrong:
            problems[split] = wrong
    return Source("class folders", splits, classes, problems=problems, warnings=warnings)


def _is_unlabelled(test: _ClassFolders, found: Mapping[str, _ClassFolders]) -> bool:
    """Whether test images are loose, or in one folder such as `unknown/`, as competitions give them."""
    known = {name for other in found.values() if other is not test for name in other.images}
    return len(test.images) <= 1 and not known & set(test.images)


def _refuse_twins(found: Mapping[str, _ClassFolders], index: Mapping[str, int]) -> None:
    """`Cat` in one split and `cat` in another are one class misspelt, not two."""
    trained = found["train"].images if "train" in found else {}
    spelling = {name.lower(): name for name in trained}
    for inside in found.values():
        for name, paths in inside.images.items():
            if name in index and name not in trained and name.lower() in spelling:
                raise UserError(
                    f"{os.path.dirname(paths[0])}: the train split calls this class "
                    f"'{spelling[name.lower()]}'. Give the folders one name."
                )


def _has_classes(folder: str) -> bool:
    return any(map(folders.has_images, folders.subfolders(folder).values()))


def _unwrapped(folder: str) -> str:
    """Kaggle's archives unpack as `train/train/<class>`."""
    inside = list(folders.subfolders(folder).items())
    wrapped = len(inside) == 1 and inside[0][0] in (os.path.basename(folder), "images")
    return inside[0][1] if wrapped and _has_classes(inside[0][1]) else folder


def from_folder(request: Request, root: str) -> Source | None:
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        places = {split: [entry.images for entry in entries] for split, entries in data.splits.items()}
        return from_places(request, places, data.names, data.warnings)
    if not os.path.isdir(root):
        return None
    inside = folders.subfolders(root)
    # A folder called `train` that holds only images may be a class: the vehicle.
    if any(folders.split_of(name) and _has_classes(path) for name, path in inside.items()):
        places = {split: [_unwrapped(path)] for split, path in folders.split_folders(root).items()}
        return from_places(request, places, warnings=folders.outside_splits(root))
    filled = [name for name, path in inside.items() if folders.has_images(path)]
    if not filled or all(map(folders.split_of, filled)) or {"images", "masks"} == set(map(str.lower, filled)):
        return None
    if len(filled) == 1 and filled[0] not in (request.classes or ()):
        return from_folder(request, inside[filled[0]])
    return from_places(request, {"train": [root]})


def _decode(image_key: str, label_key: str, table: Sequence[int | str], record: records.Record) -> Example:
    label = record.numbers(label_key)
    if label.shape != (1,) or not 0 <= label[0] < class_names.MAX_CLASSES or label[0] % 1:
        raise BadFileError(record.name, f"'{label_key}' must be one class index, not {label[:5].tolist()}.")
    label = masks.relabel(label.astype(np.int64), table, record.name)
    return {"image": images.decode_image(record.blob(image_key), record.name), "label": label.reshape(())}


def from_records(request: Request, sets: locations.RecordSets) -> Source:
    classes: Sequence[str] | None = request.classes
    splits = {}
    for split, found in sets.items():
        image_key, label_key, names = "image/encoded", "image/class/label", None
        if found.tfds:
            image_key = tfds.feature(found.tfds, "Image", ("image", "img"))
            label_key = tfds.feature(found.tfds, "ClassLabel", ("label", "fine_label"))
            names = tfds.class_names(found.tfds.features[label_key])
        classes = classes or names
        table = masks.table_by_name(names, classes)
        splits[split] = found.split(functools.partial(_decode, image_key, label_key, table), {"table": list(table)})
    return Source(found.layout, splits, classes)


def read(request: Request) -> Source:
    """`readers.read` for one label an image."""
    from official_ext.data import readers  # They are built on this module.

    return readers.read(request, (kinds.Class(),))
