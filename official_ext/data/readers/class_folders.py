"""A folder for each class."""

import collections
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers import masks
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import class_names, data_yaml, input_paths, mask_pairs
from official_ext.data.source import Example, Item, Problem, Request, Source, Split

# The folders of other layouts, in lower case and with only their letters.
_SPLIT = r"(?:train(?:ing|val)?|val(?:id(?:ation)?)?|test(?:ing)?)?"
_IMAGES = r"(?:jpe?g|png|raw|original|input)?(?:images?|imgs?)(?:part|dir|tr|ts)?|leftimgbit"
_MASKS = r"masks?|labels?(?:tr|ts)?|annot(?:ations?)?|anndir|gt(?:fine|coarse)?|groundtruths?|trimaps|segmentation\w*"
_IMAGE_FOLDER = re.compile(f"{_SPLIT}(?:{_IMAGES}){_SPLIT}")
_LAYOUT_FOLDER = re.compile(f"{_SPLIT}(?:{_IMAGES}|{_MASKS}|jpe?g|png|tiff?|){_SPLIT}|.*imagespart")
_SPLIT_WORD = re.compile(r"train(?:ing)?|val(?:id(?:ation|ate)?)?|test(?:ing)?|dev|eval")
_MASK_PATH = re.compile(r"(?<![a-z])(?:masks?|labels?|gt|seg|segmentation)(?![a-z])", re.IGNORECASE)
_CLASSES_SEARCHED_FOR_MASKS = _MOST_LISTS = 8


@dataclasses.dataclass
class _ClassFolders:
    """The images of one split, by class."""

    images: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    loose: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def under(cls, places: Sequence[str], left_out: Collection[str]) -> "_ClassFolders":
        found = cls()
        for place in places:
            found.loose += folders.files_in(place, decoding.IMAGE_SUFFIXES)
            for name, path in folders.subfolders(place).items():
                if inside := [each for each in folders.list_images(path) if each not in left_out]:
                    found.images.setdefault(class_names.clean(name), []).extend(inside)
        return found


def _load(path: str, label: int) -> Example:
    return {"image": decoding.read_image(path), "label": np.array(label, np.int64)}


def _split(labelled: Sequence[tuple[int, list[str]]]) -> Split:
    def items() -> Iterator[Item]:
        for label, paths in labelled:
            peek = [label].copy
            yield from (Item(path, functools.partial(_load, path, label), peek_classes=peek) for path in paths)

    files = [path for _, paths in labelled for path in paths]
    return Split(items, files, {"labels": [[label, len(paths)] for label, paths in labelled]})


def _masks_among_classes(
    request: Request, places: Mapping[str, Sequence[str]], names: Sequence[str] | None
) -> set[str] | None:
    """None if the folders in `places` are not classes. Naming the reader or the classes overrules that."""
    inside = [
        {name: path for name, path in folders.subfolders(place).items() if folders.has_images(path)}
        for place in filter(os.path.isdir, itertools.chain(*places.values()))
    ]
    if not (filled := list(dict.fromkeys(itertools.chain(*inside)))):
        return None
    paths = [path for own in inside for path in own.values()]
    hold_masks = any(map(_masks_within, paths[:_CLASSES_SEARCHED_FOR_MASKS]))
    is_layout = hold_masks or _are_layout_folders(filled) or any(masks.image_and_mask_folders(inside[0]))
    if not is_layout or request.follows("layouts_as_classes", ", ".join(filled[:3])):
        return set()
    if request.format == AUTO and not set(filled) <= set(request.classes or names or ()):
        return None
    return {mask for path in paths for mask in _masks_within(path)} if hold_masks else set()


