"""The base of the formats with one annotation file for many images: finds each split's file, and the images in it."""

import abc
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.readers.base import object_reader
from official_ext.data.readers.parsers import data_yaml, image_lookup, json_xml, mask_pairs, missing_labels
from official_ext.data.readers.parsers.image_lookup import ImageFinder
from official_ext.data.readers.parsers.shapes import GroundTruth
from official_ext.data.readers.parsers.skeletons import Skeleton
from official_ext.data.source import SPLITS, BadFileError, Problem, Request, grouped

# An annotation file, and its images' folder or None to have that found.
Place = tuple[str, str | None]
Places = Mapping[str, Sequence[Place]]

# A folder with more files of one type has one for each image. Only those named as exports are then opened.
_MOST_FILES = 100
_EXPORT_NAME = re.compile(r"annot|instances|coco|result|label|project|export|(?:train|val|test)[a-z]*\d{0,4}\.", re.I)
# Where to look if the usual places have nothing to train on.
_FURTHER_FOLDER = re.compile(r"annotation|labels?|jsons?|train[-_]?val\d*", re.I)


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One image of an annotation file.

    Attributes:
        subset: The tool's name for its split, if the file gives one.
        is_blank: Whether it has no annotation, in a format that lists the images that nobody opened in the same way.
    """

    file_name: str
    id: str
    truth: Callable[[], GroundTruth]
    subset: str = ""
    is_blank: bool = False


@dataclasses.dataclass
class AnnotationFile:
    """A parsed annotation file.

    Attributes:
        ids: The classes in order, each with the user's id if it has one.
        left_out: The images that it lists but that are not examples, with the reason.
        exact_names: Whether its file names are whole. If not, an image may be found by a similar name.
        lists_only_objects: Whether an image with no objects has no entry, as in a table of boxes.
        are_predictions: Whether a model gave its labels, so that they can be trained on but score nothing.
        usual_share, skeletons: As in `object_reader.LabelSet`.
    """

    path: str
    entries: Sequence[Entry]
    ids: Mapping[str, int | str | None]
    problems: Sequence[Problem] = ()
    warnings: Sequence[str] = ()
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    exact_names: bool = False
    lists_only_objects: bool = False
    are_predictions: bool = False
    usual_share: float = missing_labels.USUAL_SHARE
    skeletons: Sequence[Skeleton] = ()


def _root_of(path: str) -> str:
    """The folder that holds an annotation file and its images."""
    here = os.path.dirname(path)
    is_apart = re.fullmatch(r"(?i)annotations?|labels?|jsons?", os.path.basename(here))
    return os.path.dirname(here) if is_apart else here


def _image_folders(path: str, split: str) -> Iterator[str]:
    """Where a file's images may be, the likeliest first."""
    words = re.split(r"[-_. ]", os.path.basename(path).lower())
    for root in dict.fromkeys((os.path.dirname(path), _root_of(path))):
        images = mask_pairs.named_folder(root, (*mask_pairs.IMAGE_FOLDERS, "data"))
        for parent in (images, root) if images else (root,):
            inside = folders.subfolders(parent)
            named = [folder for name, folder in inside.items() if name.lower() in words]
            yield from named or (
                folder for name, folder in inside.items() if image_lookup.split_of_folder(name) == split
            )
        yield from (images, root) if images else (root,)


def _finder(document: AnnotationFile, split: str, images: str | None, subset: str) -> ImageFinder:
    places = [images] if images else list(_image_folders(document.path, split))
    own = [path for place in places if subset and (path := folders.inside(place, subset.lower()))]
    return ImageFinder([*own, *places])


def _add_images(
    found: object_reader.SplitLabels, document: AnnotationFile, entries: Sequence[Entry], split: str, images: str | None
) -> None:
    """The entries are those of one subset."""
    finder, start = _finder(document, split, images, entries[0].subset), len(found.images)
    found.label_files.append(document.path)
    owners: dict[str, str] = {}
    matches = [
        [path] if (path := finder.find(name)) else [] if document.exact_names else finder.find_similar(name, split)
        for name in (entry.file_name for entry in entries)
    ]
    if not any(matches):
        root = images or _root_of(document.path)
        matches = image_lookup.find_anywhere(root, [entry.file_name for entry in entries], split)
    for entry, paths in zip(entries, matches, strict=True):
        listed = f"lists the image '{entry.file_name}' ({entry.id if ' ' in entry.id else f'id {entry.id}'})"
        if not paths:
            message = f"{listed}, which is not in {finder.places[0]}. Add it."
        elif len(paths) > 1:
            message = (
                f"{listed}, which could be {paths[0]} or {paths[1]}. Remove one of them, or name the folder in a data"
                " YAML, as in train: {images: FOLDER, annotations: FILE}"
            )
        elif paths[0] in owners:
            message = f"the ids {owners[paths[0]]} and {entry.id} are both the image {paths[0]}. Keep one."
        else:
            owners[paths[0]] = entry.id
            found.images.append((paths[0], entry.truth))
            found.unlabelled += [paths[0]] * entry.is_blank
            continue
        found.problems.append(Problem(document.path, message))
    found.images[start:] = sorted(found.images[start:], key=lambda image: folders.normal(image[0]))


