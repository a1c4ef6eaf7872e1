"""What VOC, YOLO and LabelMe share: one label file an image, paired by name."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.detection import boxes, image_finder
from official_ext.data.readers.parsers import data_yaml, file_pairs, missing_labels
from official_ext.data.source import Problem, Request

LABEL_FOLDERS = ("labels", "annotations", "label", "annotation", "xmls", "xml", "anns", "jsons", "json")
_FIFTYONE_IMAGES = "data"
_NOT_LABELS = ("classes", "class_names", "labels", "labelmap", "predefined_classes", "readme", "license")


@dataclasses.dataclass
class Listing:
    """Images, each with its label file or None."""

    pairs: list[tuple[str, str | None]] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return [label for _, label in self.pairs if label]


@dataclasses.dataclass(frozen=True)
class Format:
    """How one data set's label files of one type are read. The fields are as in `boxes.Dataset`."""

    layout: str
    parse: Callable[[str], boxes.Truth]
    ids: Mapping[str, int | None]
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_names: bool = True
    corrections: Sequence[str] = ()


def joined(listings: Iterable[Listing]) -> Listing:
    whole = Listing()
    for listing in listings:
        whole.pairs += listing.pairs
        whole.problems += listing.problems
        whole.unused += listing.unused
    return whole


def _renamed(paths: Sequence[str], labels: Sequence[str]) -> dict[str, list[str]]:
    """The label files of images whose names an upload has altered: it adds a prefix, and replaces blanks."""
    by_name = collections.defaultdict(list)
    for path in paths:
        by_name[image_finder.loose_names(path)[0]].append(path)
    found = collections.defaultdict(list)
    for label in labels:
        names = image_finder.loose_names(os.path.splitext(label)[0])
        if len(images := next(filter(None, map(by_name.get, names)), [])) == 1:
            found[images[0]].append(label)
    return found


def _pair(request: Request, paths: Sequence[str], images: str, labels: str | None, suffix: str) -> Listing:
    by_key = {folders.key_of(path, labels): path for path in folders.walk(labels, (suffix,))} if labels else {}
    keys = [folders.key_of(path, images) for path in paths]
    exact = set(keys)
    loose = {key.lower(): path for key, path in by_key.items() if key not in exact}
    listing = Listing()
    owners: dict[str, str] = {}
    for key, path in zip(keys, paths, strict=True):
        label = by_key.get(key) or loose.get(key.lower()) or loose.get(key.lower() + folders.suffix(path))
        if label in owners:
            message = f"shares the label file {label} with {owners[label]}. Rename or remove one of them."
            listing.problems.append(Problem(path, message))
            continue
        if label:
            owners[label] = path
        listing.pairs.append((path, label))
    listing.unused = [
        path
        for key, path in by_key.items()
        if path not in owners and key.lower().split(".")[0] not in _NOT_LABELS and not folders.split_of(key)
    ]
    renamed = _renamed([image for image, label in listing.pairs if not label], listing.unused) if listing.unused else {}
    if renamed and not request.follows("exact_label_names"):
        for image, own in renamed.items():
            if len(own) > 1:
                listing.problems.append(Problem(image, f"has the label files {own[0]} and {own[1]}. Keep one."))
        listing.pairs = [
            (image, renamed[image][0] if image in renamed else label)
            for image, label in listing.pairs
            if len(renamed.get(image, ())) < 2
        ]
        taken = {label for own in renamed.values() for label in own}
        listing.unused = [label for label in listing.unused if label not in taken]
    return listing


def _siblings(images: str) -> list[str | None]:
    siblings = [file_pairs.sibling(images, (name,)) for name in LABEL_FOLDERS]
    if os.path.basename(images) == _FIFTYONE_IMAGES:
        siblings.append(folders.inside(os.path.dirname(images), "labels"))
    return siblings


def _label_folder(images: str, suffix: str) -> str:
    """The sibling of an images folder that holds label files; or else that folder, where they may lie too."""
    return next((path for path in _siblings(images) if path and any(folders.walk(path, (suffix,)))), images)


def _image_folder(place: str, suffix: str) -> str:
    """The folder in `place` that is named for holding images, or else `place`."""
    if images := file_pairs.named_folder(place, file_pairs.IMAGE_FOLDERS):
        return images
    data = file_pairs.named_folder(place, (_FIFTYONE_IMAGES,))
    return data if data and _label_folder(data, suffix) != data else place


def may_have_labels(place: str, suffix: str) -> bool:
    """False only if no file in or near a folder has the suffix. It is much quicker than pairing them."""
    if not os.path.isdir(place):
        return True
    for top in filter(None, (place, *_siblings(place))):
        for folder, inside, names in os.walk(top):
            if any(name.lower().endswith(suffix) for name in names):
                return True
            if any(os.path.islink(os.path.join(folder, name)) for name in inside):
                return True
    return False


def list_place(request: Request, place: str, suffix: str, labels: str | None = None, root: str = "") -> Listing:
    """The images of a folder or of a list of paths, with the label files that end in `suffix`."""
    if os.path.isdir(place):
        images = _image_folder(place, suffix)
        return _pair(request, folders.list_images(images), images, labels or _label_folder(images, suffix), suffix)
    paths, problems = data_yaml.list_entry(place, root or os.path.dirname(place))
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        by_folder.setdefault(os.path.dirname(path), []).append(path)
    listing = joined(
        _pair(request, members, folder, labels or _label_folder(folder, suffix), suffix)
        for folder, members in by_folder.items()
    )
    return Listing(listing.pairs, problems + listing.problems)


