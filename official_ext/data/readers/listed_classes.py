"""What the readers of files that list images with their classes share."""

import abc
import contextlib
import functools
from collections.abc import Collection
from typing import ClassVar

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.reader_registry import AUTO
from official_ext.data.formats import classification
from official_ext.data.formats.image_labels import label_files, listings
from official_ext.data.formats.image_labels.label_files import LabelFile
from official_ext.data.readers.base import Reader
from official_ext.data.source import Source


def _labels(source: Source) -> dict[tuple[str, str], str]:
    """By split and image, its one class."""
    items = ((name, item) for name, split in source.splits.items() for item in split.items())
    classes = source.classes or ()
    return {(name, item.name): classes[min(item.peek_classes())] for name, item in items if item.peek_classes}


def _adds_nothing(listed: Source, in_folders: Source) -> bool:
    """Whether a file only repeats the splits and classes of the folders, perhaps by number and for some images."""
    known = _labels(in_folders)
    pairs = {(name, known.get(image)) for image, name in _labels(listed).items()}
    is_one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({folder for _, folder in pairs})
    return is_one_to_one and all(folder and (name == folder or name.isdecimal()) for name, folder in pairs)


class ListedClasses(Reader):
    """A subclass recognises and parses one file. It gives one label an image or several, as the task wants."""

    label_kinds = (kinds.Class(), kinds.MultiLabel())
    reads_input_paths = has_own_settings = True
    suffixes: ClassVar[Collection[str]]
    layout: ClassVar[str]

    @abc.abstractmethod
    def accepts(self, file: LabelFile) -> bool:
        """Whether the file is in this format, from its start."""

    @abc.abstractmethod
    def parse(self, file: LabelFile) -> listings.Listing:
        """The rows of a file that `accepts` took."""

    @property
    def is_multi_label(self) -> bool:
        return isinstance(self.wanted[0], kinds.MultiLabel)

    @functools.cached_property
    def class_folders(self) -> Source | None:
        """The data as class folders, if it can be read so too."""
        with contextlib.suppress(UserError):
            if self.request.format == AUTO and self.request.location and not self.is_multi_label:
                found = classification.from_folder(self.request, self.request.location)
                return found if found and len(found.classes or ()) > 1 else None
        return None

    def find(self) -> str | None:
        self._found = label_files.find(self.request, self.suffixes, self.accepts)
        if self._found and self.class_folders:
            if all(file.split in ("validation", "test") for file in self._found.files):
                return None
            with contextlib.suppress(UserError):
                if _adds_nothing(self._source, self.class_folders):
                    return None
        return str(self._found) if self._found else None

    @functools.cached_property
    def _source(self) -> Source:
        assert self._found is not None
        parsed = [self.parse(file) for file in self._found.files]
        written = (text for listing in parsed for entry in listing.entries for text in (entry.cell, *entry.labels))
        found = label_files.with_names_file(self.request, self._found, not any(map(str.isalpha, "".join(set(written)))))
        return listings.source(self.request, self.layout, found, parsed, self.is_multi_label)

    def read(self) -> Source:
        try:
            return self._source
        except UserError as error:
            other = "\nTo read the folders as the classes, set task.data.format=class_folders." * bool(
                self.class_folders
            )
            raise UserError(f"{error}{other}") from None
