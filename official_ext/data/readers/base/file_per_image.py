"""The base of the formats with one label file for each image: pairs them by name."""

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data import folders
from official_ext.data.readers.base import object_reader
from official_ext.data.readers.parsers import data_yaml, image_lookup, mask_pairs, missing_labels, tables
from official_ext.data.readers.parsers.shapes import GroundTruth
from official_ext.data.readers.parsers.skeletons import Skeleton
from official_ext.data.source import Problem, Request, grouped

LABEL_FOLDERS: tuple[str, ...] = (
    "labels",
    "annotations",
    "label",
    "annotation",
    "xmls",
    "xml",
    "anns",
    "jsons",
    "json",
)
LABEL_FOLDERS += ("labelTxt", "annfiles")  # DOTA's, and MMRotate's.
_PROBED_FILES = 50
_FIFTYONE_IMAGES = "data"
_NOT_LABELS = ("classes", "class_names", "labels", "labelmap", "predefined_classes", "readme", "license")
_WHOLE_SPLITS = (".json", ".xml", *tables.SUFFIXES)


@dataclasses.dataclass
class Pairing:
    """Images, each with its label file or None."""

    pairs: list[tuple[str, str | None]] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return [label for _, label in self.pairs if label]


@dataclasses.dataclass(frozen=True)
class LabelFormat:
    """How one data set's label files of one type are read. The fields are as in `object_reader.LabelSet`."""

    layout: str
    parse: Callable[[str], GroundTruth]
    ids: Mapping[str, int | None]
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_names: bool = True
    skeletons: Sequence[Skeleton] = ()


def _joined(pairings: Iterable[Pairing]) -> Pairing:
    whole = Pairing()
    for pairing in pairings:
        whole.pairs += pairing.pairs
        whole.problems += pairing.problems
        whole.unused += pairing.unused
    return whole


def _renamed(paths: Sequence[str], labels: Sequence[str]) -> dict[str, list[str]]:
    """The label files of images whose names an upload has altered: it adds a prefix, and replaces blanks."""
    by_name = grouped((image_lookup.loose_names(path)[0], path) for path in paths)
    found = collections.defaultdict(list)
    for label in labels:
        names = image_lookup.loose_names(os.path.splitext(label)[0])
        if len(images := next(filter(None, map(by_name.get, names)), [])) == 1:
            found[images[0]].append(label)
    return found


def _pair(request: Request, paths: Sequence[str], images: str, labels: str | None, suffix: str) -> Pairing:
    by_key = {folders.key_of(path, labels): path for path in folders.walk(labels, (suffix,))} if labels else {}
    keys = [folders.key_of(path, images) for path in paths]
    exact = set(keys)
    loose = {key.lower(): path for key, path in by_key.items() if key not in exact}
    pairing = Pairing()
    owners: dict[str, str] = {}
    for key, path in zip(keys, paths, strict=True):
        label = by_key.get(key) or loose.get(key.lower()) or loose.get(key.lower() + folders.suffix(path))
        if label in owners:
            message = f"shares the label file {label} with {owners[label]}. Rename or remove one of them."
            pairing.problems.append(Problem(path, message))
            continue
        if label:
            owners[label] = path
        pairing.pairs.append((path, label))
    pairing.unused = [
        path
        for key, path in by_key.items()
        if path not in owners and key.lower().split(".")[0] not in _NOT_LABELS and not folders.split_of(key)
    ]
    renamed = _renamed([image for image, label in pairing.pairs if not label], pairing.unused) if pairing.unused else {}
    if renamed and not request.follows("exact_label_names"):
        for image, own in renamed.items():
            if len(own) > 1:
                pairing.problems.append(Problem(image, f"has the label files {own[0]} and {own[1]}. Keep one."))
        pairing.pairs = [
            (image, renamed[image][0] if image in renamed else label)
            for image, label in pairing.pairs
            if len(renamed.get(image, ())) < 2
        ]
        taken = {label for own in renamed.values() for label in own}
        pairing.unused = [label for label in pairing.unused if label not in taken]
    return pairing


def _siblings(images: str) -> list[str | None]:
    siblings = [mask_pairs.sibling(images, (name,)) for name in LABEL_FOLDERS]
    if os.path.basename(images) == _FIFTYONE_IMAGES:
        siblings.append(folders.inside(os.path.dirname(images), "labels"))
    return siblings


def _label_folder(images: str, suffix: str) -> str:
    """The sibling of an images folder that holds label files; or else that folder, where they may lie too."""
    return next((path for path in _siblings(images) if path and any(folders.walk(path, (suffix,)))), images)


def _image_folder(place: str, suffix: str) -> str:
    """The folder in `place` that is named for holding images, or else `place`."""
    if images := mask_pairs.named_folder(place, mask_pairs.IMAGE_FOLDERS):
        return images
    data = mask_pairs.named_folder(place, (_FIFTYONE_IMAGES,))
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


