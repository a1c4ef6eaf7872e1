"""`task.data.group`: each example's group, from a column of a table or from a regular expression on its path."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import tables
from official_ext.data.source import Source, grouped

KEY = "task.data.group"
# Sets these apart from a reader's groups, which are paths.
PREFIX = "group:"

_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")
_SAMPLE = 200


def _table_files(source: Source, root: str) -> list[str]:
    """Those that the reader used, then those that lie at the top of the data, such as a metadata.csv."""
    used = [*source.other_files, *(path for split in source.splits.values() for path in split.files)]
    beside = [os.path.join(root, name) for name in sorted(os.listdir(root))] if os.path.isdir(root) else []
    listed = [path for path in map(str, source.other_files) if folders.suffix(path) == ".txt"]
    paths = [*listed, *(path for path in map(str, [*used, *beside]) if folders.suffix(path) in tables.SUFFIXES)]
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _tails(path: str) -> Iterator[str]:
    """The ways in which a table may name a file, the fullest first."""
    *above, name = folders.normal(path).casefold().replace("\\", "/").split("/")
    stem = folders.without_image_suffix(name)
    for start in range(len(above) + 1):
        yield "/".join([*above[start:], name])
        yield "/".join([*above[start:], stem])
    # A spreadsheet drops a number's leading zeros.
    yield stem.lstrip("0")


def _from_table(
    table: tables.Table, by_tail: Mapping[str, list[tuple[str, int]]], root: str, values: dict[str, list[str]]
) -> None:
    def named(cell: str) -> list[tuple[str, int]]:
        """The split and the index of each example that a cell names."""
        return next((by_tail[tail] for tail in _tails(cell) if cell and tail in by_tail), [])

    rows, usual = list(table.rows([])), table.places(tables.IMAGE_NAMES)
    places = [*usual, *(place for place in range(len(table.names)) if place != table.columns["group"])]

    def examples_named(place: int) -> int:
        cells = list(dict.fromkeys(row.cells[place] for row in rows[:_SAMPLE]))
        # A class's name is no file's, but its number may be: so count the cells that name one, not the rows.
        return sum(bool(named(cell)) for cell in cells)

    image = next((place for place in usual if examples_named(place)), None)
    image = max(places, key=examples_named, default=0) if image is None else image
    files_split = folders.split_in(os.path.splitext(os.path.relpath(table.path, root or os.sep))[0])
    for row in rows:
        found, own = named(row.cells[image]), folders.split_in(table.cell(row, "split")) or files_split
        # Each split may number its files from 1.
        if (value := table.cell(row, "group")).lower() not in _NO_VALUE:
            for split, index in [each for each in found if each[0] == own] or found:
                if split == own or not values[split][index]:
                    values[split][index] = value


def _pattern(setting: str, headers: Sequence[tables.Table]) -> re.Pattern[str]:
    columns = ", ".join(list(dict.fromkeys(name for table in headers for name in table.names))[:20])
    no_column = f"is not a column of the data's tables ({columns})" if columns else "is not a column of any table"
    try:
        pattern = re.compile(setting)
    except re.error as error:
        raise UserError(f"{KEY}: '{setting}' {no_column}, nor a regular expression ({error}). Correct it.") from None
    if not pattern.groups:
        raise UserError(
            f"{KEY}: '{setting}' {no_column}. Name a column, or give a regular expression whose first capture is the"
            r" group, as in 'patient(\d+)'."
        )
    return pattern


def _captured(pattern: re.Pattern[str], name: str, root: str) -> str:
    match = pattern.search(name.removeprefix(root.rstrip("/") + "/") if root else name)
    return (match and match[1]) or ""


def of(setting: str, source: Source, location: str, names: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """By split, the group of each of the `names`; empty for one that has none. Paths count from the data's folder."""
    root = os.path.dirname(location) if os.path.isfile(location) else location
    usual = {"group": (setting,), "image": tables.IMAGE_NAMES, "split": tables.SPLIT_NAMES}
    headers = [table for path in _table_files(source, root) if (table := tables.find(path, usual, ()))]
    if with_column := [table for table in headers if "group" in table.columns]:
        values = {split: [""] * len(own) for split, own in names.items()}
        files = ((re.sub(r"#\d+$", "", name), (split, at)) for split in names for at, name in enumerate(names[split]))
        by_tail = grouped((tail, example) for file, example in files for tail in set(_tails(file)))
        for table in with_column:
            _from_table(table, by_tail, root, values)
        cause = f"no row of {with_column[0].path} names one of the images and has a value under '{setting}'"
    else:
        pattern = _pattern(setting, headers)
        values = {split: [_captured(pattern, name, root) for name in own] for split, own in names.items()}
        first = next((own[0] for own in names.values() if own), "")
        cause = f"'{setting}' captures nothing in any path, such as {first.removeprefix(root + '/')}"
    if any(names.values()) and not any(map(any, values.values())):
        raise UserError(f"{KEY}: {cause}. Correct it.")
    return {split: [value and PREFIX + value for value in own] for split, own in values.items()}
