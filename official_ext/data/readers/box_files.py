"""What the readers of boxes in files share: the data YAML, `input_path` and `task.annotation_file`."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from official_ext import kinds
from official_ext.data.formats import data_yaml, folders, locations
from official_ext.data.formats.detection import boxes, label_files, sources
from official_ext.data.readers.base import Reader
from official_ext.data.source import Source

Entries = Mapping[str, Sequence[data_yaml.Entry]]


class BoxFiles(Reader):
    """A subclass finds its files, and lists each image with what reads its boxes."""

    label_kinds = (kinds.Boxes(),)
    reads_input_paths = applies_annotation_file = has_own_settings = True

    @abc.abstractmethod
    def find_in_folder(self, root: str) -> str | None:
        """As `find`, for a folder or file that no data YAML describes."""

    @abc.abstractmethod
    def find_in_entries(self, entries: Entries) -> str | None:
        """As `find`, for splits that the data YAML or the config has placed."""

    @abc.abstractmethod
    def list_boxes(self) -> boxes.Dataset: ...

    @functools.cached_property
    def yaml(self) -> data_yaml.DataYaml | None:
        path = self.request.location and data_yaml.find(self.request.location)
        return data_yaml.read(path) if path else None

    @functools.cached_property
    def _unlabelled(self) -> dict[str, list[str]]:
        """The config's folders of images whose boxes all come from the annotation file."""
        places = {} if self.request.location else locations.plain(self.request)
        scored = sources.scored_split(places) if places and self.task_options.annotation_file else None
        return {split: paths for split, paths in places.items() if split == scored and all(map(os.path.isdir, paths))}

    @property
    def is_placed(self) -> bool:
        """Whether a data YAML or the config places the splits."""
        return not self.request.location or data_yaml.find(self.request.location) is not None

    def find(self) -> str | None:
        if self.yaml:
            return self.find_in_entries(self.yaml.splits)
        if self.request.location:
            return self.find_in_folder(self.request.location)
        if not (places := locations.plain(self.request)):
            return None
        labelled = {split: paths for split, paths in places.items() if split not in self._unlabelled}
        return self.find_in_entries({split: list(map(data_yaml.Entry, paths)) for split, paths in labelled.items()})

    def read(self) -> Source:
        annotations = sources.annotations(self.task_options.annotation_file)
        found = self.list_boxes()
        for split, paths in self._unlabelled.items():
            found.parts[split] = boxes.Part(
                [(image, boxes.no_label_file) for path in paths for image in folders.list_images(path)]
            )
        return sources.from_parts(self.request, annotations, found)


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

    def _first_label_file(self) -> str | None:
        return next((listing.labels[0] for listing in self.splits.values() if listing.labels), None)

    def find_in_folder(self, root: str) -> str | None:
        self.root = root
        self.splits, self.warnings = (os.path.isdir(root) and label_files.find(root, self.suffix)) or ({}, [])
        return self._first_label_file()

    def find_in_entries(self, entries: Entries) -> str | None:
        given = [path for group in entries.values() for entry in group for path in (entry.images, entry.labels or "")]
        if not given or ".json" in map(folders.suffix, given):
            return None
        root = self.yaml.root if self.yaml else given[0]
        self.root = root if os.path.isdir(root) else os.path.dirname(root)
        self.warnings = self.yaml.warnings if self.yaml else []
        self.splits = {
            split: label_files.joined(label_files.list_place(e.images, self.suffix, e.labels, self.root) for e in group)
            for split, group in entries.items()
        }
        return self._first_label_file()
