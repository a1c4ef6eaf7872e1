"""The base of the formats that list images with their classes: from rows and cells to a `Source`."""

import abc
import ast
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers.base import Reader, class_listing_search
from official_ext.data.readers.base.class_listing_search import LabelFile, LabelFiles
from official_ext.data.readers.parsers import class_names, missing_labels, tables
from official_ext.data.source import SPLITS, Example, Item, Problem, Request, Source, Split

NONE = "none"
SEPARATORS = ("|", ";", ",", " ")
_MOST_COMPARED = 2000
_LONGEST_LIST = 1 << 16
# What pandas and spreadsheets write where they have no value. `None` and `NA` may be classes.
_NO_VALUE = re.compile(r"nan|n/a|<na>|null|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)

MULTI_LABEL = "--params_override=task.multi_label=true"
# Up to this share, images that are listed again with another label are mistakes, not a sign of several labels.
_MOST_MISTAKES = 0.01
_SEPARATOR_KEY = "label_separator"


@dataclasses.dataclass(frozen=True)
class Separator:
    """A separator that the cells may use, a cell that has it, and whether the other cells leave no doubt."""

    separator: str
    example: str
    is_sure: bool


def _is_no_value(name: str) -> bool:
    return bool(_NO_VALUE.fullmatch(name))


def _stray_word_warnings(counts: Mapping[str, int]) -> list[str]:
    """A warning of a word among numbers, from the number of images that have each label."""
    words = [name for name in counts if tables.whole_number(name) is None]
    if words and 2 * sum(counts[name] for name in words) < sum(counts.values()) and len(words) < 3:
        return [f"The labels are numbers, but for '{words[0][:80]}', which is read as a class too."]
    return []


def parse_list(cell: str) -> list[str] | None:
    """The names in `['cat', 'dog']` or in Label Studio's `{"choices": [...]}`; None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()") or len(cell) > _LONGEST_LIST:
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints a list with no commas, and Python would join its strings into one.
        value = ast.literal_eval(re.sub(r"(?<=['\d])\s+(?=['\d])", ",", cell) if _is_numpy(cell) else cell)
        value = value.get("choices") if isinstance(value, dict) else value
        if isinstance(value, list | tuple | set) and all(isinstance(name, str | int) for name in value):
            return sorted(map(str, value)) if isinstance(value, set) else list(map(str, value))
    return _split_cell(cell[1:-1], ",") if re.fullmatch(r"\[[^][{}]*\]", cell) else None


def _is_numpy(cell: str) -> bool:
    return bool(re.fullmatch(r"\[(\s*'[^']*'|\s*\d+(?!\d))+\s*\]", cell))


def _split_cell(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == NONE else class_names.clean(cell).split(separator)
    return list(filter(None, map(class_names.clean, parts)))


def _overlaps(sets: Collection[frozenset[str]]) -> tuple[bool, bool]:
    """Whether a cell holds all of another, and whether one is made up wholly of others."""
    compared, holds_another = sorted(sets, key=lambda own: (len(own), sorted(own)))[:_MOST_COMPARED], False
    for own in compared:
        if inside := [other for other in compared if other < own]:
            holds_another = True
            if own == frozenset().union(*inside):
                return True, True
    return holds_another, False


def _find_separator(cells: Collection[str], classes: Sequence[str], are_tags: bool) -> Separator | None:
    """What may divide the distinct `cells` into several labels. None where nothing suggests that they hold several.

    Args:
        classes: The names, where they are known. They settle it if one reading fits them.
        are_tags: Whether the column's name says that it has several.
    """
    known = set(classes)
    if known >= set(cells):
        return None
    used = [separator for separator in SEPARATORS if any(len(_split_cell(cell, separator)) > 1 for cell in cells)]
    for separator in used:
        sets = {frozenset(_split_cell(cell, separator)) for cell in cells}
        example = min(cell for cell in cells if len(_split_cell(cell, separator)) > 1)
        parts = list(itertools.chain(*sets))
        holds_another, is_made_of_others = _overlaps(sets)
        # Names have commas and spaces too: `tench, Tinca tinca`, `golden retriever`, `ace of spades`.
        is_sure = {",": holds_another, " ": all(map(str.isdecimal, parts))}.get(separator, True)
        is_sure = is_sure or is_made_of_others or are_tags or known >= set(parts)
        if is_sure or holds_another or separator != " ":
            return Separator(separator, example, is_sure)
    return None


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
    return {"image": decoding.read_image(path), "label": np.array(labels[0], np.int64)}


def _load_several(path: str, labels: Sequence[int], class_count: int) -> Example:
    flags = np.zeros(class_count, bool)
    flags[list(labels)] = True
    return {"image": decoding.read_image(path), "labels": flags}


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
        division = _find_separator(distinct, self.names, any(listing.are_tags for listing in self.listings))
        if division and division.is_sure and self.is_multi:
            return division.separator
        if self.is_multi:
            is_spaced = any(" " in cell for cell in distinct) and not set(self.names) >= distinct
            division = division or (Separator(" ", min(c for c in distinct if " " in c), False) if is_spaced else None)
        if division is None:
            return NONE
        listing, entry = next(row for row in rows if class_names.clean(row[1].cell) == division.example)
        cell = f"{listing.file.path}: {entry.where}: '{division.example[:200]}'"
        one_class = f"If it is one class, put `{_SEPARATOR_KEY}: {NONE}` in a data YAML."
        setting = f'`{_SEPARATOR_KEY}: "{division.separator}"` in a data YAML'
        if not self.is_multi and division.is_sure:
            raise UserError(f"{cell} holds several labels. To train on them, add {MULTI_LABEL}. {one_class}")
        if not self.is_multi:
            self.warnings.append(f"{cell} is read as one class. If it is several labels, add {MULTI_LABEL}.")
            return NONE
        # Where rows or lists already give an image several labels, a cell needs no dividing to explain the mode.
        labels: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
        for own, row in self._rows():
            labels[own.file.path, row.image].update(row.labels or [row.cell])
        if any(len(names) > 1 for names in labels.values()):
            self.warnings.append(f"{cell} is read as one class. If it is several, put {setting}.")
            return NONE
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
        elif not folders.names_junk(name):
            listing.add_problem(entry, f"there is no image '{name}' under {file.index.places[0]}. Correct the row.")
        return None

    def gather(self, separator: str) -> None:
        for listing, entry in self._rows():
            if (path := self._locate(listing, entry)) is None:
                continue
            names = [*filter(None, map(class_names.clean, entry.labels)), *_split_cell(entry.cell, separator)]
            if odd := next((name for name in names if _is_no_value(name) and name not in self.names), None):
                listing.add_problem(entry, f"the label is '{odd}'. Correct it, or list it in a data YAML's `names`.")
                continue
            if own_numbers := self.found.renumbered.get(listing.file.path):
                if odd := next((name for name in names if tables.whole_number(name) not in own_numbers), None):
                    listing.add_problem(entry, f"its list of classes has no number {odd[:80]}. Correct the row.")
                    continue
                names = [own_numbers[tables.whole_number(name) or ""] for name in names]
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
        are_mistakes = len(several) <= _MOST_MISTAKES * total and all(image.is_repeated for _, image in several)
        for path, image in several:
            has = f"{os.path.basename(path)} has the labels {', '.join(list(image.names)[:5])}"
            message = f"{has}. Leave it one, or train on several with {MULTI_LABEL}."
            if not are_mistakes:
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
                self.left_out[path] = class_names.unlabelled_reason(min(split.pop(path).names))

    def drop_stray_words(self) -> None:
        """Among labels that are numbers, a word on fewer images than any number is a typo, such as O for 0."""
        counts = collections.Counter(name for _, image in self._images() for name in image.names)
        words = {name for name in counts if tables.whole_number(name) is None}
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

    def _apply_missing_labels(self, split: dict[str, _Image]) -> None:
        blank = [path for path, image in split.items() if not image.names and image.listing.usual_blank_share]
        if blank:
            listing = split[blank[0]].listing
            share = listing.usual_blank_share or 0
            left_out, problems = missing_labels.apply(self.request, blank, len(split), "no label", share)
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
                self._apply_missing_labels(split)
                bare += sum(path in split for path in paths)
                continue
            for path in paths:
                self.left_out[path] = f"no label in {os.path.basename(split.pop(path).listing.file.path)}"
        if bare and not self.request.missing_labels:
            self.warnings.append(f"Images with no label are read as having none of the classes: {bare:,}.")

    def _renaming(self, present: set[str]) -> dict[str, str]:
        """The class that each label stands for: its own, or the one that its number has among the names."""
        whole = {name: tables.whole_number(name) or "" for name in present}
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
            self.warnings += _stray_word_warnings(counts)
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


def _source_from_listings(
    request: Request, layout: str, found: LabelFiles, listings: Sequence[Listing], is_multi: bool
) -> Source:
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
    remarks += [f"divided by {separator!r}"] * (separator != NONE)
    return Source(
        ", ".join([layout, *remarks]),
        {name: _split(own, len(classes), is_multi) for name, own in labelled.items()},
        classes,
        problems={split or "": own for split, own in problems.items() if own},
        warnings=reading.warnings,
        other_files=paths,
        left_out=reading.left_out,
    )


def _class_by_image(source: Source) -> dict[tuple[str, str], str]:
    """By split and image, its one class."""
    items = ((name, item) for name, split in source.splits.items() for item in split.items())
    classes = source.classes or ()
    return {(name, item.name): classes[min(item.peek_classes())] for name, item in items if item.peek_classes}


def _adds_nothing(listed: Source, in_folders: Source) -> bool:
    """Whether a file only repeats the splits and classes of the folders, perhaps by number and for some images."""
    known = _class_by_image(in_folders)
    pairs = {(name, known.get(image)) for image, name in _class_by_image(listed).items()}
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
    def parse(self, file: LabelFile) -> Listing:
        """The rows of a file that `accepts` took."""

    @property
    def is_multi_label(self) -> bool:
        return isinstance(self.wanted[0], kinds.MultiLabel)

    @functools.cached_property
    def class_folders(self) -> Source | None:
        """The data as class folders, if it can be read so too."""
        with contextlib.suppress(UserError):
            if self.request.format == AUTO and self.request.location and not self.is_multi_label:
                # By name, because the formats are built on this folder.
                reader: Reader = READERS["class_folders"].part(self.request, None, self.wanted, None)
                return found if reader.find() and len((found := reader.read()).classes or ()) > 1 else None
        return None

    def find(self) -> str | None:
        self._found = class_listing_search.find_label_files(self.request, self.suffixes, self.accepts)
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
        found = class_listing_search.with_names_file(
            self.request, self._found, not any(map(str.isalpha, "".join(set(written))))
        )
        return _source_from_listings(self.request, self.layout, found, parsed, self.is_multi_label)

    def read(self) -> Source:
        try:
            return self._source
        except UserError as error:
            if not self.class_folders:
                raise
            fix = "To read the folders as the classes, set task.data.format=class_folders."
            raise UserError(f"{error}\n{fix}") from None