def _list_place(request: Request, place: str, suffix: str, labels: str | None = None, root: str = "") -> Pairing:
    """The images of a folder or of a list of paths, with the label files that end in `suffix`."""
    if os.path.isdir(place):
        images = _image_folder(place, suffix)
        return _pair(request, folders.list_images(images), images, labels or _label_folder(images, suffix), suffix)
    paths, problems = data_yaml.list_entry(place, root or os.path.dirname(place))
    by_folder = grouped((os.path.dirname(path), path) for path in paths)
    pairing = _joined(
        _pair(request, members, folder, labels or _label_folder(folder, suffix), suffix)
        for folder, members in by_folder.items()
    )
    return Pairing(pairing.pairs, problems + pairing.problems)


def _select(everything: Pairing, lists: Mapping[str, str], images: str) -> dict[str, Pairing]:
    by_key = {folders.key_of(pair[0], images): pair for pair in everything.pairs}
    splits = {}
    for split, path in lists.items():
        keys, problems = folders.listed_keys(path, by_key)
        problems += [p for p in everything.problems if folders.key_of(p.file, images) in keys]
        splits[split] = Pairing([by_key[key] for key in keys], problems)
    return splits


def _is_flat(place: str, suffix: str) -> bool:
    images = _image_folder(place, suffix)
    return may_have_labels(place, suffix) and not any(map(folders.split_of, folders.subfolders(images)))


def _folders_of_any_name(root: str, suffix: str, accepts: Callable[[str], bool]) -> tuple[str, str] | None:
    """The folder of images and the folder of label files, of those in `root`, that have the most names in common."""

    def stems(folder: str, suffixes: Collection[str]) -> set[str]:
        return {folders.key_of(path, os.path.dirname(path)) for path in folders.walk(folder, suffixes)}

    def holds_labels(folder: str) -> bool:
        first = itertools.islice(folders.walk(folder, (suffix,)), _PROBED_FILES)
        return any(map(accepts, first)) and not folders.has_images(folder)

    inside = [path for name, path in folders.subfolders(root).items() if not folders.split_of(name)]
    labels = {path: stems(path, (suffix,)) for path in filter(holds_labels, inside)}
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


def _splits(
    request: Request, root: str, suffix: str, images: str, labels: str | None
) -> tuple[dict[str, Pairing], list[str]] | None:
    """The splits under a folder, and warnings; None if no image has a label file that ends in `suffix`."""
    lists = folders.split_lists(folders.inside(root, "imagesets", "main") or root)
    warnings = []
    if divided := folders.split_folders(images):
        flat = labels or _label_folder(images, suffix)
        by_split = folders.split_folders(flat) if flat != images else {}
        shared = flat if flat != images and not by_split else None
        splits = {
            split: _list_place(request, path, suffix, by_split.get(split, shared)) for split, path in divided.items()
        }
        if shared:
            splits = {split: Pairing(pairing.pairs, pairing.problems) for split, pairing in splits.items()}
        warnings = folders.outside_splits(images)
    elif images == root and not lists and not folders.files_in(root, folders.IMAGE_SUFFIXES):
        # A folder for each class or each day, with the label files in it.
        groups = [
            _list_place(request, path, suffix) for path in folders.subfolders(root).values() if _is_flat(path, suffix)
        ]
        labelled = [group for group in groups if group.labels]
        splits = {"train": _joined(labelled)} if len(labelled) > 1 else {}
    else:
        everything = _list_place(request, images, suffix, labels)
        splits = _select(everything, lists, images) if lists else {"train": everything}
        listed = {image for pairing in splits.values() for image, _ in pairing.pairs}
        if left := [image for image, _ in everything.pairs if image not in listed]:
            warnings.append(f"{len(left)} images are in no split's list and are not read, such as {left[0]}.")
    return (splits, warnings) if any(pairing.labels for pairing in splits.values()) else None


