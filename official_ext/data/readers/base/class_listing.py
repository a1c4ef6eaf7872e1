"""The base of the formats that list images with their classes: finds the files, and makes a `Source` of their rows."""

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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers.base import Reader
from official_ext.data.readers.parsers import class_names, data_yaml, input_paths, missing_labels, tables
from official_ext.data.readers.parsers.image_lookup import ImageIndex
from official_ext.data.source import SPLITS, Example, Item, Problem, Request, Source, Split

# In a folder with more files of a type, they are single images' files, and only the usual names are tried.
_MOST_TRIED = 20
_USUAL_WORDS = {"labels", "label", "annotations", "classes", "metadata", "list", "gt", "truth", "project", "data"}
_LABEL_FOLDERS = {"annotations", "annotation", "labels", "csv", "csvs", "meta", "metadata", "lists", "splits"}
# A competition's form for answers has labels, but not true ones.
_NOT_LABELS = {"submission", "submissions", "predictions", "readme", "license", "licence", "citation", "requirements"}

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
class LabelFile:
    """`split` is None where its name and place give none. `columns` are those that a data YAML sets."""

    path: str
    split: str | None
    index: ImageIndex
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class LabelFiles:
    """The files of a data set.

    Attributes:
        names: The data YAML's, or those of a file such as `classes.txt`.
        separator: The data YAML's.
        renumbered: For a file with a list of names of its own, the place in `names` of each of its numbers.
    """

    files: list[LabelFile]
    names: Sequence[str] | None = None
    separator: str | None = None
    renumbered: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)


Accepts = Callable[[LabelFile], bool]


def _words(path: str) -> set[str]:
    return set(folders.words(folders.stem(path)))


def _index_around(path: str) -> ImageIndex:
    here = os.path.dirname(path)
    return ImageIndex([os.path.dirname(here) if os.path.basename(here).lower() in _LABEL_FOLDERS else here])


def _in_folder(folder: str, suffixes: Collection[str]) -> list[str]:
    paths = [path for path in folders.files_in(folder, suffixes) if not _words(path) & _NOT_LABELS]
    paths = [path for path in paths if os.path.basename(path).lower() not in ("classes.txt", "class_names.txt")]
    if len(paths) <= _MOST_TRIED:
        return paths
    return [path for path in paths if _words(path) & _USUAL_WORDS or folders.split_of(folders.stem(path))][:_MOST_TRIED]


def _under(root: str, suffixes: Collection[str]) -> Iterator[LabelFile]:
    index = ImageIndex([root])
    places: dict[str, str | None] = {root: None}
    for name, folder in folders.subfolders(root).items():
        if (split := folders.split_in(name)) or name.lower() in (*_LABEL_FOLDERS, "images"):
            places[folder] = split
    for folder, split in places.items():
        for path in _in_folder(folder, suffixes):
            yield LabelFile(path, folders.split_in(folders.stem(path)) or split, index)


def _one_for_each_split(root: str, files: list[LabelFile]) -> LabelFiles:
    # A file of all the rows often lies beside those that it was divided into.
    training = [file for file in files if file.split == "train"]
    spare = [file for file in files if file.split is None] if training else []
    spare += [file for file in training if "trainval" in _words(file.path)] if len(training) > 1 else []
    by_split: dict[str | None, LabelFile] = {}
    for file in (file for file in files if file not in spare):
        if (other := by_split.setdefault(file.split, file)) is not file:
            raise UserError(
                f"{root}: both {os.path.relpath(other.path, root)} and {os.path.relpath(file.path, root)} could hold"
                f" the {file.split or 'images'} labels. Give one of them to --data, or name them in a data YAML."
            )
    left_out = dict.fromkeys((file.path for file in spare), "each split has a file of its own")
    return LabelFiles(list(by_split.values()), left_out=left_out)


def _refuse_lost_split(read: Sequence[LabelFile], tried: Sequence[LabelFile]) -> None:
    """A `val.csv` with no usable row must not pass for no validation split."""

    def pattern(file: LabelFile) -> tuple[set[str], str]:
        return {word for word in _words(file.path) if not folders.split_of(word)}, folders.suffix(file.path)

    taken = {"test", None, *(file.split for file in read)}
    for file in (file for file in tried if file.split not in taken):
        if like := next((other for other in read if other.split and pattern(other) == pattern(file)), None):
            raise UserError(
                f"{file.path}: has no row with an image and a label, as {like.path} has. Fill or remove it."
            )