def _source(
    request: Request, places: Mapping[str, Sequence[str]], names: Sequence[str] | None = None, said: Sequence[str] = ()
) -> Source | None:
    """`said` are the warnings so far."""
    if (their_masks := _masks_among_classes(request, places, names)) is None:
        return None
    found = {split: _ClassFolders.under(paths, their_masks) for split, paths in places.items()}
    warnings, left_out = list(said), dict.fromkeys(their_masks, "masks, which are no examples of a class")
    given = class_names.indices(request.classes or names or ())
    left_out |= _take_unlabelled(found, given)
    for split in found.keys() - {"train"} if "train" in found else ():
        _sort_by_list(request, found[split], split, places[split], found["train"].images, given)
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
    return Source("class folders", splits, classes, problems=problems, warnings=warnings, left_out=left_out)


def _take_unlabelled(found: Mapping[str, _ClassFolders], given: Collection[str]) -> dict[str, str]:
    """Removes folders such as CVAT's `no_label`, and gives the reason for each of their images."""
    present = {name for inside in found.values() for name in inside.images}
    unlabelled, left_out = class_names.meaning_unlabelled(present, given), dict[str, str]()
    for inside in found.values():
        for name in unlabelled & inside.images.keys():
            if len(present - unlabelled) < 2 and not given:
                raise UserError(class_names.unlabelled_or_class(name, present, os.path.dirname(inside.images[name][0])))
            left_out |= dict.fromkeys(inside.images.pop(name), class_names.unlabelled_reason(name))
    return left_out


def _listed_classes(path: str, images: Mapping[str, str], classes: Collection[str]) -> dict[str, str]:
    """The class of each image that a line names with one. `images` has their paths by stem."""
    found = {}
    for line in folders.read_lines(path):
        for separator in "\t,; ":
            row = [cell.strip(' "') for cell in line.replace("\\", "/").split(separator)]
            stem = folders.stem(row[0]) if folders.has_image_suffix(row[0]) else row[0]
            # ImageNet's own table has the class and then a box in one cell.
            labels = [name for cell in row[1:2] for name in (cell, cell.partition(" ")[0]) if name in classes]
            if (image := images.get(stem)) and labels:
                found[image] = labels[0]
                break
    return found


def _sort_by_list(
    request: Request,
    inside: _ClassFolders,
    split: str,
    places: Sequence[str],
    classes: Collection[str],
    given: Collection[str],
) -> None:
    """Tiny ImageNet's `val/images` is no class: `val_annotations.txt` has the class of each of its images."""
    known = {name.lower() for name in (*classes, *given)}
    if not classes or any(name.lower() in known for name in inside.images):
        return
    paths = [*inside.loose, *itertools.chain(*inside.images.values())]
    by_stem = {folders.key_of(path, os.path.dirname(path)): path for path in paths}
    suffixes, place = (".txt", ".csv", ".tsv"), places[0]
    beside = folders.files_in(os.path.dirname(place), suffixes) if request.location else []
    lists = folders.files_in(place, suffixes)
    lists += [path for path in beside if folders.split_in(folders.stem(path)) == split]
    lists = [path for path in lists if "submission" not in folders.stem(path).lower()][:_MOST_LISTS]
    labels = next(filter(None, (_listed_classes(path, by_stem, classes) for path in lists)), {})
    if labels and len(by_stem) == len(paths) and not (split == "test" and request.follows("test_lists_unread")):
        inside.images, inside.loose = {}, [path for path in paths if path not in labels]
        for path in filter(labels.__contains__, paths):
            inside.images.setdefault(labels[path], []).append(path)
    elif split == "validation" and inside.images and not given:
        raise UserError(
            f"{place}: its folders ({', '.join(list(inside.images)[:3])}) are none of the training classes"
            f" ({', '.join(list(classes)[:3])}). Sort its images into folders of those names, or put a file beside them"
            " with a line 'image.jpg,class' for each. If they are classes too, list all in task.data.classes."
        )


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


