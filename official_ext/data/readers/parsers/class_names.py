"""Class names: reading them from a data set's files, and mapping them onto a run's."""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from official_ext.common.errors import UserError, suggest
from official_ext.common.files import PathLike
from official_ext.data import folders
from official_ext.data.source import UNLABELLED, BadFileError, Request

MAX_CLASSES = 100_000
Color = tuple[int, int, int]

_NAME_FILES = ("classes.txt", "class_names.txt", "classes.names", "obj.names", "_darknet.labels")
_HEADING = re.compile(r"(?i)classes|categories|(?:class|label|category)[ _]?(?:names?|list)|.*:")
_HEADING_OR_CLASS = re.compile(r"(?i)class|category|labels?|names?")


def clean(name: object) -> str:
    """A name as text, in which no unseen character makes a second class of one."""
    return re.sub(r"[\s\0\u200b\ufeff]", " ", folders.normal(str(name))).strip()


def checked(names: Iterable[object], origin: str) -> tuple[str, ...]:
    """The names as text. A blank or repeated one is refused."""
    result = tuple(clean(name) for name in names)
    if len(result) > MAX_CLASSES:
        raise UserError(f"{origin}: more than the limit of {MAX_CLASSES:,} classes.")
    for name, count in collections.Counter(result).items():
        if not name or count > 1:
            raise UserError(f"{origin}: the class name '{name}' is blank or repeated. Give each its own name.")
    return result


def indices(classes: Sequence[str]) -> dict[str, int]:
    return {clean(name): index for index, name in enumerate(classes)}


def unknown(name: str, classes: Iterable[str]) -> str:
    """The message for a label that is not among the classes."""
    names = list(classes)
    hint = suggest(name, names)
    return f"the class '{name}' is not one of the {len(names)} classes. " + (
        hint if len(hint) < 300 else "Correct it, or add it to the classes."
    )


def spelling_warnings(classes: Sequence[str]) -> list[str]:
    """For names that differ only in case, in a mark at the end, or in what joins their words."""
    spellings: dict[str, str] = {}

    def plain(name: str) -> str:
        return re.sub(r"(?<=\w)[.,;]+$", "", re.sub(r"(?<=\w)[-_ ]+(?=\w)", " ", unicodedata.normalize("NFKC", name)))

    return [
        f"'{first}' and '{name}' are read as two classes. If they are one, use one spelling."
        for name in classes
        if (first := spellings.setdefault(plain(name).casefold(), name)) != name
    ]


def read_names(path: str) -> list[str]:
    # A data set of characters has a class called `#`.
    return folders.read_lines(path, comment="# ")


def names_file(*places: str) -> str | None:
    """The first `classes.txt`, or file of that kind, that one of the folders holds."""
    return next(filter(None, (folders.child(folder, *_NAME_FILES) for folder in places)), None)


def find_names(
    request: Request, *places: str, is_used: Callable[[int], bool] = lambda index: False
) -> tuple[str, ...] | None:
    """The names in `names_file`, which may have a heading or be one line. `is_used` says if a label has an index."""
    path = names_file(*places)
    if not path or not (names := read_names(path)):
        return None
    first, meant = names[0], names
    may_be_a_class = bool(_HEADING_OR_CLASS.fullmatch(first))
    if clean(first) in (request.classes or ()):
        return checked(names, path)
    if len(names) == 1 and len(parts := re.split(r"[,;\t]", first.strip("[] ,;"))) > 1:
        meant = [part.strip("'\" ") for part in parts]
    elif len(names) > 1 and (may_be_a_class or _HEADING.fullmatch(first)) and not is_used(len(names) - 1):
        meant = names[1:]
    if meant == names or request.follows("names_as_written", path):
        return checked(names, path)
    if may_be_a_class and not request.classes:
        raise UserError(
            f"{path}: its first line, '{first}', could be a heading or a class. Remove the line if it is a heading."
            " If it is a class, list all the classes in task.data.classes."
        )
    return checked(meant, path)


def without_ignore(names: Sequence[str] | None, classes: Collection[str] | None) -> Sequence[str] | None:
    """LabelMe's list begins with `__ignore__`, which is -1, so the name after it is that of 0."""
    return names[1:] if names and names[0] == "__ignore__" and names[0] not in (classes or ()) else names


def meaning_unlabelled(names: Collection[str], given: Collection[str]) -> set[str]:
    """Those that tools give to images with no class. Beside `has_label`, `no_label` is a class."""
    found = {
        name for name in names if re.fullmatch(r"_*(no[-_ ]?label|(un|not[-_ ]?)labell?ed)_*|__ignore__", name, re.I)
    }
    return set() if any("label" in name.lower() for name in set(names) - found) else found - set(given)


def unlabelled_reason(name: str) -> str:
    return f"'{name}' means not labelled; to make it a class, list it in task.data.classes"


def unlabelled_or_class(name: str, names: Collection[str], where: str) -> str:
    return (
        f"{where}: without '{name}', which is what tools call images that nobody labelled, fewer than two classes are"
        f' left. If it is a class, add --params_override="task.data.classes={sorted(names)}". If not, label more.'
    )


def table_by_name(names: Sequence[str] | None, classes: Sequence[str] | None) -> tuple[int | str, ...]:
    """The table for `relabel` from indices into `names` to indices into `classes`; empty where they agree."""
    names = [clean(name) for name in names or ()]
    if not names or not classes or names == list(indices(classes)):
        return ()
    index = indices(classes)
    return tuple(index[name] if name in index else unknown(name, index) for name in names)


def relabel(labels: np.ndarray, table: Sequence[int | str], name: str) -> np.ndarray:
    if not table:
        return labels
    if labels.max() >= len(table):
        raise BadFileError(name, f"the value {labels.max()} is outside 0 to {len(table) - 1}. Correct the mask.")
    for value, entry in enumerate(table):
        if isinstance(entry, str) and (labels == value).any():
            raise BadFileError(name, entry)
    # UNLABELLED indexes the last entry.
    return np.array([*(0 if isinstance(entry, str) else entry for entry in table), UNLABELLED])[labels]


class ClassIndex:
    """Class names in index order."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self.by_name = indices(names)

    def of(self, name: str, file: PathLike) -> int:
        """A name's index. One that is not among the classes raises a BadFileError about `file`."""
        if (name := clean(name)) not in self.by_name:
            raise BadFileError(file, unknown(name, self.by_name))
        return self.by_name[name]
