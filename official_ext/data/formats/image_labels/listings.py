"""From rows of image names and labels to a Source, with one label an image or several."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from official_ext.common.errors import UserError
from official_ext.data import images
from official_ext.data.formats import class_names, folders, missing_labels
from official_ext.data.formats.image_labels import cells
from official_ext.data.formats.image_labels.label_files import LabelFile, LabelFiles
from official_ext.data.source import SPLITS, Example, Item, Problem, Request, Source, Split

MULTI_LABEL = "--params_override=task.multi_label=true"
# Up to this share, images that are listed again with another label are slips, not a sign of several labels.
_MOST_SLIPS = 0.01
_SEPARATOR_KEY = "label_separator"


@dataclasses.dataclass(slots=True)
class Entry:
    """One row.

    Attributes:
        where: Its place in its file, such as `line 3`.
        labels: Names that the format keeps apart.
        cell: Text that may hold one name or several.
        split: That which the row itself gives.
    """

    where: str
    image: str
    labels: Sequence[str] = ()
    cell: str = ""
    split: str | None = None


@dataclasses.dataclass
class Listing:
    """One file's rows.

    Attributes:
        classes: Those that it declares, whether or not a row has them.
        are_tags: Whether the name of its column says that a cell has several labels.
        remark: How it was read, for the description of the layout.
        unlabelled: The images that nobody has looked at, which are not those that have no class.
        usual_blank_share: Where rows with no label may not be filled in yet, the share of them that needs no setting.
    """

    file: LabelFile
    entries: list[Entry] = dataclasses.field(default_factory=list)
    classes: Sequence[str] = ()
    are_tags: bool = False
    remark: str = ""
    unlabelled: list[str] = dataclasses.field(default_factory=list)
    usual_blank_share: float | None = None
    problems: list[Problem] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add_problem(self, entry: Entry, message: str) -> None:
        self.problems.append(Problem(self.file.path, f"{entry.where}: {message}"))


@dataclasses.dataclass(slots=True)
class _Image:
    """An image's labels from all of its rows. `entry` is the last of those that added one."""

    listing: Listing
    entry: Entry
    names: dict[str, None] = dataclasses.field(default_factory=dict)
    is_repeated: bool = False


def _load_one(path: str, labels: Sequence[int], _: int) -> Example:
    return {"image": images.read_image(path), "label": np.array(labels[0], np.int64)}


def _load_several(path: str, labels: Sequence[int], class_count: int) -> Example:
    flags = np.zeros(class_count, bool)
    flags[list(labels)] = True
    return {"image": images.read_image(path), "labels": flags}


def _split(labelled: Mapping[str, list[int]], class_count: int, is_multi: bool) -> Split:
    paths, load = sorted(labelled, key=folders.normal), _load_several if is_multi else _load_one

    def items() -> Iterator[Item]:
        for path in paths:
            yield Item(path, functools.partial(load, path, labelled[path], class_count), "", labelled[path].copy)

    # The labels stand for the tables, so that saving one again in another form does not stop a resume.
    digest = hashlib.sha256(json.dumps([labelled[path] for path in paths]).encode()).hexdigest()
    return Split(items, paths, {"labels": digest, "class_count": class_count if is_multi else None})