def _are_splits(names: Sequence[str]) -> bool:
    """`seg_train` and `seg_test` are, but `freight_train` and `passenger_train` are classes, as two `_test`s are."""
    splits = set(map(folders.split_of, names))
    are_nouns = all(re.fullmatch(r".*(?:train|[-_ ](?:training|test|testing))", name.lower()) for name in names)
    return None not in splits and not (are_nouns and len(splits) == 1 < len(set(map(_letters, names))))


def _have_split_twins(keys: Sequence[str]) -> bool:
    """Whether each name has a twin for another split, as `train_v2` has in `test_v2`, and `trainA` in `testA`."""
    words = [match[0] for key in keys if (match := _SPLIT_WORD.match(key))]
    rests = collections.Counter(_SPLIT_WORD.sub("", key, count=1) for key in keys)
    return len(words) == len(keys) and len(set(words)) > 1 and min(rests.values()) > 1


def _letters(name: str) -> str:
    return re.sub(r"[\W_\d]", "", name.lower())


def _are_layout_folders(names: Sequence[str]) -> bool:
    """Whether folders are such as `JPEGImages` and `SegmentationClass`. `mask` beside `no_mask` is a class."""
    keys = [_letters(name) for name in names]
    own = [key for key in keys if key and _LAYOUT_FOLDER.fullmatch(key)]
    if _have_split_twins(keys):
        return True
    has_images = any(map(_IMAGE_FOLDER.fullmatch, keys))
    return (has_images or len(own) == len(keys)) if len(own) > 1 else (has_images and len(keys) == 1)


def _masks_within(folder: str) -> list[str]:
    """The masks of a class's folder, if it holds images with their masks."""
    found = mask_pairs.pair_directly(folder)
    if not found or not (found.pairs or mask_pairs.named_folder(folder, mask_pairs.IMAGE_FOLDERS)):
        return []
    paths, known = folders.list_images(folder), {mask for _, mask in found.pairs} | {*found.unused_masks}
    photos = {photo for photo, _ in found.pairs}
    own = [path for path in paths if path in known or (path not in photos and _MASK_PATH.search(path[len(folder) :]))]
    return own if 4 * len(own) >= len(paths) else []


def _find_class_folders(request: Request, root: str) -> Source | None:
    if data := data_yaml.load(root):
        places = {split: [entry.images for entry in entries] for split, entries in data.splits.items()}
        return _source(request, places, data.names, data.warnings)
    if not os.path.isdir(root):
        return None
    inside = folders.subfolders(root)
    # A folder called `train` that holds only images may be a class: the vehicle.
    named = [name for name in inside if folders.split_of(name)]
    trainval = [name for name in inside if folders.is_trainval(name) and named and name not in (request.classes or ())]
    has_classes = any(_has_classes(inside[name]) for name in named + trainval)
    if has_classes and (_are_splits(named) or "train" in map(str.lower, named)):
        places = {split: [_unwrapped(path)] for split, path in folders.split_folders(root).items()}
        return _source(request, places, None, folders.outside_splits(root))
    filled = [name for name, path in inside.items() if folders.has_images(path)]
    if not filled or _are_splits(filled) or {"images", "masks"} == set(map(str.lower, filled)):
        return None
    if len(filled) == 1 and filled[0] not in (request.classes or ()):
        return _find_class_folders(request, inside[filled[0]])
    return _source(request, {"train": [root]})


@register("class_folders")
class ClassFolders(Reader):
    label_kinds = (kinds.Class(),)
    layouts = ("<class>/<image>", "<split>/<class>/<image>, with splits such as train and val", "a data YAML")
    priority = -9
    reads_input_paths = has_own_settings = True

    def find(self) -> str | None:
        request = self.request
        if request.location:
            found = _find_class_folders(request, request.location)
        else:
            found = _source(request, places) if (places := input_paths.plain(request)) else None
        if found is None:
            return None
        self._source = found
        return f"the folders {', '.join(list(found.classes or ())[:3])}"

    def read(self) -> Source:
        return self._source
