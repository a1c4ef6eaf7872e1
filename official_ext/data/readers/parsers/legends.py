"""The files beside a data set's masks that name their classes, and give each one's value or colour."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Sequence

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import class_names, tables
from official_ext.data.readers.parsers.class_names import Color
from official_ext.data.source import Problem, Request, note_read

_FIRST_COLOR_FILES = ("labelmap.txt", "class_dict.csv")
_COLOR_FILES = (*_FIRST_COLOR_FILES, "label_colors.txt", "class_dict_seg.csv", "label_class_dict.csv")
_COLUMNS = {
    "name": ("name", "class_name", "class_names", "label_name", "class", "label", "classes", "category"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
    "color": ("color", "colour", "rgb", "hex", "color_rgb"),
    "value": ("pixel_value", "value", "code", "id", "index", "class_id"),
}
_RGB = r"(?P<r>[0-9]{1,3})[\s,;]+(?P<g>[0-9]{1,3})[\s,;]+(?P<b>[0-9]{1,3})"
# CVAT's `name:r,g,b::` or a table's row; then CamVid's `r g b name`.
_COLOR_LINES = (rf'"?(?P<name>.+?)"?\s*[:,;\t]\s*{_RGB}(?::.*|[\s,;]*)', rf"{_RGB}\s+(?P<name>.+)")
_LONGEST_LINE = 1000
BLACK = (0, 0, 0)


@dataclasses.dataclass(frozen=True)
class Legend:
    """What the data's own files say of its classes: their names, and the code or the colour of each."""

    names: Sequence[str] | None = None
    codes: Sequence[int] = ()
    colors: tuple[Color, ...] = ()
    ignore_colors: tuple[Color, ...] = ()

    def with_background(self) -> "Legend":
        """With the black background that CVAT and Datumaro put first in a colour table that has no black."""
        if not self.colors or BLACK in self.colors or "background" in (self.names or ()):
            return self
        return dataclasses.replace(self, names=("background", *(self.names or ())), colors=(BLACK, *self.colors))


def is_cvat_export(root: str) -> bool:
    """Whether it is laid out as CVAT and Datumaro write VOC's, CamVid's or Cityscapes' masks."""
    if folders.child(root, "labelmap.txt") and folders.inside(root, "imagesets", "segmentation"):
        return True
    has_folders = any(name.lower().endswith(("annot", "gtfine")) for name in folders.subfolders(root))
    return has_folders and bool(folders.child(root, "label_colors.txt"))


def _color(text: str, where: str) -> Color:
    if re.fullmatch("#?[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text.lstrip("#"))
        return red, green, blue
    match = re.fullmatch(_RGB, text.strip("()[] "))
    if not match or max(map(int, match.groups())) > 255:
        raise UserError(f"{where}: '{text[:80]}' is no colour. Give red, green and blue, each from 0 to 255.")
    return int(match["r"]), int(match["g"]), int(match["b"])


def _number(cell: str) -> str:
    return tables.whole_number(cell) or cell


def _rows(table: tables.Table) -> list[tables.Row]:
    note_read(table.path)
    rows = list(itertools.islice(table.rows(problems := list[Problem]()), class_names.MAX_CLASSES + 1))
    if problems or not rows:
        raise UserError(str(problems[0]) if problems else f"{table.path}: lists no class. Add them, or remove it.")
    return rows


def _colors_in_table(path: str) -> Legend | None:
    table = tables.find(path, _COLUMNS, ["name"])
    forms = [roles for roles in (["red", "green", "blue"], ["color"]) if table and table.columns.keys() >= set(roles)]
    if not (table and forms):
        return None
    rows = _rows(table)
    colors = [
        _color(",".join(_number(table.cell(row, role)) for role in forms[0]), f"{path}: line {row.line}")
        for row in rows
    ]
    return Legend(class_names.checked((table.cell(row, "name") for row in rows), path), colors=tuple(colors))


def _colors_in_lines(path: str) -> Legend:
    names, colors, is_table = [], [], folders.suffix(path) == ".csv"
    for number, line in enumerate(folders.read_lines(path)):
        fits = len(line) <= _LONGEST_LINE
        if fits and (match := next(filter(None, (re.fullmatch(form, line) for form in _COLOR_LINES)), None)):
            names.append(match["name"])
            colors.append(_color(f"{match['r']},{match['g']},{match['b']}", path))
        elif re.fullmatch(r"[^:]+::.*", line):
            names.append(line.split(":")[0])
        elif fits and not is_table and ":" not in line and not path.lower().endswith("colors.txt"):
            names.append(line)
        elif number or not is_table:
            raise UserError(f"{path}: '{line[:80]}' is not a class name with its red, green and blue. Correct it.")
    return Legend(class_names.checked(names, path) or None, colors=tuple(colors) if len(colors) == len(names) else ())


def read_colors(path: str) -> Legend:
    """Reads CVAT's `labelmap.txt`, CamVid's `label_colors.txt`, or a table of names and colours."""
    return (_colors_in_table(path) if folders.suffix(path) == ".csv" else None) or _colors_in_lines(path)


def read_values(path: str) -> Legend:
    """Reads a table of mask values and names, such as Roboflow's `_classes.csv`."""
    if table := tables.find(path, _COLUMNS, ["name", "value"]):
        rows = [[_number(table.cell(row, "value")), table.cell(row, "name")] for row in _rows(table)]
    else:
        rows = list(csv.reader((line[:_LONGEST_LINE] for line in folders.read_lines(path)), skipinitialspace=True))
        rows = rows if rows and rows[0][0].strip().isdecimal() else rows[1:]
    if odd := next((row for row in rows if len(row) != 2 or not re.fullmatch(r"[0-9]{1,9}", row[0].strip())), None):
        raise UserError(f"{path}: expected a header, then 'value, name' lines, but found '{', '.join(odd)[:80]}'.")
    rows.sort(key=lambda row: int(row[0]))
    values = tuple(int(row[0]) for row in rows)
    names = class_names.checked((row[1] for row in rows), path) or None
    return Legend(names, () if values == tuple(range(len(rows))) else values)


def _in_folder(request: Request, folder: str) -> Legend | None:
    if path := folders.child(folder, *_COLOR_FILES):
        return read_colors(path)
    if path := folders.child(folder, "_classes.csv"):
        return read_values(path)
    names = class_names.find_names(request, folder)
    if not names and (path := folders.child(folder, "codes.txt")):
        names = class_names.checked(class_names.read_names(path), path)
    return Legend(names) if names else None


def find(request: Request, root: str) -> dict[str, Legend]:
    """By split, the legend in its own folder. Under the key "" is the one for the other splits."""
    own = {split: found for split, path in folders.split_folders(root).items() if (found := _in_folder(request, path))}
    return {**own, "": _in_folder(request, root) or next(iter(own.values()), Legend())}


def find_one(request: Request, root: str) -> Legend:
    """One legend for all splits, for a run with the rule `one_legend`."""
    if path := folders.child(root, *_FIRST_COLOR_FILES):
        with contextlib.suppress(UserError):
            return _colors_in_lines(path)
        return read_colors(path)
    paths = (folders.child(place, "_classes.csv") for place in (root, *folders.split_folders(root).values()))
    return (
        read_values(path)
        if (path := next(filter(None, paths), None))
        else Legend(class_names.find_names(request, root))
    )