class _Reading:
    def __init__(self, request: Request, found: LabelFiles, listings: Sequence[Listing], is_multi: bool) -> None:
        self.request, self.found, self.is_multi = request, found, is_multi
        self.listings = sorted(listings, key=lambda listing: listing.file.split is None)
        self.names = found.names or request.classes or ()
        self.warnings = [*found.warnings, *(warning for listing in listings for warning in listing.warnings)]
        self.left_out = dict(found.left_out)
        self.splits: dict[str, dict[str, _Image]] = {split: {} for split in SPLITS}

    def _rows(self) -> Iterator[tuple[Listing, Entry]]:
        return ((listing, entry) for listing in self.listings for entry in listing.entries)

    def separator(self) -> str:
        """What divides a cell's labels: as the data YAML says, or else as the cells show."""
        if self.found.separator is not None:
            return self.found.separator
        rows = [(listing, entry) for listing, entry in self._rows() if entry.cell]
        distinct = {class_names.clean(entry.cell) for _, entry in rows}
        division = cells.division(distinct, self.names, any(listing.are_tags for listing in self.listings))
        if division and division.is_sure and self.is_multi:
            return division.separator
        if self.is_multi:
            is_spaced = any(" " in cell for cell in distinct) and not set(self.names) >= distinct
            division = division or (
                cells.Division(" ", min(c for c in distinct if " " in c), False) if is_spaced else None
            )
        if division is None:
            return cells.NONE
        listing, entry = next(row for row in rows if class_names.clean(row[1].cell) == division.example)
        cell = f"{listing.file.path}: {entry.where}: '{division.example[:200]}'"
        one_class = f"If it is one class, put `{_SEPARATOR_KEY}: {cells.NONE}` in a data YAML."
        setting = f'`{_SEPARATOR_KEY}: "{division.separator}"` in a data YAML'
        if not self.is_multi and division.is_sure:
            raise UserError(f"{cell} holds several labels. To train on them, add {MULTI_LABEL}. {one_class}")
        if not self.is_multi:
            self.warnings.append(f"{cell} is read as one class. If it is several labels, add {MULTI_LABEL}.")
            return cells.NONE
        # Where rows or lists already give an image several labels, a cell needs no dividing to explain the mode.
        labels: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
        for own, row in self._rows():
            labels[own.file.path, row.image].update(row.labels or [row.cell])
        if any(len(names) > 1 for names in labels.values()):
            self.warnings.append(f"{cell} is read as one class. If it is several, put {setting}.")
            return cells.NONE
        self.warnings.append(f"{cell} is read as several labels. {one_class} To confirm it, put {setting}.")
        return division.separator

    def _locate(self, listing: Listing, entry: Entry) -> str | None:
        file, name = listing.file, entry.image[:200]
        paths = file.index.find(entry.image, os.path.dirname(file.path), entry.split or file.split) if name else []
        # Competitions number their test images from 1 again.
        if file.split == "train" and not entry.split and "/" not in name.replace("\\", "/"):
            paths = [path for path in paths if file.index.split_of(path) != "test"]
        if len(paths) == 1:
            return paths[0]
        if paths:
            fix = "Add its folder and extension, or give `images:` with `labels:` in a data YAML."
            listing.add_problem(entry, f"'{name}' could be {paths[0]} or {paths[1]}. {fix}")
        elif not folders.is_litter(name.replace("\\", "/").rpartition("/")[2]):
            listing.add_problem(entry, f"there is no image '{name}' under {file.index.places[0]}. Correct the row.")
        return None

    def gather(self, separator: str) -> None:
        for listing, entry in self._rows():
            if (path := self._locate(listing, entry)) is None:
                continue
            names = [*filter(None, map(class_names.clean, entry.labels)), *cells.divided(entry.cell, separator)]
            if odd := next((name for name in names if cells.is_no_value(name) and name not in self.names), None):
                listing.add_problem(entry, f"the label is '{odd}'. Correct it, or list it in a data YAML's `names`.")
                continue
            if own_numbers := self.found.renumbered.get(listing.file.path):
                if odd := next((name for name in names if cells.whole_number(name) not in own_numbers), None):
                    listing.add_problem(entry, f"its list of classes has no number {odd[:80]}. Correct the row.")
                    continue
                names = [own_numbers[cells.whole_number(name) or ""] for name in names]
            split = entry.split or listing.file.split
            # A file of all the images may lie beside one of those to validate on.
            if not split and any(own[path].listing is not listing for own in self.splits.values() if path in own):
                continue
            split = split or listing.file.index.split_of(path) or "train"
            image = self.splits[split].setdefault(path, _Image(listing, entry))
            if image.names and not image.names.keys() >= set(names):
                image.listing, image.entry, image.is_repeated = listing, entry, True
            image.names.update(dict.fromkeys(names))
        for listing in self.listings:
            for name in listing.unlabelled:
                paths = listing.file.index.find(name, os.path.dirname(listing.file.path), listing.file.split)
                unused = [path for path in paths if not any(path in split for split in self.splits.values())]
                self.left_out |= dict.fromkeys(unused, "not yet labelled")

    def _images(self) -> Iterator[tuple[str, _Image]]:
        return itertools.chain.from_iterable(split.items() for split in self.splits.values())

    def check_label_counts(self) -> None:
        """Holds the number of labels an image against the mode."""
        several = [(path, image) for path, image in self._images() if len(image.names) > 1]
        total = sum(map(len, self.splits.values()))
        if self.is_multi and not several and total:
            self.warnings.append(
                "task.multi_label is set, but no image has more than one label. If the classes exclude each other,"
                f" unset it. If a cell holds several, give `{_SEPARATOR_KEY}` in a data YAML."
            )
        if self.is_multi or not several:
            return
        are_slips = len(several) <= _MOST_SLIPS * total and all(image.is_repeated for _, image in several)
        for path, image in several:
            has = f"{os.path.basename(path)} has the labels {', '.join(list(image.names)[:5])}"
            message = f"{has}. Leave it one, or train on several with {MULTI_LABEL}."
            if not are_slips:
                count = f"{len(several):,} of {total:,} images have several labels"
                raise UserError(f"{image.listing.file.path}: {count}. At {image.entry.where}, {message}")
            image.listing.add_problem(image.entry, message)
            for split in self.splits.values():
                split.pop(path, None)

    def drop_placeholders(self) -> None:
        """Leaves out the images whose label, such as `no_label`, says that they have none yet."""
        present = {name for _, image in self._images() for name in image.names}
        declared = [*self.names, *(name for listing in self.listings for name in listing.classes)]
        unlabelled = class_names.meaning_unlabelled(present, declared)
        if unlabelled and len(present - unlabelled) < 2 and not self.names:
            raise UserError(class_names.unlabelled_or_class(min(unlabelled), present, self.listings[0].file.path))
        for split in self.splits.values():
            for path in [path for path, image in split.items() if image.names and image.names.keys() <= unlabelled]:
                name = min(split.pop(path).names)
                self.left_out[path] = f"'{name}' means not labelled; to make it a class, list it in task.data.classes"

    def drop_stray_words(self) -> None:
        """Among labels that are numbers, a word on fewer images than any number is a slip, such as O for 0."""
        counts = collections.Counter(name for _, image in self._images() for name in image.names)
        words = {name for name in counts if cells.whole_number(name) is None}
        rarest = min((count for name, count in counts.items() if name not in words), default=0)
        if self.names or len(counts) - len(words) < 2 or sum(counts[name] for name in words) >= rarest:
            return
        for split in self.splits.values():
            for path in [path for path, image in split.items() if words & image.names.keys()]:
                image = split.pop(path)
                message = f"the labels are numbers, but this is '{min(words & image.names.keys())[:80]}'"
                image.listing.add_problem(image.entry, f"{message}. Correct it, or list all in task.data.classes.")

    def _add_unlisted(self) -> None:
        """The images that lie among the listed ones, as having none of the classes."""
        for split in self.splits.values():
            for home, image in {os.path.dirname(path): image for path, image in split.items()}.items():
                for path in folders.files_in(home, folders.IMAGE_SUFFIXES):
                    if not any(path in other for other in self.splits.values()):
                        split[path] = _Image(image.listing, image.entry)
                        self.left_out.pop(path, None)

    def _settle_blank(self, split: dict[str, _Image]) -> None:
        blank = [path for path, image in split.items() if not image.names and image.listing.usual_blank_share]
        if blank:
            listing = split[blank[0]].listing
            share = listing.usual_blank_share or 0
            left_out, problems = missing_labels.settle(self.request, blank, len(split), "no label", share)
            listing.problems += problems
            self.left_out |= left_out
            for path in left_out:
                del split[path]

    def drop_unlabelled(self) -> None:
        bare = 0
        if self.is_multi and self.request.missing_labels == missing_labels.BACKGROUND:
            self._add_unlisted()
        for name, split in self.splits.items():
            paths = [path for path, image in split.items() if not image.names]
            if self.is_multi and (name != "test" or len(paths) < len(split)):
                self._settle_blank(split)
                bare += sum(path in split for path in paths)
                continue
            for path in paths:
                self.left_out[path] = f"no label in {os.path.basename(split.pop(path).listing.file.path)}"
        if bare and not self.request.missing_labels:
            self.warnings.append(f"Images with no label are read as having none of the classes: {bare:,}.")

    def _renaming(self, present: set[str]) -> dict[str, str]:
        """The class that each label stands for: its own, or the one that its number has among the names."""
        whole = {name: cells.whole_number(name) or "" for name in present}
        if not all(whole.values()) or present <= set(self.names):
            return {name: name for name in present}
        names = self.found.names or ([] if any(map(str.isdecimal, self.names)) else self.names)
        if set(whole.values()) <= set(names):
            return whole
        return {name: names[int(own)] if 0 <= int(own) < len(names) else own for name, own in whole.items()}

    def numbered(self) -> tuple[Sequence[str], dict[str, dict[str, list[int]]]]:
        """The classes, and each split's images with their indices."""
        declared = (class_names.clean(name) for listing in self.listings for name in listing.classes)
        counts = collections.Counter(name for _, image in self._images() for name in image.names)
        renaming = self._renaming({*declared, *counts})
        if not self.names and all(name == own for name, own in renaming.items()):
            self.warnings += cells.slips(counts)
        present = sorted(set(renaming.values()), key=folders.natural_key)
        classes = self.request.classes or self.found.names or class_names.checked(present, self.request.location)
        index = class_names.indices(classes)
        splits: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
        messages = functools.cache(lambda name: class_names.unknown(name[:200], index))
        for split, found in self.splits.items():
            for path, image in found.items():
                names = [renaming[name] for name in image.names]
                if unknown := next((name for name in names if name not in index), None):
                    image.listing.add_problem(image.entry, messages(unknown))
                else:
                    splits[split][path] = sorted({index[name] for name in names})
        return classes, splits


def source(request: Request, layout: str, found: LabelFiles, listings: Sequence[Listing], is_multi: bool) -> Source:
    reading = _Reading(request, found, listings, is_multi)
    reading.gather(separator := reading.separator())
    reading.drop_placeholders()
    reading.drop_stray_words()
    reading.check_label_counts()
    reading.drop_unlabelled()
    classes, labelled = reading.numbered()
    paths = [listing.file.path for listing in listings]
    problems: dict[str | None, list[Problem]] = collections.defaultdict(list)
    for listing in listings:
        problems[listing.file.split if listing.file.split in labelled else ""] += listing.problems
    if not labelled:
        first = "".join(f"\n  {problem}" for problem in problems[""][:5])
        raise UserError(f"{paths[0]}: no row has both an image that is there and a label.{first}")
    remarks = [*dict.fromkeys(listing.remark for listing in listings if listing.remark)]
    remarks += [f"divided by {separator!r}"] * (separator != cells.NONE)
    return Source(
        ", ".join([layout, *remarks]),
        {name: _split(own, len(classes), is_multi) for name, own in labelled.items()},
        classes,
        problems={split or "": own for split, own in problems.items() if own},
        warnings=reading.warnings,
        other_files=paths,
        left_out=reading.left_out,
    )