class LabelFileReader(object_reader.ObjectReader):
    """One label file for each image, paired by name.

    Attributes:
        suffix: How the label files' names end.
        splits: The images and label files that were found under `root`, with `warnings` about them.
    """

    suffix: ClassVar[str]
    root: str
    splits: Mapping[str, Pairing]
    warnings: Sequence[str]

    @abc.abstractmethod
    def accepts(self, path: str) -> bool:
        """Whether a file with the suffix looks like this format."""

    @abc.abstractmethod
    def label_format(self) -> LabelFormat:
        """How to read the label files of `splits`."""

    @property
    def labels(self) -> list[str]:
        return [path for pairing in self.splits.values() for path in pairing.labels]

    def classes_named_by(self, names_in: Callable[[str], Iterable[str]]) -> dict[str, int | None]:
        """For `LabelFormat.ids`: the config's or the data YAML's classes, or else those that the label files use."""
        if given := self.request.classes or self.yaml_names:
            return dict.fromkeys(given)
        names: set[str] = set()
        for path in dict.fromkeys(self.labels):
            # A bad file is reported when its image is loaded, together with all the others.
            with contextlib.suppress(UserError):
                names.update(names_in(path))
        return dict.fromkeys(sorted(names, key=folders.natural_key))

    def _other_formats(self) -> list["LabelFileReader"]:
        """The readers of other label files, each with those of the images that have none of ours."""
        bare = {image for pairing in self.splits.values() for image, label in pairing.pairs if not label}
        found = []
        for _, entry in READERS.items() if self.request.format == AUTO else ():
            if not bare or not issubclass(entry.part, LabelFileReader) or entry.part.suffix == self.suffix:
                continue
            other = entry.part(self.request, entry.config and entry.config(), self.wanted, self.task_options)
            if any(isinstance(self.wanted[0], type(kind)) for kind in other.label_kinds) and other.find_files():
                other.splits = {
                    split: Pairing([p for p in pairing.pairs if p[0] in bare and p[1] and other.accepts(p[1])])
                    for split, pairing in other.splits.items()
                }
                bare -= {image for pairing in other.splits.values() for image, _ in pairing.pairs}
                found += [other] if other.labels else []
        return found

    def _add_other_formats(self, formats: dict[str, LabelFormat]) -> None:
        """LabelImg's format can be switched midway, so an image's label file may be of another format."""
        if not (others := self._other_formats()):
            return
        formats |= {other.suffix: other.label_format() for other in others}
        example, with_classes = others[0].labels[0], sum(bool(each.ids) for each in formats.values())
        if with_classes > 1 and not all(each.has_names for each in formats.values()):
            raise UserError(
                f"{self.root}: the label files are in several formats, such as {self.labels[0]} and {example}, and no"
                " file names the classes of the .txt files. Add classes.txt, or choose one with task.data.format."
            )
        added = dict(pair for other in others for pairing in other.splits.values() for pair in pairing.pairs)
        for pairing in self.splits.values():
            pairing.pairs = [(image, own or added.get(image)) for image, own in pairing.pairs]
        warning = f"{len(added)} images have their labels in another format than {self.suffix}, such as {example}."
        self.warnings = [*self.warnings, f"{warning} They are read too."]
        self.request.follows("one_label_format", f"{len(added)} label files of another format, such as {example}")

    def list_labels(self) -> object_reader.LabelSet:
        self._add_other_formats(formats := {self.suffix: self.label_format()})
        layout = " and ".join(each.layout for each in formats.values())
        found = object_reader.LabelSet(layout, warnings=list(self.warnings))
        for each in formats.values():
            found.add_classes(each.ids)
            found.warnings += each.warnings
            found.skeletons += each.skeletons
            found.settings.update(each.settings)
        for split, pairing in self.splits.items():
            bare = [image for image, label in pairing.pairs if not label]
            if not pairing.labels and split == "test" and len(self.splits) > 1:
                found.left_out |= dict.fromkeys(bare, "the test split has no label files")
                continue
            found.left_out |= dict.fromkeys(pairing.unused, "label files with no image of the same name")
            part = found.parts[split] = object_reader.SplitLabels([], pairing.labels, list(pairing.problems), bare)
            for image, label in pairing.pairs:
                truth = functools.partial(formats[folders.suffix(label)].parse, label) if label else None
                part.images.append((image, truth or object_reader.no_label_file))
            # Label files that pair with nothing are a fault, whatever the images without one are.
            if bare and not pairing.labels and (pairing.unused or not self.request.missing_labels):
                message = f"no image of the {split} split has a label file of the same name. Add or rename them."
                message += "" if pairing.unused else f" {missing_labels.advice()}"
                part.problems.append(Problem(os.path.dirname(bare[0]), message))
                part.unlabelled = []
        return found

    def find_in_folder(self, root: str) -> str | None:
        self.root, self.splits, self.warnings = root, {}, []
        if os.path.isdir(root) and may_have_labels(root, self.suffix):
            found = _splits(self.request, root, self.suffix, _image_folder(root, self.suffix), None)
            if not found and not self.request.follows("usual_folders"):
                named = _folders_of_any_name(root, self.suffix, self.accepts)
                found = _splits(self.request, root, self.suffix, *named) if named else None
            self.splits, self.warnings = found or ({}, [])
        return next(iter(self.labels), None)

    def find_in_entries(self, entries: object_reader.Entries) -> str | None:
        given = [path for group in entries.values() for entry in group for path in (entry.images, entry.labels or "")]
        if not given or any(os.path.isfile(path) and folders.suffix(path) in _WHOLE_SPLITS for path in given):
            return None
        if not any(may_have_labels(path, self.suffix) for path in given if path):
            return None
        root = self.yaml.root if self.yaml else given[0]
        self.root = root if os.path.isdir(root) else os.path.dirname(root)
        self.warnings = self.yaml.warnings if self.yaml else []
        self.splits = {
            split: _joined(_list_place(self.request, e.images, self.suffix, e.labels, self.root) for e in group)
            for split, group in entries.items()
        }
        return next(iter(self.labels), None)