def _given(files: list[LabelFile], suffixes: Collection[str], accepts: Accepts) -> LabelFiles | None:
    """The files that the user has named, if they are in this format. A test split may have no labels."""
    accepted = [file for file in files if folders.suffix(file.path) in suffixes and accepts(file)]
    others = [file for file in files if file not in accepted]
    if accepted and (odd := next((file for file in others if file.split != "test"), None)):
        raise UserError(f"{odd.path}: has no labels in the form of {accepted[0].path}. Give every split one form.")
    warnings = [f"{file.path} has no labels, so the test split is left out." for file in others]
    return LabelFiles(accepted, warnings=warnings) if accepted else None


def _from_yaml(data: data_yaml.DataYaml, suffixes: Collection[str], accepts: Accepts) -> LabelFiles | None:
    files, index = [], ImageIndex([data.root])
    for split, entries in data.splits.items():
        for entry in entries:
            if entry.labels:
                files.append(LabelFile(entry.labels, split, ImageIndex([entry.images]), data.columns))
            elif os.path.isdir(entry.images):
                inside = (LabelFile(each, split, index, data.columns) for each in _in_folder(entry.images, suffixes))
                own = _one_for_each_split(entry.images, list(filter(accepts, inside))).files
                files += own or [LabelFile(entry.images, split, index)]
            else:
                is_inside = entry.images.startswith(os.path.join(data.root, ""))
                files.append(
                    LabelFile(entry.images, split, index if is_inside else _index_around(entry.images), data.columns)
                )
    if found := _given(files, suffixes, accepts):
        found.names, found.separator = data.names, data.label_separator
        found.warnings += data.warnings
    return found


def _find_label_files(request: Request, suffixes: Collection[str], accepts: Accepts) -> LabelFiles | None:
    """The files of one format that `--data`, its data YAML or the config's `input_path` leads to."""
    root = request.location
    if not root:
        given = [(split, path) for split, where in input_paths.given(request).items() for path in where.input_path]
        paths = [(split, os.path.abspath(os.path.expanduser(path))) for split, path in given]
        return _given([LabelFile(path, split, _index_around(path)) for split, path in paths], suffixes, accepts)
    if data := data_yaml.load(root):
        return _from_yaml(data, suffixes, accepts)
    if os.path.isdir(root):
        tried = list(_under(root, suffixes))
        found = _one_for_each_split(root, list(filter(accepts, tried)))
        _refuse_lost_split(found.files, tried)
    else:
        found = _given([LabelFile(root, None, _index_around(root))], suffixes, accepts) or LabelFiles([])
    return found if found.files else None


def _with_names_file(request: Request, found: LabelFiles) -> LabelFiles:
    """Where the labels are numbers, a `classes.txt` beside them gives their names."""
    nearest = {
        file.path: class_names.find_names(request, os.path.dirname(file.path), *file.index.places)
        for file in found.files
    }
    lists = {path: own for path, own in nearest.items() if own}
    names = class_names.indices(list(dict.fromkeys(name for own in lists.values() for name in own)))
    found = dataclasses.replace(found, names=list(names) or None, warnings=list(found.warnings))
    for path, own in lists.items():
        if list(own) != list(names)[: len(own)]:
            found.renumbered[path] = {str(number): str(names[name]) for number, name in enumerate(own)}
            found.warnings.append(f"{path} has a list of classes of its own ({', '.join(own[:5])}), and is read by it.")
    return found


@dataclasses.dataclass(frozen=True)
class Separator:
    """A separator that the cells may use, a cell that has it, and whether the other cells leave no doubt."""

    separator: str
    example: str
    is_sure: bool


