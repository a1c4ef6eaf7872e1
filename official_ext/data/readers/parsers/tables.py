"""CSV files as spreadsheets save them: any usual separator, rows above the header, empty rows, any letter case."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from official_ext.common import files
from official_ext.common.errors import UserError, suggest
from official_ext.data import folders
from official_ext.data.source import Problem

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 256 << 20
MAX_COLUMNS = 20_000
MAX_HEADER_ROW = 30
# The usual names of two columns that most tables have, the likeliest first.
IMAGE_NAMES = (
    *("file_path", "image_path", "img_path", "path", "file_paths", "image_paths", "relative_path", "pth"),
    *("file_name", "image_file_name", "image_file", "img_file", "file", "file_names", "fname"),
    *("image", "img", "images", "image_name", "img_name", "image_id", "img_id", "image_index", "file_id"),
    *("photo", "picture", "image_url"),
)
SPLIT_NAMES = ("split", "subset", "set", "data_set", "partition", "phase", "usage", "data_split")

_SEPARATORS = ",;\t|"
_START_BYTES = 512 << 10
_BLANKS = folders.BLANKS + "\n\0"

# By role, such as `image`: the names that its column usually has, the likeliest first.
UsualNames = Mapping[str, Sequence[str]]
# By role: the column, or columns, that the data YAML's `columns` names.
Chosen = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """Stripped cells, as many as the header has. `line` counts from 1."""

    line: int
    cells: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Table:
    """A file's header. `rows` reads the rest.

    Attributes:
        names: The columns' names as written; their numbers, from 1, in a file with no header.
        columns: By role, the place of its column. A role that was not found is absent.
        header_line: The line on which the header ends; 0 if there is none.
    """

    path: str
    separator: str
    names: tuple[str, ...]
    columns: Mapping[str, int]
    header_line: int = 0

    def cell(self, row: Row, role: str) -> str:
        """Empty where the table has no such column."""
        return row.cells[self.columns[role]] if role in self.columns else ""

    def places(self, names: Sequence[str]) -> list[int]:
        """The places of the columns that have one of the names, in the order of the names."""
        return _places(self.names, names)

    def problem(self, row: Row, message: str) -> Problem:
        return Problem(self.path, f"line {row.line}: {message}")

    def rows(self, problems: list[Problem]) -> Iterator[Row]:
        """The rows below the header, but for empty ones. One with too many cells goes to `problems`."""
        text = io.StringIO(files.read_text(self.path, MAX_BYTES))
        for _ in range(self.header_line):
            text.readline()
        reader = csv.reader(text, delimiter=self.separator, skipinitialspace=True, strict=True)
        width, line = len(self.names), self.header_line + 1
        try:
            for written in reader:
                row = Row(line, _stripped(written))
                line = self.header_line + reader.line_num + 1
                if len(row.cells) > width:
                    fix = f"Put quotes around a cell that holds {self.separator!r}."
                    problems.append(self.problem(row, f"has {len(row.cells)} cells for {width} columns. {fix}"))
                # Joining files repeats the header.
                elif row.cells and not (self.header_line and row.cells == self.names):
                    yield Row(row.line, row.cells + ("",) * (width - len(row.cells)))
        except csv.Error as error:
            raise UserError(f"{self.path}: line {line} is not CSV ({error}). Check its quotes.") from None


def key(name: str) -> str:
    """What `Image ID`, `image_id` and `ImageId` have in common."""
    return re.sub(r"[\W_]", "", folders.normal(name).casefold()) or name


def _places(header: Sequence[str], names: Sequence[str]) -> list[int]:
    keys = [key(name) for name in header]
    return [place for name in dict.fromkeys(map(key, names)) for place, own in enumerate(keys) if own == name]


def _stripped(cells: Sequence[str]) -> tuple[str, ...]:
    kept = [folders.normal(cell.strip(_BLANKS)) for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def first_rows(path: str) -> Iterator[tuple[str, Row]]:
    """The file's first rows that have several cells, as each separator divides them. It reads only the start."""
    start = files.read_text_start(path, _START_BYTES)
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for written in itertools.islice(reader, MAX_HEADER_ROW):
                if len(written) > MAX_COLUMNS:
                    raise UserError(f"{path}: has more than the limit of {MAX_COLUMNS:,} columns.")
                if sum(map(bool, cells := _stripped(written))) > 1:
                    yield separator, Row(reader.line_num, cells)


def _columns(header: Sequence[str], usual: UsualNames, chosen: Chosen) -> dict[str, int]:
    columns: dict[str, int] = {}
    for role, names in {**chosen, **{role: names for role, names in usual.items() if role not in chosen}}.items():
        if free := [place for place in _places(header, names) if place not in columns.values()]:
            columns[role] = free[0]
    return columns


def find(path: str, usual: UsualNames, required: Collection[str], chosen: Chosen | None = None) -> Table | None:
    """The table, if one of the file's first rows names a column for each `required` role. It is quick.

    Raises:
        UserError: If `chosen` has a role that is not in `usual`, or a column that the file lacks.
    """
    chosen = chosen or {}
    if unknown := next((role for role in chosen if role not in usual), None):
        raise UserError(f"{path}: the data YAML's 'columns' has the unknown key '{unknown}'. {suggest(unknown, usual)}")
    tables = [
        Table(path, separator, row.cells, _columns(row.cells, usual, chosen), row.line)
        for separator, row in first_rows(path)
    ]
    table = max(tables, key=lambda each: (len(each.columns), len(each.names), -each.header_line), default=None)
    for name in itertools.chain(*chosen.values()):
        if table and not table.places([name]):
            hint = suggest(name, table.names[:50])
            raise UserError(f"{path}: has no column '{name}', which the data YAML's 'columns' names. {hint}")
    if table is None or not table.columns.keys() >= set(required):
        return None
    for place in table.columns.values():
        if len(table.places([table.names[place]])) > 1:
            raise UserError(f"{path}: two columns are called '{table.names[place]}'. Rename one.")
    return table


def find_headerless(path: str, roles: Sequence[str], is_row: Callable[[Sequence[str]], bool]) -> Table | None:
    """The table, if the file's first row of several cells is data by `is_row`. `roles` are its columns', in order."""
    firsts: dict[str, Row] = {}
    for separator, row in first_rows(path):
        firsts.setdefault(separator, row)
    for separator, row in sorted(firsts.items(), key=lambda each: each[1].line):
        if len(row.cells) <= len(roles) and is_row(row.cells):
            numbers = tuple(str(place + 1) for place in range(len(roles)))
            return Table(path, separator, numbers, {role: place for place, role in enumerate(roles)})
    return None


def whole_number(cell: str) -> str | None:
    """The digits of a whole number, also where it was saved as `1.0`, `1,0` or `1E+00`."""
    text = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        return text
    if re.fullmatch(r"-?[0-9]{1,9}([.,]0{1,2}|\.0+|(\.[0-9]+)?[eE]\+0+[0-8]?)", text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else None
    return None
