"""Finds the files that list images with their classes, and each one's split."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import class_names, data_yaml, input_paths
from official_ext.data.readers.parsers.image_lookup import ImageIndex
from official_ext.data.source import Request

# In a folder with more files of a type, they are single images' files, and only the usual names are tried.
_MOST_TRIED = 20
_USUAL_WORDS = {"labels", "label", "annotations", "classes", "metadata", "list", "gt", "truth", "project", "data"}
_LABEL_FOLDERS = {"annotations", "annotation", "labels", "csv", "csvs", "meta", "metadata", "lists", "splits"}
# A competition's form for answers has labels, but not true ones.
_NOT_LABELS = {"submission", "submissions", "predictions", "readme", "license", "licence", "citation", "requirements"}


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

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(os.path.basename(file.path) for file in self.files))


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


def find_label_files(request: Request, suffixes: Collection[str], accepts: Accepts) -> LabelFiles | None:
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


def with_names_file(request: Request, found: LabelFiles, are_numbers: bool) -> LabelFiles:
    """Where the labels are numbers, a `classes.txt` beside them gives their names."""
    if found.names or not are_numbers:
        return found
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