def _select(everything: Listing, lists: Mapping[str, str], images: str) -> dict[str, Listing]:
    by_key = {folders.key_of(pair[0], images): pair for pair in everything.pairs}
    splits = {}
    for split, path in lists.items():
        keys, problems = folders.listed_keys(path, by_key)
        problems += [p for p in everything.problems if folders.key_of(p.file, images) in keys]
        splits[split] = Listing([by_key[key] for key in keys], problems)
    return splits


def _is_flat(place: str, suffix: str) -> bool:
    images = _image_folder(place, suffix)
    return may_have_labels(place, suffix) and not any(map(folders.split_of, folders.subfolders(images)))


def _folders_of_any_name(root: str, suffix: str) -> tuple[str, str] | None:
    """The folder of images and the folder of label files, of those in `root`, that have the most names in common."""

    def stems(folder: str, suffixes: Collection[str]) -> set[str]:
        return {folders.key_of(path, os.path.dirname(path)) for path in folders.walk(folder, suffixes)}

    inside = [path for name, path in folders.subfolders(root).items() if not folders.split_of(name)]
    labels = {path: own for path in inside if (own := stems(path, (suffix,))) and not folders.has_images(path)}
    images = {path: stems(path, folders.IMAGE_SUFFIXES) for path in inside} if labels else {}
    shared = {(one, other): len(images[one] & labels[other]) for one in images for other in labels}
    best = [pair for pair, count in shared.items() if count and count == max(shared.values())]
    if len(best) > 1:
        one, other = ([os.path.basename(path) for path in pair] for pair in best[:2])
        raise UserError(
            f"{root}: the images and their labels could be in {' and '.join(one)}, or in {' and '.join(other)}."
            f" Say which in a data YAML, as in train: {{images: {one[0]}, labels: {one[1]}}}"
        )
    return best[0] if best else None


def find(request: Request, root: str, suffix: str) -> tuple[dict[str, Listing], list[str]] | None:
    """The splits under a folder, and warnings; None if no image has a label file that ends in `suffix`."""
    if found := _splits(request, root, suffix, _image_folder(root, suffix), None):
        return found
    named = _folders_of_any_name(root, suffix)
    return _splits(request, root, suffix, *named) if named and not request.follows("usual_folders") else None


def _splits(
    request: Request, root: str, suffix: str, images: str, labels: str | None
) -> tuple[dict[str, Listing], list[str]] | None:
    lists = folders.split_lists(folders.inside(root, "imagesets", "main") or root)
    warnings = []
    if divided := folders.split_folders(images):
        flat = labels or _label_folder(images, suffix)
        by_split = folders.split_folders(flat) if flat != images else {}
        shared = flat if flat != images and not by_split else None
        splits = {
            split: list_place(request, path, suffix, by_split.get(split, shared)) for split, path in divided.items()
        }
        if shared:
            splits = {split: Listing(listing.pairs, listing.problems) for split, listing in splits.items()}
        warnings = folders.outside_splits(images)
    elif images == root and not lists and not folders.files_in(root, folders.IMAGE_SUFFIXES):
        # A folder for each class or each day, with the label files in it.
        groups = [
            list_place(request, path, suffix) for path in folders.subfolders(root).values() if _is_flat(path, suffix)
        ]
        labelled = [group for group in groups if group.labels]
        splits = {"train": joined(labelled)} if len(labelled) > 1 else {}
    else:
        everything = list_place(request, images, suffix, labels)
        splits = _select(everything, lists, images) if lists else {"train": everything}
        listed = {image for listing in splits.values() for image, _ in listing.pairs}
        if left := [image for image, _ in everything.pairs if image not in listed]:
            warnings.append(f"{len(left)} images are in no split's list and are not read, such as {left[0]}.")
    return (splits, warnings) if any(listing.labels for listing in splits.values()) else None


def dataset(
    request: Request, splits: Mapping[str, Listing], formats: Mapping[str, Format], warnings: Sequence[str]
) -> boxes.Dataset:
    """`formats` are by the suffix of their files."""
    ids: dict[str, int | None] = {}
    found = boxes.Dataset(" and ".join(each.layout for each in formats.values()), {}, ids, list(warnings))
    for each in formats.values():
        ids.update({name: value for name, value in each.ids.items() if name not in ids})
        found.warnings += each.warnings
        found.corrections += each.corrections
        found.settings.update(each.settings)
    for split, listing in splits.items():
        if not listing.labels and split == "test" and len(splits) > 1:
            found.left_out |= {image: "the test split has no label files" for image, _ in listing.pairs}
            continue
        problems = list(listing.problems)
        # Label files that pair with nothing are a fault, whatever the images without one are.
        if listing.pairs and not listing.labels and (listing.unused or not request.missing_labels):
            message = f"no image of the {split} split has a label file of the same name. Add or rename them."
            message += "" if listing.unused else f" {missing_labels.advice()}"
            problems.append(Problem(os.path.dirname(listing.pairs[0][0]), message))
        found.left_out |= dict.fromkeys(listing.unused, "label files with no image of the same name")
        images: list[tuple[str, Callable[[], boxes.Truth]]] = [
            (image, functools.partial(formats[folders.suffix(label)].parse, label) if label else boxes.no_label_file)
            for image, label in listing.pairs
        ]
        bare = [image for image, label in listing.pairs if not label]
        found.parts[split] = boxes.Part(images, listing.labels, problems, bare if problems == listing.problems else [])
    return found