def _add(
    found: object_reader.LabelSet, document: AnnotationFile, split: str, images: str | None, places: Places
) -> None:
    subsets, by_subset = grouped((entry.subset, entry) for entry in document.entries), list(places) == ["train"]
    is_shared = sum(document.path == path for group in places.values() for path, _ in group) > 1
    # One file may be given for several splits, of which each then takes its own subset.
    if not by_subset and split in map(folders.split_of, subsets) and is_shared:
        subsets = {name: entries for name, entries in subsets.items() if folders.split_of(name) == split}
    splits = {subset: folders.split_of(subset) if by_subset else split for subset in subsets}
    has_train = by_subset and "train" in splits.values()
    for subset, entries in subsets.items():
        is_left_out = splits[subset] is None and has_train
        part = object_reader.SplitLabels() if is_left_out else found.part(splits[subset] or split)
        _add_images(part, document, entries, splits[subset] or split, images)
        if is_left_out:
            reason = f"in the subset '{subset}', which is not named as a split (train, val, test)"
            found.left_out |= {path: reason for path, _ in part.images}
    if document.problems or not subsets:
        found.part(split).problems[:0] = document.problems
    if document.left_out:
        finder = _finder(document, split, images, "")
        for name, reason in document.left_out.items():
            paths = list(filter(None, [finder.find(name)])) or finder.find_similar(name, split)
            found.left_out.update(dict.fromkeys(paths[:1], reason))


def _add_unlisted(found: object_reader.LabelSet, lists_only_objects: bool, are_background: bool) -> None:
    """The images that lie among the listed ones. Those of a folder that splits share can only be trained on."""
    homes = grouped((os.path.dirname(path), split) for split, part in found.parts.items() for path, _ in part.images)
    listed = {path for part in found.parts.values() for path, _ in part.images}
    for home, splits in sorted(homes.items()):
        left = [path for path in folders.files_in(home, folders.IMAGE_SUFFIXES) if path not in listed]
        if are_background or (lists_only_objects and len(set(splits)) == 1):
            part = found.parts[min(splits, key=SPLITS.index)]
            part.images += [(path, object_reader.not_listed) for path in left]
            part.unlabelled += left
            for path in left:
                found.left_out.pop(path, None)
            part.images.sort(key=lambda image: folders.normal(image[0]))
        else:
            found.left_out.update({path: "in no annotation file" for path in left if path not in found.left_out})


def refuse_to_score_predictions(request: Request, path: str, split: str | None) -> None:
    if split not in (None, "train") and not request.follows("predictions_as_truth"):
        raise UserError(
            f"{path}: has only a model's predictions, so it cannot be the {split} split. Submit its tasks in Label"
            " Studio and export them again, or remove the file."
        )


def _is_empty(entry: data_yaml.Entry) -> bool:
    return os.path.isdir(entry.images) and not any(folders.walk(entry.images, None))


