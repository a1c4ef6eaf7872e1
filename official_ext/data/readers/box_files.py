"""What the readers of boxes and shapes in files share: the data YAML, `input_path` and `task.annotation_file`."""

import abc
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.reader_registry import AUTO, READERS
from official_ext.data import folders
from official_ext.data.readers.base import Reader
from official_ext.data.readers.detection import annotation_files, boxes, label_files, painting, sources
from official_ext.data.readers.parsers import class_names, data_yaml, input_paths, tables
from official_ext.data.source import Source

Entries = Mapping[str, Sequence[data_yaml.Entry]]

# The shipped readers of mask images have this priority. Masks that a user has made come before their shapes.
_MASK_IMAGES = -9
_WHOLE_SPLITS = (".json", ".xml", *tables.SUFFIXES)


def _is_empty(entry: data_yaml.Entry) -> bool:
    return os.path.isdir(entry.images) and not any(folders.walk(entry.images, None))


class BoxFiles(Reader):
    """A subclass finds its files, and lists each image with what reads its boxes or shapes."""

    label_kinds: ClassVar[Sequence[kinds.Kind]] = (kinds.Boxes(),)
    reads_input_paths = applies_annotation_file = has_own_settings = True

    @abc.abstractmethod
    def find_in_folder(self, root: str) -> str | None:
        """As `find`, for a folder or file that no data YAML describes."""

    @abc.abstractmethod
    def find_in_entries(self, entries: Entries) -> str | None:
        """As `find`, for splits that the data YAML or the config has placed."""

    @abc.abstractmethod
    def list_boxes(self) -> boxes.Dataset: ...

    def has_regions(self) -> bool:
        """Whether the files that were found hold more than boxes."""
        return False

    @property
    def for_masks(self) -> bool:
        return isinstance(self.wanted[0], kinds.Mask)

    @property
    def annotation_file(self) -> str:
        return "" if self.for_masks else str(self.task_options.annotation_file)

    @property
    def unnamed_class(self) -> str:
        """What objects with no class are called: by the one name that is given, if there is one."""
        given = self.request.classes or (self.yaml.names if self.yaml else None) or ()
        names = [name for name in given if not painting.is_background(name)]
        return class_names.clean(names[0]) if len(names) == 1 else boxes.UNNAMED_CLASS

    def rank_among_formats(self) -> float:
        return self.priority

    def rank(self) -> float:
        return self.rank_among_formats() + _MASK_IMAGES * self.for_masks

    @functools.cached_property
    def yaml(self) -> data_yaml.DataYaml | None:
        path = self.request.location and data_yaml.find(self.request.location)
        return data_yaml.read(path) if path else None

    @functools.cached_property
    def _unlabelled(self) -> dict[str, list[str]]:
        """The config's folders of images whose boxes all come from the annotation file."""
        places = {} if self.request.location else input_paths.plain(self.request)
        scored = sources.scored_split(places) if places and self.annotation_file else None
        return {split: paths for split, paths in places.items() if split == scored and all(map(os.path.isdir, paths))}

    @property
    def is_placed(self) -> bool:
        """Whether a data YAML or the config places the splits."""
        return not self.request.location or data_yaml.find(self.request.location) is not None

    def find(self) -> str | None:
        evidence = self.find_files()
        # Boxes alone are detection data, unless the user has named the format.
        return (
            None if evidence and self.for_masks and self.request.format == AUTO and not self.has_regions() else evidence
        )

    def find_files(self) -> str | None:
        if self.yaml:
            return self.find_in_entries(self.yaml.splits)
        if self.request.location:
            return self.find_in_folder(self.request.location)
        if not (places := input_paths.plain(self.request)):
            return None
        labelled = {split: paths for split, paths in places.items() if split not in self._unlabelled}
        return self.find_in_entries({split: list(map(data_yaml.Entry, paths)) for split, paths in labelled.items()})

    def read(self) -> Source:
        annotations = sources.annotations(self.request, self.annotation_file)
        found = self.list_boxes()
        if self.for_masks:
            return sources.masks_from_parts(self.request, self.task_options, found, bool(self.yaml and self.yaml.names))
        for split, paths in self._unlabelled.items():
            found.parts[split] = boxes.Part(
                [(image, boxes.no_label_file) for path in paths for image in folders.list_images(path)]
            )
        return sources.from_parts(self.request, annotations, found)


