"""Class names: reading them from a data set's files, and mapping them onto a run's."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from official_ext.common.errors import UserError, suggest
from official_ext.data.formats import folders
from official_ext.data.source import UNLABELLED, BadFileError

MAX_CLASSES = 100_000
Color = tuple[int, int, int]

_NAME_FILES = ("classes.txt", "class_names.txt", "classes.names", "obj.names", "_darknet.labels")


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
    """For names that differ only in case."""
    spellings: dict[str, str] = {}
    return [
        f"'{first}' and '{name}' are read as two classes. If they are one, use one spelling."
        for name in classes
        if (first := spellings.setdefault(name.casefold(), name)) != name
    ]


def read_names(path: str) -> list[str]:
    # A data set of characters has a class called `#`.
    return folders.read_lines(path, comment="# ")


def find_names(*places: str) -> tuple[str, ...] | None:
    """The names in the first `classes.txt`, or file of that kind, that one of the folders holds."""
    for folder in places:
        if path := folders.child(folder, *_NAME_FILES):
            return checked(read_names(path), path) or None
    return None


def without_ignore(names: Sequence[str] | None, classes: Collection[str] | None) -> Sequence[str] | None:
    """LabelMe's list begins with `__ignore__`, which is -1, so the name after it is that of 0."""
    return names[1:] if names and names[0] == "__ignore__" and names[0] not in (classes or ()) else names


def meaning_unlabelled(names: Collection[str], given: Collection[str]) -> set[str]:
    """Those that tools give to images with no class. Beside `has_label`, `no_label` is a class."""
    found = {
        name for name in names if re.fullmatch(r"_*(no[-_ ]?label|(un|not[-_ ]?)labell?ed)_*|__ignore__", name, re.I)
    }
    return set() if any("label" in name.lower() for name in set(names) - found) else found - set(given)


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