class AnnotationFileReader(object_reader.ObjectReader):
    """One file for all of a split's images.

    Attributes:
        layout: The format's name, for the user.
        suffixes: How its files' names end.
        max_bytes: The size limit of a file.
        region_pattern: Matches in a file that has more than boxes.
        shape_pattern: Matches in a file that has any shape.
        tag_pattern: Matches in a file that has classes of whole images, which another reader takes.
        places: Each split's files, once they are found.
    """

    layout: ClassVar[str]
    suffixes: ClassVar[Sequence[str]]
    max_bytes: ClassVar[int]
    region_pattern: ClassVar[bytes] = b""
    shape_pattern: ClassVar[bytes] = b""
    tag_pattern: ClassVar[bytes] = b""
    places: Places
    _of_no_split: Sequence[str] = ()

    @abc.abstractmethod
    def accepts(self, path: str) -> bool:
        """Whether a file with one of the suffixes looks like this format. Keep it quick."""

    @abc.abstractmethod
    def parse(self, path: str) -> AnnotationFile: ...

    def accepts_given(self, path: str) -> bool:
        """As `accepts`, for a file that the user has pointed at."""
        return self.request.format != AUTO or self.accepts(path)

    @property
    def files(self) -> list[str]:
        return [path for group in self.places.values() for path, _ in group]

    def _holds(self, pattern: bytes) -> bool:
        return bool(pattern) and any(json_xml.holds(path, pattern, self.max_bytes) for path in self.files)

    def has_regions(self) -> bool:
        return self._holds(self.region_pattern)

    def has_shapes(self) -> bool:
        return self._holds(self.shape_pattern)

    def find_files(self) -> str | None:
        evidence = super().find_files()
        is_classification = evidence and not self.has_shapes() and self._holds(self.tag_pattern)
        return None if is_classification else evidence

    def _accepted(self, folder: str) -> list[str]:
        paths = folders.files_in(folder, self.suffixes)
        tried = (path for path in paths if len(paths) <= _MOST_FILES or _EXPORT_NAME.search(os.path.basename(path)))
        return list(filter(self.accepts, tried))

    def _files_under(self, root: str) -> tuple[dict[str, str], list[str]]:
        """The annotation file of each split under a folder, and those of no split that are left out."""
        places: list[tuple[str | None, str | None]] = [(None, root), (None, folders.inside(root, "annotations"))]
        for name, folder in folders.subfolders(root).items():
            if split := folders.split_of(name):
                places += [(split, folder), (split, folders.inside(folder, "annotations"))]
        found = [(split, path) for split, at in places if at for path in self._accepted(at)]
        if all(split == "test" for split, _ in found):
            further = (at for name, at in folders.subfolders(root).items() if _FURTHER_FOLDER.fullmatch(name))
            more = [(None, path) for at in further for path in self._accepted(at)]
            found += more if more and not self.request.follows("usual_folders") else []
        groups = grouped(
            (split or folders.first_split(re.split(r"[-_. ]", os.path.basename(path))), path) for split, path in found
        )
        # A file of no split, beside files of splits, may be the whole that they were cut from.
        others = groups.pop(None, [])
        if others and "train" not in groups:
            groups["train"], others = others, []
        for split, paths in groups.items():
            if len(paths) > 1:
                raise UserError(
                    f"{root}: both {paths[0]} and {paths[1]} could hold the {split} split. "
                    "Give one of them to --data, or name the splits in a data YAML."
                )
        return {split: groups[split][0] for split in SPLITS if split in groups}, others

    def _is_given(self, path: str) -> bool:
        return folders.suffix(path) in self.suffixes and os.path.isfile(path) and self.accepts_given(path)

    def find_in_folder(self, root: str) -> str | None:
        found = {"train": root} if self._is_given(root) else {}
        if os.path.isdir(root):
            found, self._of_no_split = self._files_under(root)
        self.places = {split: [(path, None)] for split, path in found.items()}
        return next(iter(self.files), None)

    def _place(self, entry: data_yaml.Entry, split: str) -> Place | None:
        if entry.labels:
            return (entry.labels, entry.images) if self._is_given(entry.labels) else None
        if not os.path.isdir(entry.images):
            return (entry.images, None) if self._is_given(entry.images) else None
        inside, _ = self._files_under(entry.images)
        path = inside.get(split) or inside.get("train")
        return (path, None) if path else None

    def find_in_entries(self, entries: object_reader.Entries) -> str | None:
        filled = {
            split: group for split, group in entries.items() if split == "train" or not all(map(_is_empty, group))
        }
        places = {split: [self._place(entry, split) for entry in group] for split, group in filled.items()}
        if not all(place for group in places.values() for place in group):
            return None
        self.places = {split: list(filter(None, group)) for split, group in places.items()}
        return next(iter(self.files), None)

    def list_labels(self) -> object_reader.LabelSet:
        """Reads each split's annotation files. With only training files, their own subsets are the splits."""
        found = object_reader.LabelSet(self.layout, lack="no annotation")
        lists_only_objects = False
        for split, entries in self.places.items():
            for path, images in entries:
                try:
                    document = self.parse(path)
                except BadFileError as error:
                    if not any(part.images for part in found.parts.values()):
                        raise
                    found.part(split).problems.append(error.problem)
                    continue
                if document.are_predictions:
                    refuse_to_score_predictions(self.request, path, split)
                _add(found, document, split, images, self.places)
                found.add_classes(document.ids)
                found.warnings += document.warnings
                found.skeletons += document.skeletons
                lists_only_objects = document.lists_only_objects
                found.usual_share = document.usual_share
        found.parts = {split: found.parts[split] for split in SPLITS if split in found.parts}
        _add_unlisted(found, lists_only_objects, self.request.missing_labels == missing_labels.BACKGROUND)
        found.left_out |= dict.fromkeys(self._of_no_split, "not named for a split, beside a file for training")
        options = dataclasses.asdict(self.options) if self.options else {}
        found.settings |= {key: value for key, value in options.items() if value not in (AUTO, "")}
        if self.yaml:
            found.warnings += self.yaml.warnings
            found.ids = {name: found.ids.get(name) for name in self.yaml.names} if self.yaml.names else found.ids
        return found
