"""The tables of `predict`. New rows join those that the folder holds, and replace the same input's earlier ones."""

import contextlib
import csv
import itertools
import json
import re
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import IO, Any

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.serving.output_folder import OutputFolder

_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_FIRST_COLUMNS = ("file_name", "frame")


def as_text(cell: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not _PLAIN_NUMBER.fullmatch(cell) else cell


def as_stored(name: str) -> str:
    """A file's name as it reads back from a CSV file."""
    return as_text(name).encode(errors="backslashreplace").decode()


class Tables(contextlib.ExitStack):
    """Rows wait in unnamed files until `write`, so a command that is killed leaves the tables as they were.

    Every row has the `file_name` of its input.
    """

    def __init__(self, folder: OutputFolder) -> None:
        super().__init__()
        self._folder = folder
        self._waiting: dict[str, IO[str]] = {}
        self._columns: dict[str, list[str]] = {}

    def _file(self, table: str) -> IO[str]:
        if table not in self._waiting:
            file = tempfile.TemporaryFile("w+", encoding="ascii", dir=self._folder.path)  # noqa: SIM115
            self._waiting[table] = self.enter_context(file)
        return self._waiting[table]

    def add_csv_row(self, table: str, cells: Mapping[str, object]) -> None:
        if list(cells) != (columns := self._columns.setdefault(table, list(cells))):
            raise UserError(
                f"{table} has the columns {columns}, but a kind writes {list(cells)}."
                " Let one of the kinds write JSON rows."
            )
        self._file(table).write(json.dumps({as_text(key): as_text(str(cell)) for key, cell in cells.items()}) + "\n")

    def add_json_rows(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """With no rows, the table is still written."""
        self._file(table).writelines(json.dumps(files.plain(row)) + "\n" for row in rows)

    def _new_rows(self, table: str) -> Iterator[Any]:
        self._waiting[table].seek(0)
        return map(json.loads, self._waiting[table])

    def _write_json(self, table: str, replaced: Container[str]) -> None:
        with self._folder.writing_text(table) as file, self._folder.reading_own(table) as lines:
            next(lines, None)
            earlier = (row for row in files.read_json_list(lines) if row["file_name"] not in replaced)
            rows = itertools.chain(earlier, self._new_rows(table))
            files.write_json_list(file, (json.dumps(row, ensure_ascii=False) for row in rows))
            file.write("\n")

    def _write_csv(self, table: str, replaced: Container[str]) -> None:
        def earlier() -> Iterator[dict[str, str]]:
            with self._folder.reading_own(table) as lines:
                yield from (row for row in csv.DictReader(lines) if row["file_name"] not in replaced)

        # Earlier rows may have a video's `frame`, or another model's classes. A row leaves empty what it lacks.
        columns = dict.fromkeys(map(as_text, self._columns[table]))
        columns.update((key, None) for row in earlier() for key, cell in row.items() if cell)
        ordered = dict.fromkeys([*(key for key in _FIRST_COLUMNS if key in columns), *columns])
        with self._folder.writing_text(table) as file:
            (writer := csv.DictWriter(file, list(ordered), extrasaction="ignore")).writeheader()
            writer.writerows(itertools.chain(earlier(), self._new_rows(table)))

    def write(self, replaced: Iterable[str]) -> None:
        """`replaced` names the inputs that were predicted, with those that gave no row."""
        names = set(replaced)
        for table in self._waiting:
            if table in self._columns:
                self._write_csv(table, set(map(as_stored, names)))
            else:
                self._write_json(table, names)