class AnnotationFiles(BoxFiles):
    """One file for all of a split's images.

    Attributes:
        layout: The format's name, for the user.
        suffixes: How its files' names end.
        places: Each split's files, once they are found.
    """

    layout: ClassVar[str]
    suffixes: ClassVar[Sequence[str]]
    places: Mapping[str, Sequence[annotation_files.Place]]
    _of_no_split: Sequence[str] = ()

    @abc.abstractmethod
    def accepts(self, path: str) -> bool:
        """Whether a file with one of the suffixes looks like this format. Keep it quick."""

    @abc.abstractmethod
    def parse(self, path: str) -> annotation_files.Document: ...

    def accepts_given(self, path: str) -> bool:
        """As `accepts`, for a file that the user has pointed at."""
        return self.request.format != AUTO or self.accepts(path)

    @property
    def files(self) -> list[str]:
        return [path for group in self.places.values() for path, _ in group]

    def _is_given(self, path: str) -> bool:
        return folders.suffix(path) in self.suffixes and os.path.isfile(path) and self.accepts_given(path)

    def find_in_folder(self, root: str) -> str | None:
        found = {"train": root} if self._is_given(root) else {}
        if os.path.isdir(root):
            found, self._of_no_split = annotation_files.find(self.request, root, self.suffixes, self.accepts)
        self.places = {split: [(path, None)] for split, path in found.items()}
        return next(iter(self.files), None)

    def _place(self, entry: data_yaml.Entry, split: str) -> annotation_files.Place | None:
        if entry.labels:
            return (entry.labels, entry.images) if self._is_given(entry.labels) else None
        if not os.path.isdir(entry.images):
            return (entry.images, None) if self._is_given(entry.images) else None
        inside, _ = annotation_files.find(self.request, entry.images, self.suffixes, self.accepts)
        path = inside.get(split) or inside.get("train")
        return (path, None) if path else None

    def find_in_entries(self, entries: Entries) -> str | None:
        filled = {
            split: group for split, group in entries.items() if split == "train" or not all(map(_is_empty, group))
        }
        places = {split: [self._place(entry, split) for entry in group] for split, group in filled.items()}
        if not all(place for group in places.values() for place in group):
            return None
        self.places = {split: list(filter(None, group)) for split, group in places.items()}
        return next(iter(self.files), None)

    def list_boxes(self) -> boxes.Dataset:
        found = annotation_files.dataset(self.request, self.layout, self.places, self.parse)
        found.left_out |= dict.fromkeys(self._of_no_split, "not named for a split, beside a file for training")
        options = dataclasses.asdict(self.options) if self.options else {}
        found.settings |= {key: value for key, value in options.items() if value not in (AUTO, "")}
        if self.yaml:
            found.warnings += self.yaml.warnings
            found.ids = {name: found.ids.get(name) for name in self.yaml.names} if self.yaml.names else found.ids
        return found


class LabelFiles(BoxFiles):
    """One label file for each image, paired by name.

    Attributes:
        suffix: How the label files' names end.
        splits: The images and label files that were found under `root`, with `warnings` about them.
    """

    suffix: ClassVar[str]
    root: str
    splits: Mapping[str, label_files.Listing]
    warnings: Sequence[str]

    @abc.abstractmethod
    def accepts(self, path: str) -> bool:
        """Whether a file with the suffix looks like this format."""

    @abc.abstractmethod
    def label_format(self) -> label_files.Format:
        """How to read the label files of `splits`."""

    @property
    def labels(self) -> list[str]:
        return [path for listing in self.splits.values() for path in listing.labels]

    def _first_label_file(self) -> str | None:
        return next(iter(self.labels), None)

    def _other_formats(self) -> list["LabelFiles"]:
        """The readers of other label files, each with those of the images that have none of ours."""
        bare = {image for listing in self.splits.values() for image, label in listing.pairs if not label}
        found = []
        for _, entry in READERS.items() if self.request.format == AUTO else ():
            if not bare or not issubclass(entry.part, LabelFiles) or entry.part.suffix == self.suffix:
                continue
            other = entry.part(self.request, entry.config and entry.config(), self.wanted, self.task_options)
            if any(isinstance(self.wanted[0], type(kind)) for kind in other.label_kinds) and other.find_files():
                other.splits = {
                    split: label_files.Listing(
                        [p for p in listing.pairs if p[0] in bare and p[1] and other.accepts(p[1])]
                    )
                    for split, listing in other.splits.items()
                }
                bare -= {image for listing in other.splits.values() for image, _ in listing.pairs}
                found += [other] if other.labels else []
        return found

    def list_boxes(self) -> boxes.Dataset:
        """LabelImg's format can be switched midway, so an image's label file may be of another format."""
        others = self._other_formats()
        formats = {reader.suffix: reader.label_format() for reader in (self, *others)}
        if not others:
            return label_files.dataset(self.request, self.splits, formats, self.warnings)
        example = others[0].labels[0]
        if (
            not all(each.has_names for each in formats.values())
            and sum(bool(each.ids) for each in formats.values()) > 1
        ):
            raise UserError(
                f"{self.root}: the label files are in several formats, such as {self.labels[0]} and {example}, and no"
                " file names the classes of the .txt files. Add classes.txt, or choose one with task.data.format."
            )
        added = dict(pair for other in others for listing in other.splits.values() for pair in listing.pairs)
        splits = {
            split: dataclasses.replace(
                listing, pairs=[(image, own or added.get(image)) for image, own in listing.pairs]
            )
            for split, listing in self.splits.items()
        }
        warning = f"{len(added)} images have their labels in another format than {self.suffix}, such as {example}."
        found = label_files.dataset(self.request, splits, formats, [*self.warnings, f"{warning} They are read too."])
        found.corrections.append(f"it passed over {len(added)} label files of another format, such as {example}")
        return found

    def find_in_folder(self, root: str) -> str | None:
        self.root = root
        is_worth_listing = os.path.isdir(root) and label_files.may_have_labels(root, self.suffix)
        self.splits, self.warnings = (is_worth_listing and label_files.find(self.request, root, self.suffix)) or (
            {},
            [],
        )
        return self._first_label_file()

    def find_in_entries(self, entries: Entries) -> str | None:
        given = [path for group in entries.values() for entry in group for path in (entry.images, entry.labels or "")]
        if not given or any(os.path.isfile(path) and folders.suffix(path) in _WHOLE_SPLITS for path in given):
            return None
        if not any(label_files.may_have_labels(path, self.suffix) for path in given if path):
            return None
        root = self.yaml.root if self.yaml else given[0]
        self.root = root if os.path.isdir(root) else os.path.dirname(root)
        self.warnings = self.yaml.warnings if self.yaml else []
        self.splits = {
            split: label_files.joined(
                label_files.list_place(self.request, e.images, self.suffix, e.labels, self.root) for e in group
            )
            for split, group in entries.items()
        }
        return self._first_label_file()
