"""Answers "did we write this file?"

In the folders of `predict`, `eval`, `audit` and `export`, a file is ours while its name and SHA-256 are listed
together. On disk the list is a JSON object a line. A line is appended before its file is put in place, so after a kill
at any moment both the old file and the new one are listed.

A file that is copied about alone, a report or a sweep's best.yaml, carries its mark in its last lines instead.
"""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from official_ext.common import files

MANIFEST = ".official-ext-results.jsonl"

_CHECKSUM = "# Checksum of the lines above, so that an edited file is not replaced: "
_FOOTER = re.compile(rb"<footer>Written by official-ext [^<]*</footer>\s*</main>\s*</body>\s*</html>\s*\Z")
_FOOTER_BYTES = 500


def digest_of(path: Path) -> str | None:
    """A file's SHA-256. None for anything that we never write, such as a link or a folder."""
    if path.is_symlink() or not path.is_file():
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class InputRecord(NamedTuple):
    """An input that `predict` has results for.

    Attributes:
        input: What the tables call it.
        stem: What its result files are called.
        place: A digest of its real path.
        content: A digest of its bytes, which finds it again in a folder that has moved.
        model: A digest of what predicted it.
    """

    input: str
    stem: str
    is_clip: bool
    place: str
    content: str
    model: str


def file_line(name: str, digest: str) -> str:
    # The newline comes first, to end a line that a full disk cut short.
    return "\n" + json.dumps({"file": name, "sha256": digest})


def input_line(record: InputRecord) -> str:
    return "\n" + json.dumps(record._asdict())


class Manifest:
    """SQLite moves the names to a temporary file as they grow: a video has a mask a frame."""

    def __init__(self) -> None:
        self.inputs: dict[str, InputRecord] = {}
        # `predict` hands it to its writing thread, and back. No two threads use it at once.
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("CREATE TABLE files (name, digest, is_new, PRIMARY KEY (name, digest)) WITHOUT ROWID")
        self._table.execute("CREATE INDEX contents ON files (digest)")

    def read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # A line that was cut short.
                if "input" not in (entry := json.loads(line)):
                    self.add(entry["file"], entry["sha256"])
                elif all(isinstance(entry[key], kind) for key, kind in InputRecord.__annotations__.items()):
                    self.inputs[entry["input"]] = InputRecord(*(entry[key] for key in InputRecord._fields))

    def add(self, name: str, digest: str, is_new: bool = False) -> None:
        """`is_new` marks what this command wrote."""
        query = f"INSERT OR {'REPLACE' if is_new else 'IGNORE'} INTO files VALUES (?, ?, ?)"
        self._table.execute(query, (ascii(name), ascii(digest), is_new))

    def _any(self, condition: str, *values: object) -> bool:
        return bool(self._table.execute(f"SELECT 1 FROM files WHERE {condition}", values).fetchone())

    def has(self, name: str, digest: str | None, only_new: bool = False) -> bool:
        condition = "name = ? AND digest = ? AND is_new >= ?"
        return digest is not None and self._any(condition, ascii(name), ascii(digest), only_new)

    def has_name(self, name: str) -> bool:
        """Whether we wrote a file of this name, changed since or not."""
        return self._any("name = ?", ascii(name))

    def has_content(self, digest: str | None) -> bool:
        """Whether we wrote these bytes, under any name."""
        return digest is not None and self._any("digest = ?", ascii(digest))


def is_as_written(folder: Path, paths: Iterable[str]) -> bool:
    """Whether the folder has a manifest, and all of these files in it are ours and unchanged."""
    if not (folder / MANIFEST).is_file():
        return False
    with open(folder / MANIFEST, "rb") as lines:
        (written := Manifest()).read(lines)
    return all(written.has(path.relative_to(folder).as_posix(), digest_of(path)) for path in map(Path, paths))


def signed(text: str) -> str:
    """YAML, with a last comment that holds its checksum."""
    return f"{text}{_CHECKSUM}{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:16]}\n"


def is_signed(text: str) -> bool:
    """Whether `signed` gave this, and it has not been edited since."""
    return text == signed(text.rpartition(_CHECKSUM)[0])


def may_replace_report(path: Path) -> bool:
    """Whether nothing is at `path`, or a page that ends as every one of our reports does."""
    if not path.is_file():
        return not os.path.lexists(path)
    with open(path, "rb") as file:
        return bool(_FOOTER.search(files.read_tail(file, _FOOTER_BYTES)))
