"""The folder that `predict`, `eval` or `audit` writes into, and its tables. It replaces only our own files."""

import collections
import contextlib
import csv
import fcntl
import itertools
import json
import os
import re
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from official_ext.common import display, files, manifest
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.common.manifest import MANIFEST

# GDAL takes a raster's CRS, statistics, overviews and mask from files with these further endings.
RASTER_SIDECARS = (".aux.xml", ".ovr", ".msk", ".aux")


_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_FIRST_COLUMNS = ("file_name", "frame")


def _sidecars(name: str) -> Sequence[str]:
    return RASTER_SIDECARS if name.endswith(".tif") else ()


class OutputFolder:
    """Writes files atomically, in it or in its subfolders. `overwrite` replaces files that are not ours too."""

    def __init__(self, path: Path, overwrite: bool = False, verb: str = "predict") -> None:
        self.path, self._overwrite, self._verb = path, overwrite, verb
        self.manifest = manifest.Manifest()
        # What killed writers left, by the name that it was meant to get.
        self._leftovers = collections.defaultdict(list)
        for leftover in files.partials(path):
            self._leftovers[leftover.name.removeprefix(files.PARTIAL_PREFIX).partition("-")[2]].append(leftover)
        self._read_manifest()

    def _read_manifest(self) -> None:
        path = self.path / MANIFEST
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise UserError(f"--output: {path} is not a plain file. Remove it, or choose another folder.")
        with open(path if path.exists() else os.devnull, "rb") as lines:
            self.manifest.read(lines)

    @classmethod
    def for_files(cls, verb: str, output: files.PathLike, names: Sequence[str], overwrite: bool) -> "OutputFolder":
        """`--output`, refused before any work unless those files can be written. It is made at the first write."""
        if files.is_remote(output):
            raise UserError(f"--output: {output} is not a local folder. Write the results here, and copy them there.")
        path = Path(output).expanduser()
        nearest = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"--output: {nearest} is not a folder that can be written. Name another.")
        (folder := cls(path, overwrite, verb)).require_free(names)
        return folder

    def is_ours(self, name: str) -> bool:
        return self.manifest.has(name, manifest.digest_of(self.path / name))

    @contextlib.contextmanager
    def reading_own(self, name: str) -> Iterator[IO[str]]:
        """A text file as we wrote it. One that is missing, changed or someone else's reads as empty."""
        with open(self.path / name if self.is_ours(name) else os.devnull, encoding="utf-8", newline="") as file:
            yield file

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For adding to the tables, which another `predict` may have written since this one began."""
        with open(self.path / MANIFEST, "ab") as file:
            with contextlib.suppress(OSError):  # Not every file system can lock.
                fcntl.flock(file, fcntl.LOCK_EX)
            self._read_manifest()
            yield

    def files_in(self, subfolder: str) -> Iterator[str]:
        """The names of what lies in a subfolder, at any depth, whoever wrote it."""
        for inner, _, names in os.walk(self.path / subfolder):
            yield from ((Path(inner) / name).relative_to(self.path).as_posix() for name in names)

    def remove_stale(self, names: Iterable[str]) -> None:
        """Removes those of the files that were not written this time, as far as they may be replaced."""
        for name in names:
            digest = manifest.digest_of(self.path / name)
            if not self.manifest.has(name, digest, only_new=True) and (self._overwrite or self.is_ours(name)):
                self.require_plain_folders(name)
                (self.path / name).unlink()

    def require_plain_folders(self, name: str) -> None:
        for parent in Path(name).parents[:-1]:
            if (path := self.path / parent).is_symlink() or (path.exists() and not path.is_dir()):
                raise UserError(f"--output: {path} is a link or a file, where results would go. Choose another folder.")

    def _in_the_way(self, name: str) -> Iterator[str]:
        if not self.is_ours(name):
            for each in (name, *(name + ending for ending in _sidecars(name))):
                if os.path.lexists(self.path / each) and (each == name or not self.is_ours(each)):
                    yield each

    def require_free(self, names: Iterable[str]) -> None:
        """Raises UserError if writing these files would lose something of the user's."""
        found: list[str] = []
        for name in names:
            self.require_plain_folders(name)
            if (path := self.path / name).is_dir() and not path.is_symlink():
                raise UserError(f"--output: {path} is a folder, where a result would go. Choose another --output.")
            found += [] if self._overwrite else self._in_the_way(name)
        if found:
            raise UserError(
                f"--output: {self.path} holds {display.some_names(found)}, which `{self._verb}` did not write, or"
                " which changed since. Choose another folder, or pass --overwrite to replace such files."
            )

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(content)

    @contextlib.contextmanager
    def writing_text(self, name: str) -> Iterator[IO[str]]:
        with (
            self.writing(name) as path,
            open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            yield file

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write to. It becomes `name`, with a raster's sidecars, only if the block ends well."""
        self.path.mkdir(parents=True, exist_ok=True)
        partial = files.partial_name(self.path / Path(name).name)
        parts = {name + ending: Path(f"{partial}{ending}") for ending in (*_sidecars(name), "")}
        for leftover in (path for each in parts for path in self._leftovers.pop(Path(each).name, ())):
            files.remove(leftover)
        try:
            yield partial
            self._place(name, {each: path for each, path in parts.items() if path.exists()})
        except OSError as error:
            if error.errno and error.filename in (None, str(partial)):
                error.filename = str(self.path / name)
            raise
        finally:
            for path in parts.values():
                files.remove(path)

    def _place(self, name: str, parts: dict[str, Path]) -> None:
        self.require_free([name])  # The user may have saved a file since the work began.
        digests = {each: manifest.digest_of(path) or "" for each, path in parts.items()}
        for each, path in parts.items():
            files.flush_to_disk(path)
            self._record(each, digests[each])
        for sidecar in (name + ending for ending in _sidecars(name)):
            if not os.path.lexists(self.path / sidecar):
                continue
            if self.is_ours(sidecar) or (self._overwrite and not (self.path / sidecar).is_dir()):
                (self.path / sidecar).unlink()
            elif sidecar in parts or digests[name] != manifest.digest_of(self.path / name):
                self._set_aside(self.path / sidecar)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        for each, path in parts.items():
            os.replace(path, self.path / each)

    def _append(self, line: str) -> None:
        with open(self.path / MANIFEST, "a", encoding="ascii") as file:
            file.write(line)

    def _record(self, name: str, digest: str) -> None:
        if not self.manifest.has(name, digest):
            self._append(manifest.file_line(name, digest))
        self.manifest.add(name, digest, is_new=True)

    def record_input(self, record: manifest.InputRecord) -> None:
        if self.manifest.inputs.get(record.input) != record:
            self._append(manifest.input_line(record))
            self.manifest.inputs[record.input] = record

    @staticmethod
    def _set_aside(sidecar: Path) -> None:
        """A viewer made it for our earlier raster, and would show it for the new one."""
        names = (Path(f"{sidecar}.old{number or ''}") for number in itertools.count())
        free = next(path for path in names if not os.path.lexists(path))
        sidecar.rename(free)
        log.warning("%s belongs to the earlier prediction, so it was renamed to %s.", sidecar, free.name)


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

    def start_csv(self, table: str, columns: Sequence[str]) -> None:
        """It is then written even with no rows."""
        self._columns.setdefault(table, list(columns))
        self._file(table)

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