def parse_list(cell: str) -> list[str] | None:
    """The names in `['cat', 'dog']` or in Label Studio's `{"choices": [...]}`; None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()") or len(cell) > _LONGEST_LIST:
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints a list with no commas, and Python would join its strings into one.
        is_numpy = re.fullmatch(r"\[(\s*'[^']*'|\s*\d+(?!\d))+\s*\]", cell)
        value = ast.literal_eval(re.sub(r"(?<=['\d])\s+(?=['\d])", ",", cell) if is_numpy else cell)
        value = value.get("choices") if isinstance(value, dict) else value
        if isinstance(value, list | tuple | set) and all(isinstance(name, str | int) for name in value):
            return sorted(map(str, value)) if isinstance(value, set) else list(map(str, value))
    return _split_cell(cell[1:-1], ",") if re.fullmatch(r"\[[^][{}]*\]", cell) else None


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


def _load(path: str, labels: Sequence[int], class_count: int, is_multi: bool) -> Example:
    if is_multi:
        return {"image": decoding.read_image(path), "labels": np.isin(np.arange(class_count), labels)}
    return {"image": decoding.read_image(path), "label": np.array(labels[0], np.int64)}


def _split(labelled: Mapping[str, list[int]], class_count: int, is_multi: bool) -> Split:
    paths = sorted(labelled, key=folders.normal)

    def items() -> Iterator[Item]:
        for path in paths:
            load = functools.partial(_load, path, labelled[path], class_count, is_multi)
            yield Item(path, load, "", labelled[path].copy)

    # The labels stand for the tables, so that saving one again in another form does not stop a resume.
    digest = hashlib.sha256(json.dumps([labelled[path] for path in paths]).encode()).hexdigest()
    return Split(items, paths, {"labels": digest, "class_count": class_count if is_multi else None})


class _Reading:
    def __init__(self, request: Request, found: LabelFiles, listings: Sequence[Listing], is_multi: bool) -> None:
        self.request, self.found, self.as_found, self.is_multi = request, found, listings, is_multi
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
            if odd := next((name for name in names if _NO_VALUE.fullmatch(name) and name not in self.names), None):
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
        words = [name for name in counts if tables.whole_number(name) is None]
        are_stray = 0 < len(words) < 3 and 2 * sum(counts[name] for name in words) < counts.total()
        if are_stray and not self.names and all(name == own for name, own in renaming.items()):
            self.warnings.append(f"The labels are numbers, but for '{words[0][:80]}', which is read as a class too.")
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

    def source(self, layout: str) -> Source:
        self.gather(separator := self.separator())
        self.drop_placeholders()
        self.drop_stray_words()
        self.check_label_counts()
        self.drop_unlabelled()
        classes, labelled = self.numbered()
        paths = [listing.file.path for listing in self.as_found]
        problems: dict[str, list[Problem]] = collections.defaultdict(list)
        for listing in self.as_found:
            problems[split if (split := listing.file.split or "") in labelled else ""] += listing.problems
        if not labelled:
            first = "".join(f"\n  {problem}" for problem in problems[""][:5])
            raise UserError(f"{paths[0]}: no row has both an image that is there and a label.{first}")
        remarks = [*dict.fromkeys(listing.remark for listing in self.as_found if listing.remark)]
        remarks += [f"divided by {separator!r}"] * (separator != NONE)
        return Source(
            ", ".join([layout, *remarks]),
            {name: _split(own, len(classes), self.is_multi) for name, own in labelled.items()},
            classes,
            problems={split: own for split, own in problems.items() if own},
            warnings=self.warnings,
            other_files=paths,
            left_out=self.left_out,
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
        self._found = _find_label_files(self.request, self.suffixes, self.accepts)
        if self._found and self.class_folders:
            if all(file.split in ("validation", "test") for file in self._found.files):
                return None
            with contextlib.suppress(UserError):
                if _adds_nothing(self._source, self.class_folders):
                    return None
        files = self._found.files if self._found else ()
        return ", ".join(dict.fromkeys(os.path.basename(file.path) for file in files)) or None

    @functools.cached_property
    def _source(self) -> Source:
        assert self._found is not None
        parsed = [self.parse(file) for file in self._found.files]
        written = (text for listing in parsed for entry in listing.entries for text in (entry.cell, *entry.labels))
        are_numbers = not any(map(str.isalpha, "".join(set(written))))
        found = _with_names_file(self.request, self._found) if are_numbers and not self._found.names else self._found
        return _Reading(self.request, found, parsed, self.is_multi_label).source(self.layout)

    def read(self) -> Source:
        try:
            return self._source
        except UserError as error:
            if not self.class_folders:
                raise
            fix = "To read the folders as the classes, set task.data.format=class_folders."
            raise UserError(f"{error}\n{fix}") from None
